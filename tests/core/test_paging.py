"""Block-causal requests that grow, share pages, give way and take turns, on fake workers."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest
from core.fake_cluster import FakeCluster
from core.generators import fitted

from sangam.core.layout import parse_layout
from sangam.core.messages import Prefill
from sangam.core.request.decoding import Decoding
from sangam.core.request.passes import PassBuilder
from sangam.core.request.state import RequestState
from sangam.core.routing.placement import Placement
from sangam.core.scheduling.capacity import Capacity
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.scheduling.sizing import MemoryBudget, SlidingLayers, fit_capacity
from sangam.core.settings import Settings
from sangam.core.step import StepResult

LONGEST = 48
TEXT = random.Random(0).choices(range(1, 20), k=LONGEST)


def causal(length, block=4, **options):
    return Decoding(length, length, block, causal=True, **{"cache_salt": ""} | options)


def tiny_capacity(chance, window):
    """Its pools have little more than one request needs."""
    tokens = chance.choice([LONGEST, LONGEST + 10, 2 * LONGEST])
    settings = Settings(
        page_size=2, kv_cache_tokens=tokens, max_num_seqs=6, token_budget=chance.choice([3, 16])
    )
    memory = MemoryBudget("cpu", tokens + chance.choice([22, 30, 99]))
    sliding = window and SlidingLayers(window, 4, 1)
    return fit_capacity(settings, "colocated", LONGEST, memory, lambda _: 0, 1, chunked=True, sliding=sliding)


@pytest.mark.parametrize("window", [None, 1, 5])
@pytest.mark.parametrize("layout", ["1C", "2C", "1P1D", "2P1D1C"])
def test_every_reply_is_the_undisturbed_one_however_often_the_pools_run_out(layout, window):
    preemptions = 0
    for seed in range(10):
        chance = random.Random(f"{layout} {window} {seed}")
        cluster = FakeCluster(Placement(40), PassBuilder(shifted=seed % 3 == 0))
        router = cluster.router

        def join(role, chance=chance, cluster=cluster):
            cluster.join(role, tiny_capacity(chance, window), overlap=chance.random() < 0.7)

        for role in parse_layout(layout):
            join(role)
        for _ in range(8):
            prompt = [*TEXT[: chance.randrange(28)], chance.randrange(2)]
            block, priority = chance.choice([1, 4, 4]), chance.choice([0, 0, -1, 1])
            cluster.submit(prompt, causal(chance.choice([8, 20]), block, priority=priority))
            cluster.run(chance, chance.randrange(30))
            view, fault = chance.choice(list(router.workers.values())), chance.randrange(20)
            if fault == 0:
                router.assign(view.id, chance.choice(["prefill", "colocated"]), view.token_budget)
            elif fault < 3:
                (router.drain_worker if fault == 1 else cluster.kill)(view.id)
                join(view.role)
            elif fault == 3 and router.requests:
                cluster.cancel(chance.choice(list(router.requests)))
        assert not cluster.run(chance, 50_000), "the cluster never comes to rest"
        cluster.check_at_rest()
        preemptions += router.preemptions
    assert preemptions


def test_the_youngest_request_gives_way():
    cluster, chance = FakeCluster(Placement(40), PassBuilder(False)), random.Random(0)
    cluster.join("colocated", Capacity(10, 4, 4, 64, 40, chunked=True))
    requests = [cluster.router.requests[cluster.submit([first] * 4, causal(32))] for first in (1, 2, 3)]
    attempts = []
    while cluster.run(chance, 1):
        if 0 not in cluster.endings:
            attempts = [req.attempt for req in requests]
    assert attempts[0] == 0 and attempts[2] >= attempts[1] > 0
    assert list(cluster.endings.items()) == [(request, "finished") for request in range(3)]


@pytest.mark.parametrize("layout", ["1C", "1P1D"])
@pytest.mark.parametrize(("salt", "at_once"), [("", 6), (None, 2)])
def test_a_shared_page_counts_once_at_the_worker_and_at_the_router(layout, salt, at_once):
    cluster, chance, most = FakeCluster(Placement(40), PassBuilder(False)), random.Random(0), 0
    for role in parse_layout(layout):
        cluster.join(role, Capacity(20, 8, 6, 64, 112, chunked=True))
    decoder = cluster.workers[len(cluster.workers) - 1]
    cluster.submit(TEXT, causal(8, 8, cache_salt=salt, steps=8))
    while cluster.states[0].passes < 2:
        cluster.run(chance, 1)
    decoder.loop._launch, launch = lambda: None, decoder.loop._launch  # or the first would soon end
    for _ in range(5):
        cluster.submit(TEXT, causal(8, 8, cache_salt=salt, steps=8))
    cluster.run(chance, 1000)
    decoder.loop._launch, decoder.idle = launch, False
    while cluster.run(chance, 1):
        most = max(most, sum(seq.slot is not None for seq in decoder.scheduler.sequences.values()))
    assert most == at_once


def submit(scheduler, request, prompt, decoding):
    scheduler.handle(Prefill(request, 0, RequestState.begin(prompt, fitted(prompt, decoding))))


def run(scheduler):
    """One step, in which each pass commits one token."""
    step = scheduler.schedule()
    candidates = [range(len(pass_.candidates)) for pass_ in step.passes.values()]
    scheduler.finish(StepResult([-1 if index else 7 for indices in candidates for index in indices]))
    return step


def test_wide_decodes_take_turns_and_leave_room_for_a_long_prompt():
    capacity = Capacity(1000, 128, 64, 8192, 2**18, chunked=True)
    scheduler = Scheduler(capacity, PassBuilder(False))
    for request in range(48):
        submit(scheduler, request, [request] * 256, causal(2**17, 256))
    while len(scheduler.batcher):
        run(scheduler)
    assert capacity.pages - scheduler.pages.free == 48 * 4
    submit(scheduler, 48, [1] * 32_000, causal(256, 256))
    steps = [run(scheduler) for _ in range(18)]
    assert all(sum(len(one.rows) for one in step.passes.values()) <= capacity.step_rows for step in steps)
    for one, other in pairwise(steps):
        assert {*one.requests, *other.requests} >= set(range(48))
    assert scheduler.sequences[48].state.passes > 0


def test_a_pass_that_cannot_join_any_decodes_gets_a_step_of_its_own():
    scheduler = Scheduler(Capacity(100, 128, 4, 64, 2**18, chunked=True), PassBuilder(False))
    submit(scheduler, 0, [1], causal(1024, 32))
    run(scheduler)
    submit(scheduler, 1, [1], causal(8192, 8192))
    assert any(run(scheduler).requests == [1] for _ in range(70))


def test_the_canvas_grows_block_by_block():
    state = RequestState.begin([1], replace(causal(2**18 - 1), lead=1))
    state.commit([0, 1, 2], [7, 7, 7])
    assert (state.canvas, state.commit_passes) == ([7, 7, 7, -1, -1, -1, -1], [0, 0, 0, -1, -1, -1, -1])
