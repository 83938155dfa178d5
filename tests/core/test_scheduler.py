"""One worker's Scheduler. The state machine covers its pages under every order of events."""

import pytest

from sangam.core.messages import Decode, Fetch, Keep, Prefill, Release
from sangam.core.request.decoding import Decoding
from sangam.core.request.passes import PassBuilder
from sangam.core.request.state import RequestState
from sangam.core.scheduling.capacity import Capacity
from sangam.core.scheduling.overlap import ENOUGH_DECODES
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.step import StepResult


def scheduler_of(pages=100, token_budget=1000, slots=8, max_length=100, shortest_first=False):
    capacity = Capacity(pages, 10, slots, token_budget, max_length)
    return Scheduler(capacity, PassBuilder(shifted=False), shortest_first)


def state_of(length=20, blocks=2, block_length=4, **options):
    canvas = blocks * block_length
    return RequestState.begin([1] * (length - canvas), Decoding(canvas, canvas, block_length, **options))


def finish(scheduler, step, commits=1):
    tokens = [
        7 if index < commits else -1
        for pass_ in step.passes.values()
        for index in range(len(pass_.candidates))
    ]
    return scheduler.finish(StepResult(tokens))


def run(scheduler, commits=1):
    step = scheduler.schedule()
    return [report.request for report in finish(scheduler, step, commits)] if step else []


@pytest.mark.parametrize(("shortest_first", "order"), [(False, [0, 1, 2, 3]), (True, [1, 3, 2, 0])])
def test_prefills_are_ordered_by_first_arrival_or_by_fewest_blocks(shortest_first, order):
    scheduler = scheduler_of(shortest_first=shortest_first)
    for request, blocks in [(3, 1), (2, 2), (0, 3), (1, 1)]:
        scheduler.handle(Prefill(request, 0, state_of(blocks=blocks)))
    assert run(scheduler) == order


def test_a_prefill_is_charged_its_prompt_and_its_whole_canvas():
    scheduler = scheduler_of(token_budget=59)
    for request in range(3):
        scheduler.handle(Prefill(request, 0, state_of(length=20)))
    assert run(scheduler) == [0, 1]
    assert scheduler.batcher.deficit == 19


def test_requests_whose_decodes_would_pass_the_row_cap_wait_although_pages_are_free():
    scheduler = scheduler_of(slots=4, token_budget=200)
    for request in range(4):
        scheduler.handle(Prefill(request, 0, state_of(length=100, blocks=1, block_length=90, cache="prefix")))
    assert [run(scheduler) for _ in range(20)] == [[0, 1]] * 20
    assert scheduler.pages.free == 80


def test_pages_of_a_cancelled_request_are_freed_only_after_the_steps_that_write_to_them():
    scheduler = scheduler_of(pages=2)
    scheduler.handle(Prefill(0, 0, state_of()))
    steps = scheduler.schedule(), scheduler.schedule()
    scheduler.handle(Release(0, 0))
    for step in steps:
        assert scheduler.pages.free == 0
        assert finish(scheduler, step) == []
    assert scheduler.pages.free == 2


def test_a_release_of_an_earlier_attempt_is_ignored():
    scheduler = scheduler_of()
    scheduler.handle(Prefill(0, 1, state_of()))
    scheduler.handle(Release(0, 0))
    assert run(scheduler) == [0]


def test_a_decode_scheduled_past_the_end_of_a_block_is_discarded():
    scheduler = scheduler_of()
    scheduler.handle(Keep("all"))
    scheduler.handle(Prefill(0, 0, state_of()))
    prefill = scheduler.schedule()
    assert scheduler.can_schedule_ahead()
    wasted = scheduler.schedule()
    finish(scheduler, prefill, commits=4)
    refresh = scheduler.schedule()
    assert finish(scheduler, wasted) == []
    assert [(pass_.prefill, pass_.number) for pass_ in refresh.passes.values()] == [(True, 1)]
    assert finish(scheduler, refresh)[0].offsets == [4]


@pytest.mark.parametrize(
    ("causal", "others", "ahead"),
    [(True, ENOUGH_DECODES, True), (True, ENOUGH_DECODES - 1, False), (False, ENOUGH_DECODES, False)],
)
def test_a_causal_block_that_is_ending_sits_out_a_step_if_enough_others_go_on(causal, others, ahead):
    scheduler = scheduler_of(slots=32)
    scheduler.handle(Prefill(0, 0, state_of(causal=causal)))
    run(scheduler, commits=2)
    for request in range(1, 1 + others):
        scheduler.handle(Prefill(request, 0, state_of(causal=causal)))
    ending = scheduler.schedule()
    assert scheduler.can_schedule_ahead() == ahead
    if ahead:
        without_it = scheduler.schedule()
        finish(scheduler, ending, commits=2)
        assert [report.request for report in finish(scheduler, without_it)] == list(range(1, 1 + others))
        assert finish(scheduler, scheduler.schedule())[0].offsets == [4]


@pytest.mark.parametrize(("others", "ahead"), [(ENOUGH_DECODES // 2, True), (ENOUGH_DECODES // 2 - 1, False)])
def test_half_as_many_others_are_enough_if_their_blocks_are_wide(others, ahead):
    scheduler = scheduler_of(pages=300, token_budget=2000, slots=32)
    scheduler.handle(Prefill(0, 0, state_of(causal=True)))
    run(scheduler, commits=2)
    for request in range(1, 1 + others):
        scheduler.handle(Prefill(request, 0, state_of(96, block_length=32, causal=True)))
    scheduler.schedule()
    assert scheduler.can_schedule_ahead() == ahead


@pytest.mark.parametrize(
    ("keep", "cache", "stays"),
    [("all", "dual", True), ("resident", "dual", False), ("resident", "none", True), ("none", "none", False)],
)
def test_who_stays_for_the_next_block(keep, cache, stays):
    scheduler = scheduler_of(pages=2)
    scheduler.handle(Keep(keep))
    scheduler.handle(Prefill(0, 0, state_of(cache=cache)))
    [report] = finish(scheduler, scheduler.schedule(), commits=4)
    assert (report.left, scheduler.pages.free) == ((False, 0) if stays else (True, 2))


def test_a_prefill_that_is_handed_off_runs_once_and_holds_its_pages_until_released():
    scheduler = scheduler_of(pages=2)
    scheduler.handle(Prefill(0, 0, state_of(), hand_off=True))
    assert [run(scheduler), run(scheduler), scheduler.pages.free] == [[0], [], 0]
    scheduler.handle(Release(0, 0))
    assert scheduler.pages.free == 2


def test_a_fetch_waits_for_pages_and_runs_only_once_its_kv_has_come():
    scheduler, state = scheduler_of(pages=2), state_of()
    scheduler.handle(Prefill(0, 0, state_of()))
    run(scheduler)
    scheduler.handle(Fetch(1, 0, state.copy(), sender=5))
    assert scheduler.allocate_fetches() == []
    scheduler.handle(Release(0, 0))
    assert [len(transfer.pages) for transfer in scheduler.allocate_fetches()] == [2]
    assert scheduler.schedule() is None
    state.commit([0], [7])
    scheduler.handle(Decode(1, 0, state))
    assert [(pass_.prefill, pass_.candidates) for pass_ in scheduler.schedule().passes.values()] == [
        (False, [1, 2, 3])
    ]


def test_a_fetch_that_waits_for_pages_is_not_overtaken_by_smaller_prefills():
    scheduler = scheduler_of(pages=6)
    scheduler.handle(Prefill(0, 0, state_of(length=20)))
    assert run(scheduler) == [0]
    scheduler.handle(Fetch(1, 0, state_of(length=50), sender=9))
    scheduler.handle(Prefill(2, 0, state_of(length=20)))
    assert (scheduler.allocate_fetches(), run(scheduler)) == ([], [0])
    scheduler.handle(Release(0, 0))
    assert [transfer.request for transfer in scheduler.allocate_fetches()] == [1]
