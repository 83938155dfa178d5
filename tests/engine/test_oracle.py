"""The research code's outputs, token for token and pass for pass."""

import json

import pytest
import torch
from clusters import cached_cases, short_cases
from engines import DEVICES, FUSED_DEVICE, Engine, expected_trace, oracle_cases, request_of, trace
from oracle_requests import FOLDERS, ORACLE


@pytest.fixture(scope="module", params=list(FOLDERS))
def model(request):
    return request.param


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return request.param


@pytest.fixture(scope="module")
def engine(model, device):
    return Engine(model, device, token_budget=16384)


def mismatches(cases, states):
    assert len(cases) >= 24
    return [
        case["id"] for case, state in zip(cases, states, strict=True) if trace(state) != expected_trace(case)
    ]


def test_each_case_alone(engine, model, device):
    """On a CPU, some are left to the next test."""
    uncached = [case for case in oracle_cases(model) if case["policy"] == "none"]
    cases = oracle_cases(model) if device == "cuda" else short_cases(model) + uncached[1::4]
    assert mismatches(cases, [engine.run([request_of(case)])[0] for case in cases]) == []


def test_all_cases_in_one_batch(engine, model):
    cases, steps_before = oracle_cases(model), engine.loop.steps
    assert mismatches(cases, engine.run(map(request_of, cases))) == []
    assert engine.loop.steps - steps_before < 1.1 * max(case["passes"] for case in cases)


def test_cases_with_overlapped_steps_small_pages_and_little_memory(model, device):
    engine = Engine(model, device, overlap=True, page_size=16, kv_cache_tokens=900, token_budget=96)
    cases = oracle_cases(model) if device == "cuda" else cached_cases(model)
    assert mismatches(cases, engine.run(map(request_of, cases))) == []


@pytest.mark.parametrize(
    ("where", "ranks"), [("cpu", None), *(pytest.param("cuda", n, marks=pytest.mark.gpu) for n in (1, 2))]
)
def test_cases_with_tensor_parallelism(model, where, ranks):
    ranks = ranks or {"tiny-llada": 2, "tiny-dream": 4}[model]  # which are more than Dream's KV heads
    engine = Engine(model, where, ranks=ranks, token_budget=16384)
    assert engine.loaded.runner.model.group.capturable == (ranks == 1)  # then NCCL runs inside the graphs
    cases = oracle_cases(model) if where == "cuda" else short_cases(model)
    assert mismatches(cases, engine.run(map(request_of, cases))) == []


def test_logits(engine, model):
    expected = json.loads((ORACLE / "logits.json").read_text())[model]
    top = engine.logits(expected["input_ids"]).topk(5)
    assert top.indices.tolist() == expected["top_ids"]
    torch.testing.assert_close(top.values, torch.tensor(expected["top_logits"]), atol=1e-3, rtol=0)


def test_a_reply_ends_at_its_stop_token_and_runs_no_later_block(engine, model):
    stop_ids = {"tiny-llada": (499, 493), "tiny-dream": (482, 480)}[model]
    cases = [case for case in short_cases(model) if case["stop_index"] is not None]
    states = engine.run(request_of(case, stop_ids=stop_ids) for case in cases)
    for case, state in zip(cases, states, strict=True):
        length = case["stop_index"] + 1
        assert (state.finish_reason, state.settled) == ("stop", length)
        assert state.canvas[:length] == case["canvas_ids"][:length]
        assert state.passes == max(case["commit_pass"][:length]) + 1
    assert any(state.passes < case["passes"] for case, state in zip(cases, states, strict=True))


@pytest.mark.skipif(FUSED_DEVICE.type == "cuda", reason="the GPU runs every case on the kernels")
def test_a_case_on_the_interpreted_kernels(model):
    pytest.importorskip("triton")
    from sangam.kernels.gpu import GPU
    from sangam.kernels.triton_backend import TritonKernels

    kv_heads = {"tiny-llada": 4, "tiny-dream": 2}[model]
    kernels = TritonKernels(4, kv_heads, 64, torch.float32, GPU(False, 8, interpreted=True), FUSED_DEVICE)
    case = min(
        (case for case in oracle_cases(model) if case["policy"] == "dual"), key=lambda case: case["passes"]
    )
    [state] = Engine(model, kernels=kernels, max_num_seqs=1).run([request_of(case, max_tokens=1)])
    assert state.canvas[: case["block"]] == case["canvas_ids"][: case["block"]]
    assert state.commit_passes[: case["block"]] == case["commit_pass"][: case["block"]]
