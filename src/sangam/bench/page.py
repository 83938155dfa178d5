"""A `Report` or a `Sweep` as one HTML page that needs no other file, and no script."""

from collections.abc import Mapping, Sequence

import jinja2
import numpy as np

from sangam.bench import charts
from sangam.bench.charts import Chart, Series, chart
from sangam.bench.outcome import Failure, Outcome, Usage
from sangam.bench.report import FORMAT_VERSION, Latency, Report, Target
from sangam.bench.settings import METRICS
from sangam.bench.sweep import Sweep
from sangam.bench.words import part_name
from sangam.core.timing import PARTS
from sangam.text.terminal import printable

_CURVE_POINTS = 500


def to_html(result: Report | Sweep) -> str:
    if isinstance(result, Sweep):
        first, facts, table, plots = result.first, result.description(), result.table(), _sweep_charts(result)
        runs = {f"{rate:g}/s": report for rate, report in result.runs.items()}
    else:
        first, facts, table, plots = result, result.description() + result.figures(), [], _run_charts(result)
        runs = {"mean": result}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("sangam", "bench"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template("page.html").render(
        version=FORMAT_VERSION,
        title=f"Sangam {'simulation' if first.simulated else 'benchmark'}: {first.model}",
        facts=facts,
        warnings=result.warnings(),
        table=table,
        charts=plots,
        frame=charts,
        part_names=[*map(part_name, PARTS), "other"],
        bars={label: _mean_parts(report) for label, report in runs.items() if report.timings},
        details=[(label, run.figures(), _run_charts(run)) for label, run in runs.items()] if table else [],
    )


def _mean_parts(report: Report) -> list[float]:
    """Mean seconds: the timings, then the rest of the latency."""
    parts = [spent.mean or 0.0 for spent in (report.timings or {}).values()]
    return [*parts, max((report.latency_s.mean or 0.0) - sum(parts), 0.0)]


def _run_charts(report: Report) -> list[Chart]:
    completed = [outcome for outcome in report.outcomes if isinstance(outcome.result, Usage)]
    failed = [outcome for outcome in report.outcomes if isinstance(outcome.result, Failure)]
    if not completed:
        return []
    latencies = [outcome.latency_s for outcome in completed]
    last_arrival_s = max(outcome.request.arrival_s for outcome in report.outcomes)
    by_arrival = [
        Series(name, [(each.request.arrival_s, each.latency_s) for each in outcomes], "dots")
        for name, outcomes in (("completed", completed), ("failed", failed))
    ]
    lengths = [(each.request.max_tokens, each.latency_s) for each in completed]
    firsts = [(each.request.arrival_s, ttft_s) for each in completed if (ttft_s := each.ttft_s) is not None]
    spreads = [_spread("whole reply", latencies), _spread("first token", [ttft_s for _, ttft_s in firsts])]
    plots = [
        chart("Latency distribution", "latency, s", "% of completed requests", spreads),
        chart("Requests in flight", "time, s", "requests", [_in_flight(report.outcomes, report.duration_s)]),
        chart("Latency by output length", "tokens", "latency, s", [Series("completed", lengths, "dots")]),
    ]
    if last_arrival_s:
        guide = _target_line(report.target, last_arrival_s)
        plots.insert(0, chart("Latency by arrival", "arrival, s", "latency, s", by_arrival + guide))
    if last_arrival_s and firsts:
        series = [Series("completed", firsts, "dots"), *_target_line(report.ttft_target, last_arrival_s)]
        plots.insert(1, chart("Time to first token by arrival", "arrival, s", "first token, s", series))
    return plots


def _spread(name: str, seconds: Sequence[float]) -> Series:
    shares = np.linspace(0, 100, _CURVE_POINTS + 1).tolist()
    points = zip(np.percentile(seconds, shares).tolist(), shares, strict=True) if seconds else ()
    return Series(name, list(points))


def _in_flight(outcomes: Sequence[Outcome], duration_s: float) -> Series:
    """The most in each slice of time, since samples alone would miss a short burst."""
    arrivals = np.sort([each.request.arrival_s for each in outcomes])
    ends = np.sort([each.end_s for each in outcomes])
    times = np.linspace(0, duration_s, _CURVE_POINTS + 1)
    peaks = np.zeros(len(times), dtype=np.int64)
    for moments in (times, arrivals):
        counts = np.searchsorted(arrivals, moments, "right") - np.searchsorted(ends, moments, "right")
        np.maximum.at(peaks, np.searchsorted(times, moments), counts)
    return Series("in flight", list(zip(times.tolist(), peaks.tolist(), strict=True)))


def _sweep_charts(sweep: Sweep) -> list[Chart]:
    runs = [(rate, report) for rate, report in sweep.runs.items() if report.completed]
    if not runs:
        return []
    goodput = [(rate, run.goodput_per_s) for rate, run in runs if run.goodput_per_s is not None]
    throughput = [
        Series("completed", [(rate, run.requests_per_s) for rate, run in runs], "both"),
        Series("goodput", goodput, "both"),
    ]
    latency = _by_metric({rate: run.latency_s for rate, run in runs}, sweep.first.target)
    plots = [
        chart("Latency against load", "offered requests/s", "latency, s", latency),
        chart("Throughput against load", "offered requests/s", "requests/s", throughput),
    ]
    if firsts := {rate: run.ttft_s for rate, run in runs if run.ttft_s.mean is not None}:
        series = _by_metric(firsts, sweep.first.ttft_target)
        plots.append(
            chart("Time to first token against load", "offered requests/s", "first token, s", series)
        )
    return plots


def _by_metric(figures: Mapping[float, Latency], target: Target | None) -> list[Series]:
    """A line for each metric, over the rates."""
    lines = [
        Series(metric, [(rate, getattr(each, metric)) for rate, each in figures.items()], "both")
        for metric in METRICS
    ]
    return lines + _target_line(target, max(figures))


def _target_line(target: Target | None, until: float) -> list[Series]:
    return [Series("target", [(0, target.seconds), (until, target.seconds)], "guide")] if target else []
