"""With --deterministic, a request's tokens, scores and confidences have the same bits however it is run."""

import random
from dataclasses import replace

import pytest
from adapters import PEFT, base_of
from engines import DEVICES
from method_engines import GEMMA, GOLDEN, LLADA22, NEMOTRON, MethodEngine, trace
from oracle_requests import FOLDERS
from quantized import QUANTIZED

from sangam.core.request.state import RequestState
from sangam.prepare.scoring import LikelihoodParams, prepare_scoring

TEXT = random.Random(0).choices(range(3, 250), k=200)
PROMPTS = [TEXT[:131], TEXT[:75] + TEXT[:2], TEXT[5:8]]  # the first two share pages
SAMPLED = {"max_tokens": 12, "temperature": 0.7, "ignore_eos": True}
CROWDED = {"page_size": 16, "token_budget": 48, "overlap": True}  # shared pages, chunks and passes ahead


def start(name, device="cpu", **options):
    options = {"deterministic": True, "dtype": "bfloat16", "speculation": "off"} | options
    return MethodEngine(FOLDERS.get(name, GOLDEN / name), device, **options)


def requests_for(engine, **fields):
    spec, fields = engine.spec, SAMPLED | fields
    if spec.method == "denoise":
        fields["max_denoising_steps"] = 3
    elif spec.causal_block is None:
        fields |= {"gen_length": 12, "block_length": 6}
    return [engine.request(prompt, seed=seed, **fields) for seed, prompt in enumerate(PROMPTS)]


def results(engine, requests):
    first = len(engine.states)
    return [(trace(state), engine.scores[first + at]) for at, state in enumerate(engine.run(requests))]


def alone(engine, requests):
    return [results(engine, [request])[0] for request in requests]


def scoring_passes(engine):
    text = prepare_scoring(TEXT[:70], TEXT[70:90], LikelihoodParams(samples=2, seed=1), engine.limits)
    return [one for masking in text.maskings() for one in text.passes(masking)]


def assert_same_in_a_crowd(name, device="cpu", **options):
    quiet = start(name, device, overlap=False, enable_prefix_caching=False, **options)
    requests = requests_for(quiet, logprobs=2) + (scoring_passes(quiet) if name != GEMMA else [])
    expected = alone(quiet, requests)
    assert all(scores for _, scores in expected)
    assert results(start(name, device, **CROWDED | options), requests * 2) == expected * 2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "bfloat16") for name in ("tiny-dream", "sdar-moe", NEMOTRON, GEMMA)),
        *((name, "float32") for name in ("tiny-llada", "llada2")),
        (LLADA22, "float16"),
    ],
)
def test_batches_chunks_and_shared_prefixes(name, dtype, device):
    assert_same_in_a_crowd(name, device, dtype=dtype)


def test_without_the_flag_the_scores_differ():
    with pytest.raises(AssertionError, match="TokenScore"):
        assert_same_in_a_crowd("llada2", dtype="float32", deterministic=False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "quantization"), [("sdar-moe", "fp8"), ("sdar", "int8"), ("awq-moe", None)])
def test_quantized_weights(name, quantization, device):
    assert_same_in_a_crowd(QUANTIZED.get(name, name), device, quantization=quantization)


def test_four_ranks():
    engine = start("sdar", dtype="float32", ranks=4, enable_prefix_caching=False)
    requests = requests_for(engine, logprobs=0, max_tokens=2)
    assert results(engine, requests) == alone(engine, requests)


@pytest.mark.parametrize("device", DEVICES)
def test_adapters_beside_the_base_model(device):
    engine = start(base_of(PEFT["sdar"]), device, lora_modules={"one": PEFT["sdar"]})
    requests = requests_for(engine, logprobs=0)[1:]
    requests += [(prompt, replace(decoding, adapter=1)) for prompt, decoding in requests]
    expected = alone(engine, requests)
    assert results(engine, requests) == expected and expected[0] != expected[2]


def confidences(engine, requests):
    """Every position and confidence that the sampler computed. Requests with `logprobs` do not speculate."""
    kernels, seen = engine.loaded.runner.model.kernels, set()
    choose = kernels.choose

    def record(logits, candidates, mask_id, token_limit, choice, confidence):
        choose(logits, candidates, mask_id, token_limit, choice, confidence)
        seen.update(zip(candidates.position.tolist(), confidence.tolist(), strict=True))

    kernels.choose = record
    return results(engine, requests), seen


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["tiny-llada", "sdar"])
def test_speculation(name, device):
    options = {"dtype": "float32", "enforce_eager": True}
    plain, guessing = (start(name, device, overlap=False, speculation=one, **options) for one in (0, 4))
    requests = requests_for(plain, temperature=0, threshold=1)
    (expected, computed), (actual, guessed) = confidences(plain, requests), confidences(guessing, requests)
    assert actual == expected and guessing.speculated
    assert computed <= guessed


@pytest.mark.parametrize("device", DEVICES)
def test_a_replay_prefills_what_was_decoded(device):
    engine = start("sdar", device, dtype="float32", enable_prefix_caching=False)
    [request, *_] = requests_for(engine, logprobs=2)
    [((tokens, passes, _), scores)] = expected = results(engine, [request])
    state = RequestState.begin(*request)
    while state.block < 2:
        offsets = [offset for offset, number in enumerate(passes) if number == state.passes]
        state.commit(offsets, [tokens[offset] for offset in offsets])
    done, again = state.settled, engine.submit(state)
    engine.drain()
    assert trace(state) == expected[0][0]
    assert engine.scores[again] == {offset: score for offset, score in scores.items() if offset >= done} != {}


def test_min_tokens_leaves_later_confidences_alone():
    """A pass that is scheduled ahead still lists the candidates that the one before it commits."""
    engine = start("tiny-llada", dtype="float32")
    runner, computed = engine.loaded.runner, []
    for fields in ({}, {"min_tokens": 2}):
        request = engine.request(TEXT[:9], max_tokens=32, gen_length=32, steps=1, **fields)
        engine.run([request])
        computed.append(runner._confidence[2:32].tolist())
    assert computed[0] == computed[1]


def test_the_load_does_not_shorten_self_speculation():
    engine = start(NEMOTRON, max_num_seqs=64)
    request = engine.request(TEXT[:3], max_tokens=4, block_length=32, ignore_eos=True)
    assert results(engine, [request] * 64) == alone(engine, [request]) * 64
