"""When `auto` guesses, and with how many rows. The device's results are scripted."""

import pytest

from sangam.core.messages import Keep, Prefill
from sangam.core.request.decoding import Decoding
from sangam.core.request.passes import PassBuilder
from sangam.core.request.state import RequestState
from sangam.core.scheduling.capacity import Capacity, GuessLimits
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.step import StepResult


def steps_of(limits, requests, block, causal, slots=64, first_blocks=2, backs_off=False):
    """Every step, when each forward commits one token. All requests but the first have two blocks."""
    capacity = Capacity(1000, 16, slots, 8192, 256, chunked=causal)
    scheduler = Scheduler(capacity, PassBuilder(False), guess_limits=limits)
    scheduler.handle(Keep("all"))
    for request in range(requests):
        length = block * (2 if request else first_blocks)
        state = RequestState.begin([1] * 32, Decoding(length, length, block, causal=causal))
        scheduler.handle(Prefill(request, 0, state))
    steps = []
    while step := scheduler.schedule():
        steps.append(step)
        tokens = [-min(place, 1) for one in step.passes.values() for place in range(len(one.candidates))]
        verified = {seq.slot: [([32 + seq.state.settled], [0])] for seq in scheduler.sequences.values()}
        scheduler.finish(StepResult(tokens, verified=verified))
        for seq in scheduler.sequences.values():
            seq.misses = seq.misses if backs_off else 0
    return steps


def most_rows(steps):
    return max(sum(branches.rows for branches in step.branches.values()) for step in steps)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("requests", "rows"), [(1, 64), (2, 64), (3, 0), (64, 0)])
def test_guesses_take_only_free_rows_for_which_there_are_graphs(requests, rows, causal):
    steps = steps_of(GuessLimits(256, None, 64), requests, 16, causal)
    assert most_rows(steps) == rows
    assert any(step.kept for step in steps) == bool(rows)


def test_a_wide_causal_blocks_first_pass_has_nothing_to_guess_from():
    opening, following = steps_of(GuessLimits(256, None, 64), 1, 16, True)[16:18]
    assert (len(opening.passes[0].rows), opening.kept, opening.branches) == (32, [0], {})
    assert following.branches[0].guesses == 3


def test_prefills_that_cannot_be_admitted_do_not_stop_the_guesses():
    steps = steps_of(GuessLimits(256, None, 64), 3, 8, False, slots=1)
    assert [bool(step.branches) for step in steps[:8]] == [False] + [True] * 7


@pytest.mark.parametrize(("requests", "rows"), [(16, 128), (17, 0)])
def test_small_blocks_go_on_without_the_host_beyond_the_free_rows(requests, rows):
    steps = steps_of(GuessLimits(256, None, 64, ahead_rows=128), requests, 4, True)
    assert most_rows(steps) == rows
    assert not any(branches.guesses for step in steps for branches in step.branches.values())


def test_it_backs_off_for_guesses_that_missed_and_not_for_steps_that_had_no_room_for_any():
    steps = steps_of(GuessLimits(256, None, 64), 4, 8, True, first_blocks=7, backs_off=True)
    guessed = [any(branches.guesses for branches in step.branches.values()) for step in steps]
    crowded, missing, resting = [False] * 16, [True] * 12, [False] * 20
    assert guessed == crowded + missing + resting + [True] * 3 + [False] * 5
