"""DiffusionGemma's whole loop against transformers' `generate`, which is given our random draws."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from engines import DEVICES, Engine
from method_engines import GEMMA, GOLDEN, MethodEngine, cases_of, reply, shared_engine, trace
from models.test_gemma import SHAPES, SIZES, random_reference

from sangam.core.request.decoding import Decoding
from sangam.core.request.methods.denoise import Denoise
from sangam.kernels.sampling import noise

PROMPT = list(range(30, 80))
LOOP = ("max_denoising_steps", "t_min", "t_max", "stability_threshold", "confidence_threshold")


def generate(reference, decoding, monkeypatch):
    """transformers' tokens, its passes for each canvas, and how many positions each pass accepted."""
    from transformers.models.diffusion_gemma import generation_diffusion_gemma as loop

    state, accepted, accept = SimpleNamespace(passes=0), [], loop.EntropyBoundSampler.accept_canvas
    method = SimpleNamespace(decoding=decoding, state=state)
    width, passes, draws = decoding.block_length, [], []

    def start(*arguments, **options):
        passes.append(0)
        return begin(*arguments, **options)

    def draw(probabilities, num_samples):
        positions = len(PROMPT) + (len(passes) - 1) * width + torch.arange(width)
        key = noise.pass_key(decoding.seed, state.passes)
        draws.append(noise.uniform_tokens(*key, positions, decoding.vocab_size))
        state.passes += 1
        passes[-1] += 1
        return (probabilities.log() + noise.gumbel(*key, positions, decoding.vocab_size)).argmax(-1, True)

    def random_canvas(*_, **__):
        return (draws.pop() if draws else torch.tensor(Denoise.first_canvas(method, width)))[None]

    def count_accepted(sampler, *arguments):
        canvas = accept(sampler, *arguments)
        accepted.append(int(sampler.accepted_token_mask.sum()))
        return canvas

    begin = reference._prepare_denoiser_inputs
    monkeypatch.setattr(reference, "_prepare_denoiser_inputs", start)
    monkeypatch.setattr(torch, "multinomial", draw)
    monkeypatch.setattr(loop.EntropyBoundSampler, "accept_canvas", count_accepted)
    monkeypatch.setattr(loop.EntropyBoundSampler, "initialize_canvas", random_canvas)
    options = {name: getattr(decoding, name) for name in LOOP}
    options["sampler_config"] = loop.EntropyBoundSamplerConfig(entropy_bound=decoding.entropy_bound)
    config = loop.DiffusionGemmaGenerationConfig(max_new_tokens=decoding.max_tokens, **options)
    reference.generation_config.eos_token_id = reference.generation_config.pad_token_id = None
    output = reference.generate(torch.tensor([PROMPT]), generation_config=config)
    monkeypatch.undo()
    return getattr(output, "sequences", output)[0, len(PROMPT) :].tolist(), passes, accepted


@pytest.mark.parametrize("device", DEVICES)
def test_the_bound_and_the_stop_rule_are_those_of_transformers(device, tmp_path, monkeypatch):
    reference = random_reference(tmp_path, SIZES | SHAPES["the release's heads and pattern"])
    # At full strength, random self-conditioning makes the loop chaotic: rounding alone would change tokens.
    reference.model.decoder.self_conditioning.down_proj.weight.mul_(0.1)
    reference.save_pretrained(tmp_path)
    engine = Engine(tmp_path, device, max_model_len=128, max_num_seqs=4, kv_cache_tokens=1024, page_size=16)
    base = Decoding(72, 72, 24, causal=True, method="denoise", vocab_size=200, max_denoising_steps=6)
    cooling = replace(base, t_min=0.02, t_max=0.3, entropy_bound=3.0)
    decodings = [
        replace(base, seed=1),
        replace(cooling, seed=2),
        replace(cooling, seed=3, stability_threshold=0, confidence_threshold=0.8),
    ]
    states = engine.run((PROMPT, decoding) for decoding in decodings)
    expected = [generate(reference, decoding, monkeypatch) for decoding in decodings]
    for state, (tokens, passes, _) in zip(states, expected, strict=True):
        assert (reply(state), state.passes) == (tokens, sum(passes))
    assert set(expected[0][2]) == {1} and len(set(expected[1][2])) > 4  # the bound mattered
    assert expected[1][1] == [6] * 3 and all(
        1 < passes < 6 for passes in expected[2][1]
    )  # and so did the rule


def test_a_seed_gives_the_same_reply_in_any_batch_and_on_any_ranks():
    """With ordinary sums, these weights turn a difference in the last bit into other tokens in ten passes."""
    fields = {"max_tokens": 16, "block_length": 8, "max_denoising_steps": 16, "ignore_eos": True}
    alone = MethodEngine(GEMMA)
    requests = [alone.request(PROMPT[: 50 - 9 * seed], seed=seed, **fields) for seed in range(2)]
    expected = [trace(alone.run([request])[0]) for request in requests]
    for engine in (shared_engine(GEMMA), MethodEngine(GEMMA, ranks=2, page_size=16, token_budget=16)):
        assert list(map(trace, engine.run(requests))) == expected


def test_overlapped_steps_change_nothing_even_where_a_canvas_ends_unforeseen(monkeypatch):
    monkeypatch.setattr("sangam.core.request.methods.denoise._FAR_FROM_CONFIDENT", 0)
    engine, cases = MethodEngine(GEMMA, overlap=True, page_size=16), cases_of(GEMMA)
    requests = [engine.request(case["prompt_ids"], **case["params"] | {"max_tokens": 64}) for case in cases]
    requests += [engine.request(PROMPT, max_tokens=64, max_denoising_steps=4, seed=1)]
    expected = list(map(trace, shared_engine(GEMMA).run(requests)))
    assert list(map(trace, engine.run(requests))) == expected
    steps = len(engine.steps)
    assert trace(engine.run(requests[5:6])[0]) == expected[5]
    assert len(engine.steps) - steps > expected[5][2]  # a pass was launched for a canvas that had ended


def test_the_sampler_gives_the_same_canvas_a_slab_of_rows_at_a_time(monkeypatch):
    def ask():
        return trace(shared_engine(GEMMA).ask(PROMPT, max_tokens=32, max_denoising_steps=3, seed=1))

    whole = ask()
    monkeypatch.setattr("sangam.kernels.sampling.reference._SLAB_LOGITS", 1)
    assert ask() == whole


def test_temperature_leaves_the_schedule_alone_and_zero_fixes_the_seed():
    def ask(**fields):
        return trace(shared_engine(GEMMA).ask(PROMPT, max_tokens=32, max_denoising_steps=3, **fields))

    assert ask(seed=4) == ask(seed=4, temperature=0) == ask(seed=4, temperature=1.5)
    assert ask(temperature=0) == ask(temperature=0)
    assert ask() != ask()


def test_the_checkpoint_gives_the_loop_its_defaults(tmp_path):
    shutil.copytree(GOLDEN / GEMMA, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"max_denoising_steps": 3, "max_new_tokens": 32})
    )
    engine = MethodEngine(tmp_path)
    assert engine.ask(PROMPT, max_tokens=64, ignore_eos=True).passes == 6
    assert engine.ask(PROMPT, max_tokens=64, ignore_eos=True, max_denoising_steps=2).passes == 4
