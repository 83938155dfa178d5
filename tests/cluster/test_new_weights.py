"""New weights and sleep from Python, with several workers, late ones and requests under way."""

import asyncio
import os
import signal
from functools import partial

import pytest
import torch
from clusters import TOKEN, joined_worker
from retrained import LLADA, retrain, tensors_of
from servers import PATIENCE_S, free_port

from sangam import LLM, AsyncLLM, SamplingParams
from sangam.core.errors import RequestError, UnavailableError
from sangam.protocol.fim import gap_request

PROMPT = list(range(5, 25))
PARAMS = SamplingParams(max_tokens=32, block_length=8, ignore_eos=True, logprobs=0, temperature=0)


def scores(replies):
    return [score.logprob for score in replies[0].logprobs]


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return retrain(LLADA, tmp_path_factory.mktemp("new"))


@pytest.fixture(scope="module")
def fresh(new):
    with LLM(new, device="cpu") as llm:
        llm.expected = pytest.approx(scores(llm.generate(PROMPT, PARAMS)), abs=1e-4)
        yield llm


def test_llm_takes_tensors_a_folder_and_sleep(fresh, new):
    llm, tensors = fresh, tensors_of(LLADA)
    assert llm.tokenizer.decode(llm.tokenizer.encode("a cat")) == "a cat"
    # As a model gives them: parameters, of which some are not contiguous.
    parameters = ((name, torch.nn.Parameter(one.t().contiguous().t())) for name, one in tensors.items())
    assert llm.update_weights(parameters) == llm.weight_version == "1"
    old = llm.generate(PROMPT, PARAMS)
    assert old[0].weight_version == "1" and scores(old) != llm.expected
    name = next(iter(tensors))
    for bad in (
        {},
        3,
        [tensors],
        {name: 1.0},
        {name: tensors[name].long()},
        {name: tensors[name].to("meta")},
    ):
        with pytest.raises(RequestError):
            llm.update_weights(bad)
    assert llm.generate(PROMPT, PARAMS) == old
    llm.sleep()
    with pytest.raises(UnavailableError, match="asleep"):
        llm.generate(PROMPT, PARAMS)
    assert llm.update_weights(new, "best") == "best"
    llm.wake_up()
    assert scores(llm.generate(PROMPT, PARAMS)) == llm.expected
    assert [llm.update_weights(new, version) for version in (5, None, None)] == ["5", "6", "7"]
    with pytest.raises(RequestError, match="not valid Unicode"):
        llm.update_weights(new, "\ud800")


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.05)


async def under_load(llm, sources, expected):
    """Update again and again while clients ask. Every reply must be wholly that of the version it names."""
    seen, done = set(), asyncio.Event()

    async def ask():
        while not done.is_set():
            replies = await llm.generate(PROMPT, PARAMS)
            assert scores(replies) == expected[int(replies[0].weight_version) % 2]
            seen.add(replies[0].weight_version)

    async with asyncio.TaskGroup() as clients:
        for _ in range(3):
            clients.create_task(ask())
            await asyncio.sleep(0.02)
        for number in range(1, 5):
            await llm.update_weights(sources[number % 2])
        await asyncio.sleep(0)
        done.set()
    assert seen == set("01234")


async def during_a_search(llm, source):
    """Filling a gap takes several rounds of generations, between which the cluster is idle."""
    request = gap_request(["The cat"], {"suffix": " sat.", "max_tokens": 4}, False)
    with await llm.begin(request) as submission:
        await llm.update_weights(source)
        assert submission.choices[0].generation.state.finish_reason
        assert (await submission.replies())[0].weight_version != llm.weight_version


async def during_an_estimate(llm, source):
    """So does a likelihood of many samples."""
    score = partial(llm.likelihood, PROMPT, PROMPT, samples=200, seed=1)
    before, scoring = await score(), asyncio.create_task(score())
    while not llm.status()["active"]:
        await asyncio.sleep(0)
    await llm.update_weights(source)
    during, after = await scoring, await score()
    assert during.logprob == pytest.approx(before.logprob, abs=1e-3) != after.logprob
    assert before.weight_version == during.weight_version != after.weight_version == llm.weight_version


def test_no_reply_mixes_versions_and_no_late_worker_serves_an_old_one(fresh, new):
    port = free_port()

    async def main():
        options = {"layout": "1P1D", "cluster_port": port, "cluster_token": TOKEN, "device": "cpu"}
        async with AsyncLLM(LLADA, **options) as llm:

            def states():
                return [worker["state"] for worker in llm.status()["workers"] if worker["state"] != "dead"]

            old = pytest.approx(scores(await llm.generate(PROMPT, PARAMS)), abs=1e-4)
            await under_load(llm, [LLADA, tensors_of(new)], [old, fresh.expected])
            await during_a_search(llm, LLADA)
            await during_an_estimate(llm, tensors_of(new))
            with joined_worker(f"127.0.0.1:{port}"):
                await until(lambda: states() == ["ready", "ready", "stale"])
                assert scores(await llm.generate(PROMPT, PARAMS)) == fresh.expected
                await llm.update_weights(dict([tensors_of(new).popitem()]))
                assert states()[2] == "stale"
                await llm.update_weights(tensors_of(new))
                assert states() == ["ready"] * 3
                for worker in llm.status()["workers"][:2]:
                    os.kill(worker["pid"], signal.SIGKILL)
                assert scores(await llm.generate(PROMPT, PARAMS)) == fresh.expected

    asyncio.run(main())


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"quantization": "int4"}, {"layout": "1P1D"}])
def test_on_a_gpu_graphs_survive_updates_and_sleep(new, options):
    options = options | {"dtype": "float32", "gpu_memory_utilization": 0.3}
    with LLM(new, **options) as llm:
        expected = scores(llm.generate(PROMPT, PARAMS))
        with pytest.raises(RequestError, match="enable_sleep_mode"):
            llm.sleep()
    tensors = {name: one.cuda() for name, one in tensors_of(new).items()}
    with LLM(LLADA, enable_sleep_mode=True, **options) as llm:
        old = scores(llm.generate(PROMPT, PARAMS))
        llm.sleep()
        llm.wake_up()
        assert scores(llm.generate(PROMPT, PARAMS)) == old != expected
        llm.update_weights(tensors)
        llm.sleep()
        llm.wake_up()
        assert scores(llm.generate(PROMPT, PARAMS)) == pytest.approx(expected, abs=1e-4)
        llm.sleep(level=2)
        llm.wake_up()
        with pytest.raises(UnavailableError, match="dropped the weights"):
            llm.generate(PROMPT, PARAMS)
        llm.update_weights(tensors_of(LLADA))
        assert scores(llm.generate(PROMPT, PARAMS)) == old


@pytest.mark.gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the whole GPU: run it without -n")
def test_waking_on_a_full_gpu_fails_and_can_be_tried_again():
    with LLM(LLADA, enable_sleep_mode=True, kv_cache_tokens=2**20) as llm:
        old, awake = scores(llm.generate(PROMPT, PARAMS)), torch.cuda.mem_get_info()[0]
        llm.sleep()
        assert torch.cuda.mem_get_info()[0] > awake
        trainer = torch.empty(torch.cuda.mem_get_info()[0] - 2**26, dtype=torch.uint8, device="cuda")
        with pytest.raises(RequestError, match="out of memory"):
            llm.wake_up()
        del trainer
        torch.cuda.empty_cache()
        llm.wake_up()
        assert scores(llm.generate(PROMPT, PARAMS)) == old
