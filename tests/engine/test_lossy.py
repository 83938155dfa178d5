"""Each opt-in shortcut against a plain reference of the same approximation."""

import itertools
import json

import pytest
import torch
from engines import DEVICES, Engine, expected_trace, oracle_cases, request_of, trace
from oracle_requests import FOLDERS, ORACLE, request_fields
from plain_model import PlainModel

from sangam.core.request.decoding import Decoding
from sangam.core.request.state import RequestState

each_model = pytest.mark.parametrize("model", list(FOLDERS))
each_device = pytest.mark.parametrize("device", DEVICES)
SHORTCUTS = [
    {"cache": cache, "suffix_window": window, "reuse_prompt": reuse}
    for cache in ("dual", "prefix", "none")
    for window, reuse in ((0, False), (20, False), (None, True), (15, True))
]
SHORTCUTS += [{"cache": cache, "grow_canvas": True, "reuse_prompt": True} for cache in ("dual", "none")]


def story(model):
    return next(
        case["prompt_ids"] for case in oracle_cases(model) if "story" in case["messages"][-1]["content"]
    )


@each_model
def test_the_plain_reference_gives_the_oracle(model):
    cases = [case for case in oracle_cases(model) if case["sampler"]["rule"] == "threshold"][::3]
    plain = PlainModel(FOLDERS[model])
    traces = [
        plain.generate(case["prompt_ids"], case["canvas"], case["block"], case["policy"]) for case in cases
    ]
    assert traces == list(map(expected_trace, cases))


@each_model
@each_device
def test_windows_and_reused_prompts(model, device):
    plain, engine, prompt = (
        PlainModel(FOLDERS[model]),
        Engine(model, device, overlap=True, page_size=16),
        story(model),
    )
    expected = [plain.generate(prompt, 64, 16, **options) for options in SHORTCUTS]
    states = engine.run((prompt, Decoding(64, 64, 16, **options)) for options in SHORTCUTS)
    assert list(map(trace, states)) == expected
    assert len({repr(result) for result in expected}) > len(SHORTCUTS) // 2

    # A replay on a worker that lacks the kept KV, from the middle of each later block.
    replays = []
    for (options, (canvas, commit_passes, _)), block in itertools.product(
        zip(SHORTCUTS, expected, strict=True), (1, 3)
    ):
        state = RequestState.begin(prompt, Decoding(64, 64, 16, **options))
        for number in range(max(commit_passes[: 16 * block]) + 1):
            offsets = [offset for offset, when in enumerate(commit_passes) if when == number]
            state.commit(offsets, [canvas[offset] for offset in offsets])
        replays.append(state)
        engine.submit(state)
    engine.drain()
    assert list(map(trace, replays)) == [result for result in expected for _ in range(2)]


def test_a_window_as_wide_as_the_canvas_changes_nothing():
    cases = oracle_cases("tiny-llada", ["dual"])
    windows = [case["canvas"] - request_fields(case)["block_length"] - 1 for case in cases]
    requests = [request_of(case, suffix_window=window) for case, window in zip(cases, windows, strict=True)]
    assert list(map(trace, Engine("tiny-llada").run(requests))) == list(map(expected_trace, cases))


@each_model
@each_device
def test_fp8_logits(model, device):
    ids = json.loads((ORACLE / "logits.json").read_text())[model]["input_ids"]
    everything = list(range(len(ids)))
    exact, rounded = (
        PlainModel(FOLDERS[model], fp8).forward(torch.tensor(ids), everything, everything, {})
        for fp8 in (False, True)
    )
    actual = Engine(model, device, quantization="fp8").logits(ids)
    cost = (rounded - exact).norm()
    assert 0.001 < cost / exact.norm() < 0.1
    # Sums in another order tip a few roundings, and each tips more in the next layer.
    assert (actual - rounded).norm() < 0.8 * cost
    assert (actual - exact).norm() < 1.25 * cost


@each_device
def test_many_rebuilds_beside_one_small_pass(device):
    """There are then more passes than candidates, and a graph's tables must hold them all."""
    engine = Engine("tiny-llada", device)
    states = [RequestState.begin([1, 2], Decoding(2, 2, 1, reuse_prompt=True)) for _ in range(41)]
    for state in states[1:]:
        state.commit([0], [5])
    for state in states:
        engine.submit(state)
    engine.drain()
    expected = engine.run([([1, 2], Decoding(2, 2, 1, reuse_prompt=True))])[0].canvas
    assert states[0].canvas == expected
    assert {(state.finish_reason, *state.canvas) for state in states[1:]} == {("length", *states[1].canvas)}
