"""Classifier-free guidance, against LLaDA's own script and against plain generation."""

import json
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from adapters import PEFT, base_of
from engines import DEVICES, FUSED_DEVICE, Engine
from method_engines import GEMMA, LLADA21, LLADA22, NEMOTRON, MethodEngine, dense_ranks, shared_engine, trace
from oracle_requests import FOLDERS
from plain_model import PlainModel

from sangam.core.errors import RequestError
from sangam.core.request.decoding import Decoding, Scoring
from sangam.core.request.state import MASKED
from sangam.core.scheduling import capacity
from sangam.prepare.scoring import LikelihoodParams, prepare_scoring

GOLDEN = json.loads((Path(__file__).parents[1] / "data" / "guidance" / "golden.json").read_text())
PROMPT = GOLDEN["cases"][0]["prompt_ids"]
TEXT = random.Random(0).choices(range(250), k=107)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("ranks", "slots"), [(0, 16), (0, 1), (2, 3)])
def test_the_golden_cases_beside_requests_without_guidance(device, ranks, slots):
    engine = MethodEngine(FOLDERS["tiny-llada"], device, ranks=ranks, max_num_seqs=slots, page_size=16)
    cases = GOLDEN["cases"]
    guided = [engine.request(case["prompt_ids"], **case["params"]) for case in cases]
    plain = [(prompt, replace(decoding, cfg_scale=0)) for prompt, decoding in guided]
    states = engine.run(request for pair in zip(guided, plain, strict=True) for request in pair)
    assert [(state.canvas, dense_ranks(state.commit_passes)) for state in states[::2]] == [
        (case["token_ids"], dense_ranks(case["commit_order"])) for case in cases
    ]
    assert list(map(trace, states[1::2])) == list(map(trace, engine.run(plain)))


@pytest.mark.parametrize("device", DEVICES)
def test_the_golden_logits(device):
    engine, golden = shared_engine(FOLDERS["tiny-llada"], device), GOLDEN["logits"]
    start, ids, size = golden["prompt_length"], golden["ids"], engine.spec.vocab_size
    offsets, length = tuple(row - start for row in golden["rows"]), len(ids) - start
    scoring = Scoring(offsets, (0,) * len(offsets), start, shifted=False)
    fields = {"template": tuple(ids[start:]), "logprobs": size, "cfg_scale": golden["cfg_scale"]}
    engine.run([(ids[:start], Decoding(length, length, length, "none", scoring=scoring, **fields))])
    rows = [[value for _, value in sorted(one.top)] for one in engine.scores[len(engine.states) - 1].values()]
    expected = torch.tensor(golden["values"]).log_softmax(-1)
    torch.testing.assert_close(torch.tensor(rows), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", FOLDERS)
def test_caches_against_the_plain_model(model, device):
    engine, plain = Engine(model, device, overlap=True, page_size=16), PlainModel(FOLDERS[model])
    options = [
        *({"cache": cache} for cache in ("none", "prefix", "dual")),
        {"cache": "dual", "suffix_window": 4, "reuse_prompt": True},
        {"cache": "prefix", "grow_canvas": True},
    ]
    prompt = PROMPT[4:-5]  # without the special tokens, which differ
    states = engine.run((prompt, Decoding(24, 24, 8, cfg_scale=1.5, **one)) for one in options)
    expected = [plain.generate(prompt, 24, 8, cfg_scale=1.5, **one) for one in options]
    assert [(state.canvas, state.commit_passes, state.passes) for state in states] == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        (FOLDERS["tiny-llada"], {"cache": "dkv", "refresh_interval": 3, "steps": 20, "block_length": 8}),
        (FOLDERS["tiny-dream"], {"cache": "dkv", "steps": 20}),
        ("llada-moe", {"steps": 8, "logit_bias": {5: 2}}),
        ("sdar", {"steps": 20}),
        ("fast-dllm", {"steps": 8}),
        (LLADA21, {"steps": 6, "max_post_steps": 2}),
        (LLADA22, {"steps": 6, "max_post_steps": 2}),
    ],
    ids=lambda value: str(value)[-10:],
)
def test_the_twin_is_the_same_request_with_a_masked_prompt(name, fields, device):
    """At a scale of -1, which no client may ask for, the logits are the twin's. Near 0 they are its own."""
    engine = MethodEngine(name, device, overlap=True, page_size=16, token_budget=96, kv_cache_tokens=352)
    fields = fields | {"confidence": "random", "temperature": 1}  # among masks alone, all confidences tie
    prompt, decoding = engine.request(TEXT, max_tokens=36, ignore_eos=True, seed=1, cfg_scale=1, **fields)
    scaled = [(prompt, replace(decoding, cfg_scale=scale)) for scale in (-1, 1e-12, 0)]
    twin, barely, own, masked = engine.run([*scaled, ([engine.spec.mask_id] * len(prompt), scaled[2][1])])
    assert trace(twin) == trace(masked) != trace(own) == trace(barely)


@pytest.mark.parametrize(
    ("name", "fields"),
    [(FOLDERS["tiny-llada"], {"cache": cache, "steps": 18}) for cache in ("prefix", "dual")]
    + [("sdar", {"steps": 18})],
    ids=lambda value: str(value)[-22:],
)
def test_it_may_fill_the_context_whatever_the_budget(name, fields, monkeypatch):
    monkeypatch.setattr(capacity, "WIDEST_CAUSAL_PASS", 128)
    tight = MethodEngine(name, overlap=True, page_size=16, token_budget=32, max_num_seqs=3)
    roomy = MethodEngine(name, token_budget=4096)
    assert tight.loaded.capacity.guided_length == 320
    fields = fields | {"cfg_scale": 1, "ignore_eos": True, "block_length": 32}
    requests = [
        tight.request(TEXT[:32], gen_length=288, **fields),
        tight.request(TEXT, max_tokens=9, **fields),
    ]
    requests.append(tight.request((TEXT * 3)[:288], gen_length=32, **fields))
    assert list(map(trace, tight.run(requests))) == list(map(trace, roomy.run(requests)))


def test_the_twin_masks_the_given_text_of_an_infill():
    engine = shared_engine(FOLDERS["tiny-llada"], "cpu")
    mask, gap = engine.spec.mask_id, (MASKED,) * 6
    decoding = Decoding(12, 12, 12, template=(*gap, *PROMPT[4:10]), cfg_scale=-1)
    hidden = replace(decoding, template=(*gap, *[mask] * 6), cfg_scale=0)
    twin, masked = engine.run([(PROMPT, decoding), ([mask] * len(PROMPT), hidden)])
    assert (twin.canvas[:6], twin.commit_passes) == (masked.canvas[:6], masked.commit_passes)


@pytest.mark.parametrize("name", [GEMMA, NEMOTRON])
def test_models_that_never_read_a_masked_prompt_refuse_it(name):
    with pytest.raises(RequestError, match="`cfg_scale` masks the prompt"):
        shared_engine(name).request([1], cfg_scale=1)


@pytest.mark.parametrize("device", DEVICES)
def test_with_an_adapter_as_if_it_were_merged(device):
    adapter = PEFT["llada"]
    requests = [(TEXT[:9], Decoding(8, 8, 8, cfg_scale=1, logprobs=0, adapter=one)) for one in (0, 1)]
    served, merged = Engine(base_of(adapter), device, lora_modules={"a": adapter}), Engine(adapter, device)
    served.run(requests)
    merged.run(requests[:1])
    base, own, expected = (
        [score.logprob for score in scores.values()] for scores in (*served.scores.values(), merged.scores[0])
    )
    assert own == pytest.approx(expected, abs=2e-3)
    assert own != pytest.approx(base, abs=2e-3)


def test_the_fused_kernels_score_with_a_twin_and_a_last_block_that_is_not_whole():
    fused = pytest.importorskip("fused_kernels").fused
    plain = shared_engine("sdar", "cpu")
    kernels = fused(plain.spec.heads, plain.spec.kv_heads, plain.spec.head_size)
    engine = MethodEngine("sdar", FUSED_DEVICE.type, kernels=kernels, page_size=16, speculation="off")
    text = prepare_scoring(TEXT[:14], TEXT[14:19], LikelihoodParams(masked=[1, 4], cfg_scale=1), plain.limits)
    scores = []
    for one in (plain, engine):
        one.run(text.passes([1, 4]))
        scores.append([score.logprob for score in one.scores[len(one.states) - 1].values()])
    assert scores[1] == pytest.approx(scores[0], abs=2e-3)
