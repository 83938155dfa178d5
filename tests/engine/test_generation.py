import random
from collections import Counter

import pytest
import torch
from clusters import short_cases
from engines import DEVICES, Engine, expected_trace, oracle_cases, request_of, trace

from sangam.core.messages import Release
from sangam.core.request.decoding import Decoding
from sangam.core.request.state import RequestState

STORY = next(case for case in oracle_cases("tiny-llada") if case["policy"] == "dual")["prompt_ids"]
pytestmark = pytest.mark.parametrize("device", DEVICES)


def sampled(seed, temperature=1.0, **options):
    return STORY, Decoding(gen_length=64, max_tokens=64, temperature=temperature, seed=seed, **options)


def test_a_seed_gives_the_same_reply_whatever_the_neighbours(device):
    engine = Engine("tiny-llada", device)
    [alone] = engine.run([sampled(7)])
    crowd = engine.run([sampled(1), sampled(2, cache="prefix"), sampled(7), sampled(2**64 - 1)])
    assert trace(crowd[2]) == trace(alone)
    assert len({tuple(state.canvas) for state in crowd}) == 4


def test_samples_follow_the_tempered_softmax(device):
    engine = Engine("tiny-llada", device)
    prompt, draws = STORY[:8], 1500
    logits = engine.logits([*prompt, engine.spec.mask_id])[-1]
    logits[engine.spec.mask_id] = -torch.inf
    expected = (logits / 1.5).softmax(-1)
    one_token = {"gen_length": 1, "max_tokens": 1, "block_length": 1, "temperature": 1.5}
    seen = Counter(
        state.canvas[0] for state in engine.run((prompt, Decoding(**one_token, seed=s)) for s in range(draws))
    )
    for token in expected.topk(5).indices.tolist():
        chance = float(expected[token])
        assert abs(seen[token] / draws - chance) < 4 * (chance * (1 - chance) / draws) ** 0.5


def test_a_tiny_temperature_is_greedy(device):
    greedy, tiny = Engine("tiny-llada", device).run([sampled(0, 0.0), sampled(0, 1e-30)])
    assert trace(greedy) == trace(tiny)


@pytest.mark.parametrize("temperature", [100.0, 1e300])
def test_the_mask_and_ids_without_a_token_are_never_sampled(device, temperature):
    engine = Engine("tiny-llada", device, token_limit=500)
    states = engine.run(sampled(seed, temperature, steps=2) for seed in range(60))
    tokens = {token for state in states for token in state.canvas}
    assert tokens <= set(range(500)) - {engine.spec.mask_id}
    assert temperature > 100 or len(tokens) > 490


def test_a_mask_id_in_the_prompt_is_not_filled(device):
    engine = Engine("tiny-llada", device)
    prompt = [*STORY[:6], engine.spec.mask_id, *STORY[6:]]
    [state] = engine.run([(prompt, Decoding(gen_length=32, max_tokens=32, steps=32))])
    assert sorted(state.commit_passes) == list(range(32))


@pytest.mark.parametrize("model", ["tiny-llada", "tiny-dream"])
def test_steps_is_the_number_of_passes(device, model):
    options = [
        {"steps": steps, "schedule": schedule, "cache": cache}
        for steps in (6, 7, 20, 96)
        for schedule in ("even", "time")
        for cache in ("dual", "none")
    ]
    states = Engine(model, device).run(([1, 2, 3], Decoding(96, 96, **option)) for option in options)
    assert [state.passes for state in states] == [option["steps"] for option in options]


def test_blocks_past_max_tokens_are_never_run(device):
    [state] = Engine("tiny-llada", device).run([(STORY, Decoding(gen_length=256, max_tokens=33))])
    assert state.finish_reason == "length"
    assert [token >= 0 for token in state.canvas] == [True] * 64 + [False] * 192


@pytest.mark.parametrize("model", ["tiny-llada", "tiny-dream"])
@pytest.mark.parametrize(("setting", "counts"), [("2", {2}), ("1-3", {1, 2, 3})])
def test_tokens_per_pass(device, model, setting, counts):
    engine = Engine(model, device, overlap=True, load_format="dummy", tokens_per_pass=setting)
    [state] = engine.run([([1, 2, 3], Decoding(gen_length=128, max_tokens=128))])
    block_ends = {max(state.commit_passes[start : start + 32]) for start in range(0, 128, 32)}
    per_pass = Counter(state.commit_passes)
    assert {per_pass[number] for number in range(state.passes) if number not in block_ends} == counts


@pytest.mark.parametrize("model", ["tiny-llada", "tiny-dream"])
def test_a_replay_from_any_pass_gives_the_same_trace(device, model):
    engine, choose = Engine(model, device), random.Random(0)
    cases = short_cases(model)
    states = [RequestState.begin(*request_of(case)) for case in cases]
    for case, state in zip(cases, states, strict=True):
        for number in range(choose.randrange(case["passes"])):
            offsets = [offset for offset, when in enumerate(case["commit_pass"]) if when == number]
            state.commit(offsets, [case["canvas_ids"][offset] for offset in offsets])
        state.rewind()
        engine.submit(state)
    engine.drain()
    assert list(map(trace, states)) == list(map(expected_trace, cases))


def test_a_replay_keeps_tokens_that_the_client_has_seen(device):
    engine = Engine("tiny-llada", device)
    state = RequestState.begin(STORY, Decoding(gen_length=32, max_tokens=32))
    state.commit([0, 1, 5], [7, 0, 9])  # not what the model would say
    state.rewind()
    engine.submit(state)
    engine.drain()
    assert state.canvas[:2] == [7, 0]
    assert state.canvas[5] != 9


def test_a_release_frees_pages_within_two_steps(device):
    engine = Engine("tiny-llada", device, overlap=True)
    request = engine.submit(RequestState.begin(STORY, Decoding(gen_length=512, max_tokens=512, steps=512)))
    for _ in range(5):
        engine.loop.step()
    assert engine.scheduler.pages.free < engine.loaded.capacity.pages
    engine.loop.commands.put(Release(request, 0))
    engine.loop.step()
    engine.loop.step()
    assert engine.scheduler.pages.free == engine.loaded.capacity.pages


def test_a_block_wider_than_one_batch_of_logits(device):
    engine = Engine("tiny-llada", device, max_model_len=1200)
    [state] = engine.run([(STORY, Decoding(gen_length=1100, max_tokens=1100, block_length=1100, steps=1))])
    logits = engine.logits(STORY + [engine.spec.mask_id] * 1100)[len(STORY) :]
    chosen = logits.gather(1, torch.tensor(state.canvas)[:, None])[:, 0]
    torch.testing.assert_close(chosen, logits.max(-1).values, atol=1e-3, rtol=0)
