"""Patterns of arrival."""

import math

import numpy as np
import pytest

from sangam.bench.load import Load
from sangam.bench.settings import LoadSettings
from sangam.bench.trace import Row, Trace
from sangam.core.errors import ConfigError

TIMED = Trace([Row(100, 1, 1), Row(101, 2, 1), Row(104, 3, 1)])
UNTIMED = Trace([Row(0, length, 1) for length in range(1, 101)], timed=False)


def arrivals(trace=None, **flags):
    return [request.arrival_s for request in Load(LoadSettings(**flags), trace).requests()]


@pytest.mark.parametrize(
    ("flags", "variation"),
    [({"arrivals": "poisson"}, 1), ({"burstiness": 0.25}, 2), ({"burstiness": 100}, 0.1)],
)
def test_drawn_gaps_have_the_rate_and_the_spread_asked_for(flags, variation):
    gaps = np.diff(arrivals(TIMED, rate=8, requests=20_000, **flags))
    assert gaps.mean() == pytest.approx(1 / 8)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, rel=0.05)


def test_the_burstiest_arrivals_still_span_the_run():
    for seed in range(20):
        assert arrivals(TIMED, rate=1, burstiness=0.001, seed=seed)[-1] == pytest.approx(2)


@pytest.mark.parametrize(("swing", "period"), [(1 / 3, None), (1, 400)])
def test_a_swinging_rate_follows_a_sine_around_the_mean(swing, period):
    times = np.array(
        arrivals(UNTIMED, rate=8, requests=20_000, burstiness=1e6, swing=swing, swing_period=period)
    )
    assert np.diff(times).min() > 0
    assert np.diff(times).mean() == pytest.approx(1 / 8)
    counts, edges = np.histogram(times * 8 / (period or 1000) % 1, bins=20, range=(0, 1))
    assert counts / 1000 == pytest.approx(1 + swing * np.sin(np.pi * (edges[1:] + edges[:-1])), abs=0.05)


def test_a_swing_keeps_the_span_and_says_if_the_run_is_too_short_for_it():
    assert arrivals(TIMED, swing=0) == [0, 1, 4]
    assert arrivals(TIMED, swing=0.5, swing_period=2) == [0, pytest.approx(0.786, abs=0.001), 4]
    assert arrivals(TIMED, swing=0.5, rate=math.inf) == [0, 0, 0]
    assert arrivals(TIMED, swing=0.5, requests=1) == [0]
    assert "64 of a swing's 1,000 requests" in Load(LoadSettings(swing=0.5)).notes[0]


def test_drawn_arrivals_follow_the_seed():
    assert arrivals(UNTIMED, seed=1) == arrivals(UNTIMED, seed=1) != arrivals(UNTIMED, seed=2)


def test_a_replay_keeps_its_pattern_at_any_rate():
    assert arrivals(TIMED) == [0, 1, 4]
    assert arrivals(TIMED, rate=2) == [0, 0.25, 1]
    assert arrivals(TIMED, rate=math.inf) == [0, 0, 0]


def test_rows_are_repeated_to_make_up_the_number_and_a_note_says_so():
    assert arrivals(TIMED, requests=5) == [0, 1, 4, 6, 7]
    assert Load(LoadSettings(requests=5), TIMED).notes == ["The 3 rows are repeated to make 5 requests."]


def test_the_first_rows_without_times_are_shuffled_and_come_once_a_second():
    requests = Load(LoadSettings(requests=50), UNTIMED).requests()
    prompts = [request.prompt_tokens for request in requests]
    assert prompts != sorted(prompts) == list(range(1, 51))
    assert requests[-1].arrival_s == pytest.approx(49)


def test_arrivals_that_cannot_be_had_are_refused():
    with pytest.raises(ConfigError, match="needs a trace with arrival times"):
        arrivals(UNTIMED, arrivals="replay")
    with pytest.raises(ConfigError, match="add --arrivals poisson"):
        arrivals(Trace(UNTIMED.rows), rate=1)
