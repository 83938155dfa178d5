"""Editing, denoising and Nemotron's modes: the authors' own outputs, and what must hold beyond them."""

import json
from dataclasses import replace

import pytest
import torch
from engines import DEVICES
from method_engines import (
    GEMMA,
    LLADA21,
    LLADA22,
    NAMES,
    NEMOTRON,
    MethodEngine,
    cases_of,
    dense_ranks,
    reply,
    shared_engine,
    trace,
)

from sangam.core.errors import RequestError
from sangam.core.request.state import RequestState
from sangam.params import SamplingParams
from sangam.prepare.decoding import resolve
from sangam.prepare.methods import ModelMethod

PROMPT = list(range(40, 85))
# Each method: its checkpoint, and the fields that choose it.
METHODS = {
    "denoise": (GEMMA, {"max_denoising_steps": 5}),
    "speculative": (NEMOTRON, {}),
    "autoregressive": (NEMOTRON, {"mode": "autoregressive"}),
    "diffusion": (NEMOTRON, {"mode": "diffusion", "threshold": 0.3}),
    "edit": (LLADA21, {"threshold": 0.3, "max_post_steps": 2}),
    "indels": (LLADA22, {"threshold": 0.3, "max_post_steps": 2}),
}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "word": {"type": "string", "pattern": "^[a-z]{2,6}$"}},
    "required": ["ok", "word"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
GRAMMAR = f"start: %json {json.dumps(SCHEMA)}"


def check(case, state, shrunk=False):
    tokens, commit_passes, passes = trace(state)
    assert tokens == case["token_ids"]
    if shrunk:
        return
    if "commit_order" in case:
        assert dense_ranks(commit_passes) == dense_ranks(case["commit_order"])
    if "denoising_passes" in case:
        assert passes == case["denoising_passes"] + -(-len(tokens) // case["params"]["block_length"])
    else:
        assert passes == case.get("forward_passes", len(tokens))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_golden_cases_alone_and_in_one_batch(name, device):
    engine, cases = shared_engine(name, device), cases_of(name)
    requests = [engine.request(case["prompt_ids"], **case["params"]) for case in cases]
    for states in (engine.run(requests), [engine.run([request])[0] for request in requests[::3]]):
        for case, state in zip(cases[:: 1 if len(states) == len(cases) else 3], states, strict=True):
            check(case, state)


@pytest.mark.parametrize("name", NAMES)
def test_golden_cases_with_tensor_parallelism(name):
    engine, cases = MethodEngine(name, ranks=2), cases_of(name)[2:6]
    states = engine.run(engine.request(case["prompt_ids"], **case["params"]) for case in cases)
    for case, state in zip(cases, states, strict=True):
        check(case, state)


@pytest.mark.parametrize("grammar", [None, GRAMMAR], ids=["free", "json"])
@pytest.mark.parametrize("method", METHODS)
def test_a_replay_from_any_pass_gives_the_same_reply(method, grammar):
    name, fields = METHODS[method]
    engine = shared_engine(name)
    request = engine.request(PROMPT, max_tokens=50, temperature=0.7, seed=5, grammar=grammar, **fields)
    [whole] = engine.run([request])
    assert trace(whole) != trace(engine.run([(PROMPT, replace(request[1], seed=6))])[0])

    state, snapshots = RequestState.begin(*request), []
    engine.submit(state)
    while engine.loop.step():
        if state.finish_reason is None:
            snapshots.append(state.copy())
    replays = snapshots[1 :: len(snapshots) // 4 + 1]
    for snapshot in replays:
        snapshot.rewind()
        engine.submit(snapshot)
    engine.drain()
    assert [trace(one) for one in (state, *replays)] == [trace(whole)] * (1 + len(replays))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", METHODS)
def test_replies_follow_their_grammar(method, device):
    name, fields = METHODS[method]
    engine = shared_engine(name, device)
    tokenizer = engine.vocabulary.tokenizer
    requests = [
        engine.request(PROMPT[seed:], max_tokens=60, temperature=seed, seed=seed, grammar=GRAMMAR, **fields)
        for seed in range(2)
    ]
    for state in engine.run(requests):
        assert state.finish_reason == "stop"
        answer = json.loads(tokenizer.decode(reply(state)[:-1], True))
        assert isinstance(answer["ok"], bool) and answer["word"].islower()


@pytest.mark.parametrize("method", METHODS)
def test_a_grammar_that_allows_the_reply_does_not_change_it(method):
    name, fields = METHODS[method]
    engine = shared_engine(name)
    letters = dict.fromkeys(engine.vocabulary.tokenizer.encode("abcdefghijklmnopqrstuvwxyz"), 100)
    fields = fields | {"max_tokens": 40, "seed": 1, "logit_bias": letters}
    assert trace(engine.ask(PROMPT, grammar="start: /[a-z]*/", **fields)) == trace(
        engine.ask(PROMPT, **fields)
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_stop_token_ends_the_reply_and_min_tokens_holds_it_off(method):
    name, fields = METHODS[method]
    engine, fields = shared_engine(name), fields | {"max_tokens": 40, "seed": 2, "logprobs": 1}
    whole = reply(engine.ask(PROMPT, **fields))
    scores = engine.scores[len(engine.states) - 1]
    assert [scores[offset].token_id for offset in range(40)] == whole
    assert all(scores[offset].logprob <= scores[offset].top[0][1] < 0.001 for offset in range(40))

    stopped = engine.ask(PROMPT, stop_token_ids=[whole[7]], **fields)
    assert (reply(stopped), stopped.finish_reason) == (whole[: whole.index(whole[7]) + 1], "stop")
    assert whole[7] not in reply(engine.ask(PROMPT, stop_token_ids=[whole[7]], min_tokens=20, **fields))[:20]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.8, "top_p": 0.9, "top_k": 20},
        {"frequency_penalty": 0.5, "presence_penalty": 0.3, "repetition_penalty": 1.2},
        {"temperature": 1.0, "top_k": 5, "grammar": "start: /[a-m ]+/"},
    ],
)
def test_self_speculation_gives_the_causal_tokens_at_any_block_length(fields):
    engine, prompt = shared_engine(NEMOTRON), cases_of(NEMOTRON)[-1]["prompt_ids"]
    modes = {"mode": "autoregressive"}, {}, {"block_length": 5}
    states = engine.run(engine.request(prompt, max_tokens=48, seed=3, **fields, **mode) for mode in modes)
    assert reply(states[0]) == reply(states[1]) == reply(states[2])
    assert len(set(states[1].commit_passes[:48])) < 48  # some drafts were accepted


def test_the_drafts_shrink_as_the_load_rises():
    engine, case = MethodEngine(NEMOTRON, max_num_seqs=128, kv_cache_tokens=16384), cases_of(NEMOTRON)[5]
    request, widest = engine.request(case["prompt_ids"], **case["params"] | {"max_tokens": 12}), {}
    for load in (2, 20, 70):
        states = [RequestState.begin(*request) for _ in range(load)]
        for state in states:
            engine.submit(state)
        while engine.loop.step() and states[0].passes < 2:
            pass
        widest[load] = sum(token >= 0 for token in states[0].canvas)
        engine.drain()
        assert all(reply(state) == case["token_ids"][:12] for state in states)
    assert widest == {2: 32, 20: 8, 70: 2}


@pytest.mark.parametrize("name", [LLADA21, LLADA22])
def test_a_block_that_ends_unchanged_keeps_its_kv(name):
    engine, rows = MethodEngine(name), []
    launch = engine.launch
    engine.launch = lambda step, *rest: rows.extend(step.passes.values()) or launch(step, *rest)
    for case in cases_of(name)[3:5]:
        rows.clear()
        engine.ask(case["prompt_ids"], cache="none", **case["params"])
        reruns = [pass_ for pass_ in rows[1:] if len(pass_.rows) > 32]
        assert len(reruns) == case["block_ends"][:-1].count("counter")


def test_editing_is_in_quality_mode_by_default():
    case = cases_of(LLADA21)[3]
    assert (case["params"]["threshold"], case["params"]["editing_threshold"]) == (0.7, 0.5)
    check(case, shared_engine(LLADA21).ask(case["prompt_ids"], max_tokens=50, ignore_eos=True))


@pytest.mark.parametrize("confidence", ["margin", "random"])
def test_only_a_probability_decides_a_rewrite(confidence):
    engine, fields = shared_engine(LLADA21), {"max_tokens": 19, "steps": 4, "seed": 1}
    fields["confidence"] = confidence
    assert trace(engine.ask(PROMPT, **fields)) == trace(engine.ask(PROMPT, editing_threshold=1, **fields))
    with pytest.raises(RequestError, match="editing_threshold"):
        engine.request(PROMPT, editing_threshold=0.5, **fields)


@pytest.mark.parametrize(
    ("name", "fields", "passes"),
    [(GEMMA, {}, 16), (LLADA21, {}, 18), (NEMOTRON, {"mode": "diffusion"}, 18), (NEMOTRON, {}, 17)],
)
def test_tokens_per_pass_sets_the_pace_of_dummy_weights(name, fields, passes):
    engine = MethodEngine(name, load_format="dummy", tokens_per_pass="4")
    assert engine.ask(PROMPT[:32], max_tokens=64, ignore_eos=True, **fields).passes == passes


def test_logits_that_are_not_finite_fail_only_their_request():
    engine, case = MethodEngine(NEMOTRON), cases_of(NEMOTRON)[5]
    engine.not_finite = []
    engine.loaded.weights.embedding[257] = torch.nan  # a special token, which it never predicts
    _, state = engine.run([engine.request([257]), engine.request(case["prompt_ids"], **case["params"])])
    assert engine.not_finite == [0]
    check(case, state)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        (NEMOTRON, {"editing_threshold": 0.5}),
        (NEMOTRON, {"t_min": 0.5}),
        (LLADA21, {"mode": "diffusion"}),
        (LLADA21, {"initial_canvas": [1]}),
        (LLADA22, {"block_length": 16}),
        ("llada2", {"max_post_steps": 3}),
        ("fast-dllm", {"editing_threshold": 0.5}),
        (GEMMA, {"threshold": 0.9}),
        (GEMMA, {"steps": 8}),
        (GEMMA, {"block_length": 33}),
        (GEMMA, {"t_min": 0.9}),
        (GEMMA, {"initial_canvas": [1] * 31}),
        (GEMMA, {"initial_canvas": [260] * 32}),
    ],
)
def test_a_field_of_another_method_is_refused_by_name(name, fields):
    with pytest.raises(RequestError) as caught:
        shared_engine(name).request(PROMPT, **fields)
    assert [caught.value.param] == list(fields)


def test_only_the_mode_that_reads_steps_takes_a_canvas_for_them():
    def longest(**fields):
        return shared_engine(NEMOTRON).request([1], steps=8, **fields)[1].max_tokens

    assert (longest(), longest(mode="autoregressive"), longest(mode="diffusion")) == (319, 319, 256)


def test_block_routing_alone_decides_which_block_lengths_are_refused():
    engine = shared_engine(LLADA22)

    def with_blocks_of_16(**changes):
        checkpoint = replace(engine.checkpoint, spec=replace(engine.spec, **changes))
        limits = replace(engine.limits, method=ModelMethod.of(checkpoint))
        return resolve(SamplingParams(block_length=16), 5, limits)[0]

    assert with_blocks_of_16(gating=shared_engine(LLADA21).spec.gating).block_length == 16
    with pytest.raises(RequestError, match="multiple of 32"):
        with_blocks_of_16(edit_tokens=None, method="unmask")


def test_a_cached_prefix_that_has_lost_half_a_block_is_cut_back_for_block_routing():
    engine = MethodEngine(LLADA22, page_size=16, kv_cache_tokens=128, max_model_len=128)
    fields = {"max_tokens": 1, "threshold": 0, "max_post_steps": 0}
    expected = trace(engine.ask(range(64), **fields))
    pages = engine.scheduler.pages
    pages.release(pages.allocate(5))  # evicts the last of the prompt's four
    engine.steps.clear()
    assert trace(engine.ask(range(64), **fields)) == expected
    assert engine.steps[0] == {1: range(32, 96)}
