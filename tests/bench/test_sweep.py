"""Sweeps and the search, against a queue whose limits can be worked out by hand."""

import json

import pytest

from sangam.bench.load import Load
from sangam.bench.outcome import Failure, Outcome, Usage, too_long_for
from sangam.bench.report import summarize
from sangam.bench.settings import LoadSettings, SweepSettings
from sangam.bench.sweep import explore, find_max_rate, sweep_rates
from sangam.bench.trace import Row, Trace
from sangam.core.errors import ConfigError

SERVICE_S = 0.1


def queue(target, requests=1000, sheds=False, long_every=None):
    """Evenly spaced requests at one server, which can take 10 a second."""
    rows = [Row(n, 99 if long_every and n % long_every else 1, 1) for n in range(requests)]
    load = Load(LoadSettings(latency_target=target), Trace(rows))

    def measure(rate):
        free_at, outcomes = 0.0, []
        for request in load.requests(rate):
            if request.prompt_tokens > 1:
                outcomes.append(Outcome(request, request.arrival_s, too_long_for(9)))
            elif sheds and request.arrival_s < free_at:
                outcomes.append(Outcome(request, request.arrival_s, Failure("HTTP 429: busy")))
            else:
                free_at = max(free_at, request.arrival_s) + SERVICE_S
                outcomes.append(Outcome(request, free_at, Usage(1, 1)))
        return summarize(outcomes, load, model="queue")

    return measure


@pytest.mark.parametrize("start", [0.01, 1, 9.9, 700])
@pytest.mark.parametrize("sheds", [False, True])
def test_the_search_finds_the_capacity_from_any_start(start, sheds):
    sweep = find_max_rate(queue(0.2, sheds=sheds), start)
    assert 10 / 1.05 <= sweep.max_rate <= 10.01
    assert sweep.runs[sweep.max_rate].target_met
    assert not sweep.notes


def test_rows_that_are_too_long_do_not_miss_the_target_but_are_no_load():
    sweep = find_max_rate(queue(0.2, long_every=2))
    assert 20 / 1.05 <= sweep.max_rate <= 20.05
    assert f"is {sweep.max_rate / 2:.3g}/s" in sweep.notes[0]


def test_a_target_that_no_rate_meets_ends_the_search_at_once():
    sweep = find_max_rate(queue(0.05))
    assert (sweep.max_rate, len(sweep.runs)) == (None, 1)
    assert "no rate meets it" in sweep.to_text()


@pytest.mark.parametrize(("requests", "note"), [(5, "even when all arrive at once"), (30, "too short")])
def test_too_few_requests_to_find_the_limit_are_pointed_out(requests, note):
    assert note in find_max_rate(queue(1, requests)).notes[0]


def test_a_sweep_runs_each_rate_once_and_counts_goodput():
    sweep = json.loads(sweep_rates(queue(0.32, 101), [20, 5, 5]).to_json())
    slow, fast = sweep["runs"]
    assert (sweep["max_rate"], slow["rate"], slow["target_met"], fast["target_met"]) == (5, 5, True, False)
    # At 20 a second each request waits 0.05 s longer than the last, so five are in time.
    assert (slow["goodput_per_s"], fast["goodput_per_s"]) == pytest.approx((101 / 20.1, 5 / 10.1))


@pytest.mark.parametrize(
    ("load", "sweep", "message"),
    [
        ({}, {"find_max_rate": True}, "needs --latency-target"),
        ({"rate": float("inf"), "latency_target": 1}, {"find_max_rate": True}, "must be finite"),
        ({"rate": 1}, {"rates": [2]}, "--rate or --rates"),
        ({}, {"rates": [2], "find_max_rate": True}, "--rates or --find-max-rate"),
        ({}, {"rates": [2, 0]}, "--rates must be above 0"),
    ],
)
def test_flags_that_clash_are_refused_before_any_run(load, sweep, message):
    with pytest.raises(ConfigError, match=message):
        explore(None, LoadSettings(**load), SweepSettings(**sweep))
