"""Each family against its authors' own code: logits, tokens, and the order in which they are fixed."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from engines import DEVICES, Engine
from servers import Server

from sangam.core.errors import ConfigError
from sangam.core.request.decoding import Decoding
from sangam.core.settings import Settings

GOLDEN = Path(__file__).parents[1] / "data" / "golden"
# The cases of these need methods of their own, and are in tests/engine/test_methods.py.
OTHER_METHODS = ("diffusion-gemma", "LLaDA2.1-tiny", "LLaDA2.2-tiny", "nemotron")
NAMES = sorted({path.parent.name for path in GOLDEN.glob("*/golden.json")} - {*OTHER_METHODS})
SMALL = {"max_model_len": 256, "max_num_seqs": 8, "token_budget": 512, "kv_cache_tokens": 2048}


def golden(name):
    return json.loads((GOLDEN / name / "golden.json").read_text())


def cases_of(name):
    cases = [case for case in golden(name)["cases"] if not case.get("expected_to_differ")]
    assert cases
    return cases


def outcome(token_ids, commit_passes):
    passes = sorted(set(commit_passes))
    return token_ids, [passes.index(number) for number in commit_passes]


def expected(name):
    return [outcome(case["token_ids"], case["commit_order"]) for case in cases_of(name)]


def request_of(case, spec):
    """Built here, so that the engine's tests need none of the request path's libraries."""
    fields = {"block_length": spec.causal_block or 32} | case["params"]
    assert fields.pop("ignore_eos")
    if spec.causal_block:
        lead = len(case["prompt_ids"]) % fields["block_length"]
        fields |= {"causal": True, "lead": lead, "sub_block": None if "steps" in fields else spec.sub_block}
    return case["prompt_ids"], Decoding(max_tokens=fields["gen_length"], **fields)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_logits_and_cases_alone_and_in_one_batch(name, device):
    engine = Engine(GOLDEN / name, device, **SMALL)
    # Qwen2's heads are of 16 here, which the fused kernels do not take.
    assert engine.loaded.runner.model.kernels.capturable == (device == "cuda" and engine.spec.head_size > 16)

    logits = golden(name)["logits"]
    rows = engine.logits(logits["ids"])[logits["rows"]]
    torch.testing.assert_close(rows, torch.tensor(logits["values"]), atol=2e-3, rtol=0)

    requests = [request_of(case, engine.spec) for case in cases_of(name)]
    for states in ([engine.run([request])[0] for request in requests], engine.run(requests)):
        assert [outcome(state.canvas, state.commit_passes) for state in states] == expected(name)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["LLaDA2.1-tiny", "LLaDA2.2-tiny", "nemotron"])
def test_logits_of_families_with_other_methods(name, device):
    logits = golden(name)["logits"]
    rows = Engine(GOLDEN / name, device, **SMALL).logits(logits["ids"])[logits["rows"]]
    torch.testing.assert_close(rows, torch.tensor(logits["values"]), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("device", "ranks"), [("cpu", 2), ("cpu", 4), pytest.param("cuda", 2, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", NAMES)
def test_cases_with_tensor_parallelism(name, device, ranks):
    if (name, ranks) == ("llada-moe", 4):
        with pytest.raises(ConfigError, match=r"does not divide this model's 2 heads.*these sizes do: 1, 2$"):
            Engine(GOLDEN / name, tensor_parallel_size=4)
        return
    engine = Engine(GOLDEN / name, device, ranks=ranks, **SMALL)
    states = engine.run(request_of(case, engine.spec) for case in cases_of(name))
    assert [outcome(state.canvas, state.commit_passes) for state in states] == expected(name)


@pytest.mark.parametrize("name", NAMES)
def test_cases_as_the_server_prepares_them(name):
    """A case leaves its block length and attention to the family's defaults."""
    pytest.importorskip("pydantic")
    from sangam.cluster.activity import Activity
    from sangam.loading import LoadedModel
    from sangam.params import SamplingParams
    from sangam.prepare.decoding import resolve

    loaded = LoadedModel(Settings(model=str(GOLDEN / name)), None, Activity())
    limits = loaded.usable_limits(SamplingParams(), None)
    states = Engine(GOLDEN / name, token_limit=limits.token_limit, **SMALL).run(
        (case["prompt_ids"], *resolve(SamplingParams(**case["params"]), len(case["prompt_ids"]), limits))
        for case in cases_of(name)
    )
    assert [outcome(state.canvas, state.commit_passes) for state in states] == expected(name)


@pytest.mark.parametrize("name", NAMES)
def test_cases_from_concurrent_clients(name):
    pytest.importorskip("fastapi")

    def ask(case):
        body = {"prompt": case["prompt_ids"], "return_token_ids": True} | case["params"]
        [choice] = server.client.post("/v1/completions", json=body).raise_for_status().json()["choices"]
        return outcome(choice["token_ids"], choice["commit_passes"])

    with Server(GOLDEN / name, "--dtype", "float32") as server, ThreadPoolExecutor(8) as clients:
        assert list(clients.map(ask, cases_of(name))) == expected(name)
