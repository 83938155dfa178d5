import pytest

from sangam.bench.load import Load, Request
from sangam.bench.outcome import Failure, Outcome, Usage
from sangam.bench.report import FailureCount, count_failures, summarize
from sangam.bench.settings import LoadSettings


def test_figures_count_from_the_scheduled_arrival_and_leave_out_failures():
    usage = Usage(prompt_tokens=10, completion_tokens=32, forward_passes=16)
    outcomes = [
        Outcome(Request(0, 10, 32, 32), 1, usage),
        Outcome(Request(1, 10, 32, 32), 3, usage),
        Outcome(Request(2, 10, 32, 32), 8, usage),
        Outcome(Request(6, 10, 32, 32), 6, Failure("HTTP 429: busy")),
    ]
    report = summarize(outcomes, Load(LoadSettings()), model="demo")
    assert (report.completed, report.failed, report.duration_s, report.offered_per_s) == (3, 1, 8, 0.5)
    assert (report.requests_per_s, report.passes_per_s, report.prompt_tokens) == (3 / 8, 6, 30)
    assert (report.latency_s.mean, report.latency_s.p50, report.latency_s.p99) == pytest.approx((3, 2, 5.92))
    assert "1 x HTTP 429: busy" in report.to_text()


def test_causes_that_differ_only_in_their_numbers_are_counted_together():
    causes = ["HTTP 503: 7 tokens", "HTTP 400: 900 tokens", "HTTP 400: 1,200 tokens"]
    assert count_failures(Failure(cause) for cause in causes) == [
        FailureCount("HTTP 400: 900 tokens", 2),
        FailureCount("HTTP 503: 7 tokens", 1),
    ]
