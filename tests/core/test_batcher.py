"""The paper's Algorithm 1, its amortised bound, and the holes that its pseudocode leaves."""

import math

from hypothesis import given
from hypothesis import strategies as st

from sangam.core.scheduling.batcher import MAX_WAIT_STEPS, Batcher

LONGEST = 60
sizes = st.integers(1, LONGEST)
budgets = st.integers(1, 50)


class Slots:
    def __init__(self, free=math.inf):
        self.free = free

    def can_allocate(self, request):
        return self.free > 0

    def allocate(self, request):
        assert self.free > 0
        self.free -= 1

    def cut(self, request, tokens, budget):
        return tokens


def batcher_of(token_budget, prefills, step_rows=10**6, memory=None):
    batcher = Batcher(token_budget, step_rows, memory or Slots())
    for request, tokens in enumerate(prefills):
        batcher.add(request, tokens, (request,))
    return batcher


def test_a_worked_example_of_algorithm_1():
    batcher = batcher_of(1024, [1500, 300, 2000, 100, 3000, 10])
    steps = [
        # decode tokens, admitted, deficit
        (256, [], 768),
        (256, [0], 36),  # 1024 - 256 + 768 - 1500
        (288, [1], 472),  # request 3 would fit, but request 2 stops the scan
        (320, [], 1176),
        (64, [2, 3], 36),
        (0, [4], 0),  # an empty step takes its head at any size, and leaves no debt
        (1020, [], 4),
        (1000, [5], 0),
    ]
    assert [(decodes, batcher.admit(decodes), batcher.deficit) for decodes, _, _ in steps] == steps


@given(budgets, st.lists(st.tuples(st.lists(sizes, max_size=3), st.integers(0, 70), st.integers(1, 70))))
def test_every_window_obeys_the_papers_bound(tau, phases):
    """Prefill tokens <= W * tau - sum(D) + the deficit carried in + what three kinds of step overdraw."""
    batcher, tokens = batcher_of(tau, []), []
    waited = balance = lowest = 0
    for arrivals, decodes, repeats in phases:
        for size in arrivals:
            batcher.add(len(tokens), size, (len(tokens),))
            tokens.append(size)
        for _ in range(repeats):
            carried = batcher.deficit
            admitted = [tokens[request] for request in batcher.admit(decodes)]
            overdraft = max(decodes + sum(admitted) - tau - carried, 0)
            idle = decodes == 0 and len(admitted) == 1
            overdue = waited >= MAX_WAIT_STEPS and len(admitted) == 1
            flooded = decodes > tau and not admitted
            assert not overdraft or idle or overdue or flooded
            waited = waited + 1 if len(batcher) and not admitted else 0

            # The lowest start stands for every window that ends at this step.
            lowest = min(lowest, balance + carried)
            balance += sum(admitted) - (tau - decodes) - overdraft
            assert balance <= lowest
            assert 0 <= batcher.deficit < LONGEST


@given(st.data(), st.integers(2, 50), st.lists(sizes, min_size=1, max_size=30))
def test_with_moderate_decodes_the_budget_is_met_to_within_one_prefill(data, tau, prefills):
    batcher, spent, allowed = batcher_of(tau, prefills), 0, 0
    decodes = data.draw(st.lists(st.integers(1, tau - 1), min_size=1, max_size=10))
    for decode_tokens in decodes * 20:
        spent += sum(prefills[request] for request in batcher.admit(decode_tokens))
        allowed += tau - decode_tokens
        assert spent <= allowed
        assert not len(batcher) or allowed - spent == batcher.deficit < max(prefills)


@given(budgets, st.lists(st.tuples(st.sampled_from("aaars"), st.integers(0, 15), sizes, st.booleans())))
def test_prefills_are_admitted_once_and_in_order_whenever_they_were_added(tau, actions):
    batcher, waiting = batcher_of(tau, []), set()
    for action, request, size, allocated in actions:
        if action == "a" and request not in waiting:
            batcher.add(request, size, (request,), allocated)
            waiting.add(request)
        elif action == "r":
            batcher.remove(request)
            waiting.discard(request)
        elif action == "s":
            admitted = batcher.admit(request)
            assert admitted == sorted(waiting)[: len(admitted)]
            waiting -= set(admitted)
        assert len(batcher) == len(waiting)


@given(budgets, st.lists(sizes, min_size=1, max_size=5), st.lists(st.integers(0, 99), min_size=1))
def test_the_kth_prefill_is_in_by_step_k_times_the_longest_wait_whatever_the_decodes(tau, prefills, decodes):
    batcher, admitted = batcher_of(tau, prefills), []
    for request in range(len(prefills)):
        for step in range(MAX_WAIT_STEPS + 1):
            admitted += batcher.admit(decodes[step % len(decodes)])
        assert request in admitted


@given(budgets, sizes, st.integers(1, 50))
def test_the_head_waits_just_until_the_spare_budget_adds_up_to_it(spare, size, decodes):
    batcher, steps = batcher_of(decodes + spare, [size]), math.ceil(size / spare)
    assert [batcher.admit(decodes) for _ in range(steps)] == [[]] * (steps - 1) + [[0]]


def test_when_decodes_fill_the_budget_one_prefill_enters_after_each_longest_wait():
    batcher, period = batcher_of(100, [10, 10, 10]), MAX_WAIT_STEPS + 1
    admissions = {step: admitted for step in range(1, 4 * period) if (admitted := batcher.admit(100))}
    assert admissions == {period: [0], 2 * period: [1], 3 * period: [2]}


def test_a_trickle_of_small_prefills_hoards_no_deficit():
    batcher = batcher_of(100, [])
    for request in range(500):
        batcher.add(request, 1, (request,))
        assert batcher.admit(10) == [request]
    for request in range(500, 600):
        batcher.add(request, 40, (request,))
    assert batcher.admit(10) == [500, 501]


def test_waiting_for_memory_keeps_the_deficit_but_earns_neither_more_nor_a_turn():
    memory = Slots(1)
    batcher = batcher_of(100, [250, 40], memory=memory)
    assert (batcher.admit(10), batcher.deficit) == ([], 90)
    memory.free = 0
    assert not any(batcher.admit(10) for _ in range(2 * MAX_WAIT_STEPS))
    assert batcher.deficit == 90
    memory.free = 2
    assert [batcher.admit(10), batcher.admit(10)] == [[], [0]]


def test_only_a_prefill_that_holds_its_pages_passes_one_that_waits_for_pages():
    batcher = batcher_of(100, [10, 10], memory=Slots(0))
    batcher.add(2, 10, (2,), allocated=True)
    assert batcher.admit(0) == [2]
    assert batcher.admit(0) == []


@given(st.integers(LONGEST, 200), st.lists(sizes, max_size=30), st.integers(0, 50))
def test_a_step_is_filled_up_to_its_row_cap_and_no_further(cap, prefills, decodes):
    admitted = batcher_of(10**4, prefills, step_rows=cap).admit(decodes)
    assert decodes + sum(prefills[: len(admitted)]) <= cap
    assert len(admitted) == len(prefills) or decodes + sum(prefills[: len(admitted) + 1]) > cap


def test_cancelled_prefills_do_not_pile_up_behind_a_blocked_head():
    batcher = batcher_of(100, [10], memory=Slots(0))
    for request in range(1, 1000):
        batcher.add(request, 10, (request,))
        batcher.remove(request)
    assert max(map(len, (*batcher._queue._by_order, *batcher._queue._by_urgency))) <= 2
