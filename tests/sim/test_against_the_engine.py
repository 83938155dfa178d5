"""For every family, the simulator runs the steps that a real worker runs on dummy weights."""

import json
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from msgspec import structs

from sangam import SamplingParams
from sangam.bench.load import Request
from sangam.core.messages import Keep, Prefill
from sangam.core.request.methods.choice import Methods
from sangam.core.request.passes import PassBuilder
from sangam.core.request.state import RequestState
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.settings import Settings
from sangam.engine.loop import WorkerLoop
from sangam.engine.startup import load
from sangam.models.checkpoint import open_checkpoint
from sangam.models.config import spec_from_config
from sangam.models.quantization.choice import formats_at_load
from sangam.models.sharding import shard_of
from sangam.models.weights import META, Weights
from sangam.prepare.decoding import resolve
from sangam.sim import simulation
from sangam.sim.cost import work_of
from sangam.sim.hardware import CARDS
from sangam.sim.roofline import MatrixFormat, weight_bytes
from sangam.sim.setup import Setup
from sangam.sim.stepping import Stepper

DATA = Path(__file__).parents[1] / "data"
REQUESTS = [Request(0.0, 70, 40, 64), Request(0.0, 21, 33, 64)]
GUESSING = {"speculation": 3, "dummy_acceptance": 1.0}


def shape_of(step):
    return work_of(step), [one.rows for one in step.branches.values()]


def real_steps(setup):
    settings = replace(setup.settings, model=setup.profile.checkpoint, device="cpu", tokens_per_pass="2")
    checkpoint, steps = open_checkpoint(settings, warn=False), []
    loaded = load(settings, checkpoint, checkpoint.spec.mask_id if checkpoint.spec.mask_id > 0 else 50)
    builder, methods = PassBuilder(checkpoint.spec.shifted, (2, 2)), Methods(forced_commits=(2, 2))
    scheduler = Scheduler(loaded.capacity, builder, False, methods, loaded.guess_limits)

    def launch(step, after_kv):
        steps.append(shape_of(step))
        return loaded.runner.launch(step)

    loop = WorkerLoop(scheduler, SimpleNamespace(launch=launch), None, len, overlap=False)
    loop.commands.put(Keep("all"))
    states = []
    for number, request in enumerate(REQUESTS):
        params = replace(setup.params, max_tokens=request.max_tokens, gen_length=request.gen_length)
        [decoding] = resolve(params, request.prompt_tokens, setup.limits(256, 256))
        prompt = random.Random(number).choices(range(50), k=request.prompt_tokens)
        states.append(RequestState.begin(prompt, decoding))
        loop.commands.put(Prefill(number, 0, states[-1]))
    while loop.step():
        pass
    return steps, [state.passes for state in states]


@pytest.mark.parametrize(
    ("model", "fields", "flags"),
    [
        ("golden/sdar", {}, {}),
        ("golden/sdar", {}, GUESSING),
        ("golden/fast-dllm", {}, {}),
        ("golden/llada2", {"cfg_scale": 1.0}, {}),
        ("golden/LLaDA2.1-tiny", {}, {}),
        ("golden/LLaDA2.2-tiny", {}, {}),
        ("golden/diffusion-gemma", {}, {}),
        ("golden/nemotron", {}, {}),
        ("golden/nemotron", {"mode": "diffusion"}, {}),
        ("oracle/tiny-llada", {}, GUESSING),
        ("oracle/tiny-llada", {"suffix_window": 8, "reuse_prompt": True}, {}),
        ("oracle/tiny-dream", {"cache": "dkv", "block_length": 16}, {}),
    ],
)
def test_the_steps_are_those_of_the_engine(model, fields, flags, monkeypatch):
    settings = Settings(load_format="dummy", max_model_len=256, max_num_seqs=16, token_budget=48, **flags)
    settings = replace(settings, speculation=flags.get("speculation", "off"), kv_cache_tokens=2048)
    setup = Setup.choose(settings, None, str(DATA / model), "2", params=SamplingParams(**fields))
    setup = replace(setup, profile=structs.replace(setup.profile, schedules_ahead=False))
    steps = []

    class Watched(Stepper):
        def schedule(self):
            if scheduled := super().schedule():
                steps.append(shape_of(scheduled.step))
            return scheduled

    monkeypatch.setattr(simulation, "Stepper", Watched)
    outcomes = simulation.Simulation(setup, REQUESTS).run()
    assert (steps, [outcome.result.forward_passes for outcome in outcomes]) == real_steps(setup)


@pytest.mark.parametrize(
    ("name", "quantization", "ranks"),
    [
        ("llada-8b-instruct", None, 1),
        ("dream-7b-instruct", "int8", 2),
        ("sdar-8b-chat", "int4", 1),
        ("llada-moe-7b-a1b", "fp8", 4),
    ],
)
def test_the_weights_take_what_the_engine_allocates(name, quantization, ranks):
    spec = spec_from_config(json.loads((DATA / "configs" / name / "config.json").read_text()))
    real = Weights(spec, torch.bfloat16, META, formats_at_load(spec, quantization), 0, ranks).nbytes
    matrices = MatrixFormat.of(spec, quantization, CARDS["h100"])
    assert weight_bytes(shard_of(spec, 0, ranks), matrices) == pytest.approx(real, rel=0.01)
