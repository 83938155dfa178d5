"""Any model on any card: where its costs come from, and what is refused."""

import json
import math
import shutil
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner

from benchmarks.estimates import TOLERANCE, errors_of, is_validation
from benchmarks.recorded import read_runs
from sangam import SamplingParams
from sangam.bench.load import Load, Request
from sangam.bench.settings import LoadSettings
from sangam.cli import sangam
from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.core.timing import PARTS
from sangam.models.checkpoint import open_checkpoint
from sangam.sim import simulation
from sangam.sim.hardware import CARDS
from sangam.sim.profiles import DescribedModel, Profile, load_profile, write_profile
from sangam.sim.setup import Setup
from sangam.sim.simulation import Simulation, simulate

CONFIGS = Path(__file__).parents[1] / "data" / "configs"
SDAR, LLADA2, GEMMA = (str(CONFIGS / name) for name in ("sdar-8b-chat", "llada2-mini", "diffusiongemma"))
ONE = [Request(0.0, 800, 256, 256)]


def run(command, *flags):
    result = CliRunner().invoke(sangam, [command, *map(str, flags), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def report(*flags):
    return run("simulate", "--requests", 2, *flags)


def alone(setup):
    return Simulation(setup, ONE).run()[0]


@pytest.mark.parametrize("model", ["demo", *sorted(map(str, CONFIGS.iterdir()))], ids=lambda m: Path(m).name)
def test_every_config_is_estimated_and_says_so(model):
    result = report("--model", model, "--hardware", "H200", "--max-model-len", 4096, "--tokens-per-pass", 4)
    assert (result["completed"], result["setup"]["profile"]) == (2, "estimate")
    assert "an estimate" in result["notes"][0] and "H200" in result["notes"][0]


def test_every_stored_file_says_that_it_is_an_estimate(tmp_path):
    files = {form: tmp_path / form for form in ("json", "csv", "html")}
    outputs = [word for form, path in files.items() for word in (f"--output-{form}", path)]
    report("--hardware", "a100", "--rates", "1,2", *outputs)
    assert all("estimate" in path.read_text() for path in files.values())


@pytest.mark.parametrize(
    ("flags", "model", "profile"),
    [
        ("", "llada-8b", "h100"),
        ("--model dream --hardware h100", "dream-7b", "h100"),
        ("--model GSAI-ML/LLaDA-8B-Instruct --dtype bfloat16", "llada-8b", "h100"),
        ("--model llada --profile paper", "llada-8b", "paper"),
        ("--model dream-7b --hardware l40s", "dream-7b", "estimate"),
        ("--quantization fp8", "llada-8b", "estimate"),
    ],
)
def test_the_bundled_profile_serves_only_what_it_measured(flags, model, profile):
    result = report(*flags.split())
    assert (result["model"], result["setup"]["profile"]) == (model, profile)
    assert bool(result["notes"]) == (profile == "estimate")


def test_a_card_may_come_from_a_file(tmp_path):
    path = tmp_path / "card.json"
    path.write_bytes(msgspec.json.encode(CARDS["a100"]))
    from_file, named = (report("--hardware", hardware) for hardware in (path, "a100"))
    assert from_file["latency_s"] == named["latency_s"] != report("--hardware", "l40s")["latency_s"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": None}, 'no "version"'),
        ({"version": 2}, "its version is 2"),
        ({"bf16_tflops": None}, "bf16_tflops"),
        ({"bf16_tflops": 312e12}, "bf16_tflops"),
        ({"memory_mib": 80}, "memory_mib"),
        ({"watts": 400}, "watts"),
    ],
)
def test_a_wrong_file_of_specifications_is_refused(changes, cause, tmp_path):
    fields = msgspec.to_builtins(CARDS["h100"]) | changes
    (path := tmp_path / "card.json").write_text(json.dumps({k: v for k, v in fields.items() if v}))
    with pytest.raises(ConfigError, match=cause):
        report("--hardware", path)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--hardware", "tpu"], "'tpu' is not h100, h200"),
        (["--hardware", "h200", "--profile", "h100"], "--profile or --hardware"),
        (["--model", "nothing"], "not a folder, a hub id"),
        (["--model", LLADA2, "--hardware", "l4"], "too little memory on the L4.*--tensor-parallel-size"),
        (["--hardware", "a10", "--max-model-len", 16384], "too little memory on the A10.*--max-model-len"),
        (["--profile", "h100", "--quantization", "int4"], "not profiled with --quantization int4"),
        (["--profile", "h100", "--tensor-parallel-size", 2], "not profiled with --tensor-parallel-size 2"),
        (["--tensor-parallel-size", 3], "does not divide"),
        (["--tensor-parallel-size", 2, "--gpus", 2, "--layout", "2C"], "more workers than --gpus 2"),
        (["--dtype", "float32"], "--dtype float32 cannot be estimated"),
        (["--speculation", 3], "give --dummy-acceptance"),
        (["--model", GEMMA, "--dummy-acceptance", 0.5], "--dummy-acceptance cannot be simulated"),
        (["--model", GEMMA, "--cfg-scale", 1], "--cfg-scale masks the prompt"),
        (["--model", SDAR, "--mode", "diffusion"], "--mode is only for Nemotron"),
        (["--model", SDAR, "--tokens-per-pass", 4.5], "a mean from 1.0 to 4.0"),
        (["--lora-modules", "a=b"], "--lora-modules cannot be simulated"),
        (["--sampler-file", "mine.py"], "--sampler-file cannot be simulated"),
        (["--enforce-eager"], "--enforce-eager cannot be simulated"),
        (["--deterministic"], "--deterministic cannot be simulated"),
    ],
)
def test_what_cannot_be_simulated_is_refused_by_name(flags, cause):
    with pytest.raises(ConfigError, match=cause):
        report(*flags)


@pytest.mark.parametrize("key_s", [msgspec.UNSET, 5e-8])
def test_a_cost_for_keys_is_doubted_for_wider_decodes_than_were_timed(key_s, tmp_path):
    described = DescribedModel.of(open_checkpoint(Settings(model=SDAR, load_format="dummy")))
    measured = load_profile("h100").models["llada-8b"]
    step = msgspec.structs.replace(measured.step, decode_key_s=key_s)
    model = msgspec.structs.replace(measured, described=described, step=step, samples=())
    write_profile(Profile(2, {"sdar": model}), path := tmp_path / "profile.json")
    flags = [], ["--block-length", 4], ["--block-length", 32], ["--dummy-acceptance", 0.6]
    doubted = ["more rows than" in str(report("--profile", path, *one)) for one in flags]
    assert doubted == [False, False, bool(key_s), bool(key_s)]


@pytest.mark.parametrize(("quantization", "tokens"), [(None, 112_384), ("fp8", 125_696)])
def test_the_estimated_pool_is_that_of_the_real_server(quantization, tokens):
    settings = Settings(max_model_len=4480, quantization=quantization)
    capacity = Setup.choose(settings, model=str(CONFIGS / "llada-8b-instruct")).capacity("colocated")
    assert capacity.pages * capacity.page_size == pytest.approx(tokens, rel=0.002)


def test_ranks_share_the_work_and_pay_for_their_link():
    one, two, slow = (
        Setup.choose(Settings(gpus=4, tensor_parallel_size=ranks), model=SDAR, link_speed=speed)
        for ranks, speed in ((1, None), (2, None), (2, 0.1))
    )
    assert (one.layout, two.layout) == ("4C", "2C")
    assert alone(one).latency_s / 2 < alone(two).latency_s < alone(one).latency_s < alone(slow).latency_s


def test_acceptance_saves_forwards_and_changes_no_pass():
    never, always = (
        alone(Setup.choose(Settings(load_format="dummy", dummy_acceptance=chance), tokens_per_pass="2"))
        for chance in (0.0, 1.0)
    )
    assert never.result.forward_passes == always.result.forward_passes == 128
    assert never.result.timings.decode_s / always.result.timings.decode_s == pytest.approx(15 / 8, rel=0.08)


def test_a_method_keeps_to_a_mean_of_tokens_a_pass():
    requests = [Request(0.0, 10, 256, 256)] * 60
    outcomes = Simulation(Setup.choose(Settings(), model=GEMMA, tokens_per_pass="63.5"), requests).run()
    assert {outcome.result.forward_passes for outcome in outcomes} == {4, 5}


@pytest.mark.parametrize("layout", ["1C", "1P1D", "1P2C", "auto:3"])
@pytest.mark.parametrize(
    ("model", "fields"),
    [(SDAR, {}), (GEMMA, {}), ("dream", {"reuse_prompt": True})],
    ids=["sdar", "gemma", "lossy"],
)
def test_requests_end_in_every_layout_though_the_pool_runs_out(model, fields, layout):
    settings = Settings(layout=layout, kv_cache_tokens=1536, token_budget=256)
    setup = Setup.choose(settings, model=model, tokens_per_pass="32", params=SamplingParams(**fields))
    run = Simulation(setup, [Request(0.01 * number, 300, 600, 600) for number in range(6)])
    for outcome in run.run():
        parts = [getattr(outcome.result.timings, part) for part in PARTS]
        assert sum(parts) + setup.profile.request_s == pytest.approx(outcome.latency_s)
        assert 0 < outcome.result.streamed_s < outcome.latency_s
    assert run.router.preemptions or layout != "1C" or model == "dream"


@pytest.mark.parametrize("layout", ["1C", "2P2C"])
def test_stepping_gives_what_coasting_does(layout, monkeypatch):
    setup = Setup.choose(Settings(layout=layout, token_budget=1024), tokens_per_pass="4.0")
    free = msgspec.structs.replace(setup.profile.step, candidates_s=((0, 0.0), (1, 0.0)))  # which it averages
    profile = msgspec.structs.replace(setup.profile, step=free)
    setup = Setup("", "", profile, setup.settings, params=SamplingParams(suffix_window=64))
    requests = Load(LoadSettings(requests=12)).requests(8.0)
    coasted = [outcome.latency_s for outcome in Simulation(setup, requests).run()]
    monkeypatch.setattr(simulation, "can_coast", lambda _: False)
    assert [outcome.latency_s for outcome in Simulation(setup, requests).run()] == pytest.approx(coasted)


def sdar_profile(path, version, checkpoint):
    """LLaDA's times, as if they had been measured for SDAR."""
    described = DescribedModel.of(open_checkpoint(Settings(model=SDAR, load_format="dummy")))
    fields = {"checkpoint": checkpoint, "kv_token_bytes": 147_456, "samples": ()}
    fields["described"] = described if version > 1 else msgspec.UNSET
    profile = msgspec.structs.replace(load_profile("h100").models["llada-8b"], **fields)
    write_profile(Profile(version, {Path(checkpoint).name.lower(): profile}), path)
    return str(path)


@pytest.mark.parametrize(("version", "checkpoint", "notes"), [(2, "/gone/mine", 0), (1, SDAR, 1)])
def test_a_profile_of_a_block_causal_model_prefills_once(version, checkpoint, notes, tmp_path):
    setup = Setup.choose(Settings(), sdar_profile(tmp_path / "p.json", version, checkpoint))
    assert (
        alone(setup).result.timings.prefill_s < alone(Setup.choose(Settings())).result.timings.prefill_s / 8
    )
    assert len(setup.notes) == notes


def test_an_old_profile_whose_model_is_gone_is_never_silently_wrong(tmp_path):
    unknown = sdar_profile(tmp_path / "unknown.json", 1, "/gone/mine")
    [note] = simulate(Setup.choose(Settings(), unknown), Load(LoadSettings(requests=1)), math.inf).notes
    assert "wrong for a block-causal model" in note
    shutil.copytree(SDAR, tmp_path / "mine")
    assert Setup.choose(Settings(), unknown, str(tmp_path / "mine")).usual_decoding().causal
    with pytest.raises(ConfigError, match="of a block-causal model"):
        Setup.choose(Settings(), sdar_profile(tmp_path / "known.json", 1, "/gone/SDAR-8B-Chat"))


def test_a_plan_counts_ranks_and_gives_the_flags_of_a_real_server():
    flags = ["--hardware", "a100", "--tensor-parallel-size", 2, "--quantization", "int8", "--reuse-prompt"]
    load = ["--requests", 4, "--rate", 0.1, "--tokens-per-pass", 32, "--jobs", 1, "--colocated"]
    plan = run("plan", *flags, *load, "--gpus", 4, "--dummy-acceptance", 0.5)
    assert (plan["gpus"], plan["layout"], plan["profile"]) == (4, "2C", "estimate")
    assert "an estimate" in plan["notes"][0]
    assert plan["command"].startswith("sangam serve GSAI-ML/LLaDA-8B-Instruct --layout 2C")
    assert plan["command"].endswith("--quantization int8 --tensor-parallel-size 2 --reuse-prompt")
    with pytest.raises(ConfigError, match="--gpus 3 is not a multiple"):
        run("plan", *flags, *load, "--gpus", 3)


def test_a_plan_gives_a_block_causal_model_its_whole_context(tmp_path):
    (trace := tmp_path / "trace.csv").write_text("prompt_tokens,output_tokens\n20000,8\n50000,8\n")
    plan = run(
        "plan", "--model", SDAR, "--trace", trace, "--gpus", 1, "--rate", 0.1, "--requests", 2, "--jobs", 1
    )
    assert "--max-model-len" not in plan["command"]
    assert any("1 of 2 rows are over 32,768" in note for note in plan["notes"])


@pytest.mark.parametrize(
    "recorded",
    [one for one in read_runs() if is_validation(one) and one.load.get("clients", math.inf) <= 16],
    ids=lambda one: f"{one.card}-{one.model}-{one.load['clients']}",
)
def test_estimates_are_near_the_recorded_runs(recorded):
    assert abs(errors_of(recorded)["tokens/s"]) <= TOLERANCE
