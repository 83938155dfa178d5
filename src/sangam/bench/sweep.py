"""Runs at several rates: those asked for, or those that a search for the highest good one tries.

Everything here takes `measure`, a function from a rate to a `Report`, and knows no more about it.
`explore` picks among one run, `sweep_rates` and `find_max_rate`, as the flags ask.
"""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from sangam.bench.outcome import Failure
from sangam.bench.report import FORMAT_VERSION, Report
from sangam.bench.settings import LoadSettings, SweepSettings
from sangam.bench.words import labelled, tabulated
from sangam.core.errors import ConfigError

Measure = Callable[[float], Report]

_MOST_DOUBLINGS = 16
_IDLE_OVERLAP = 0.2  # when fewer requests than this meet another, a lower rate would hardly help
_AT_ONCE = 0.05  # when arrivals take less of a run than this, a higher rate would hardly hurt
STEADY_TARGETS = 5  # arrivals that last this many latency targets overstate a rate by a fifth at most


@dataclass(frozen=True)
class Sweep:
    runs: Mapping[float, Report]  # by rate, lowest first
    notes: Sequence[str] = ()

    @property
    def first(self) -> Report:
        return next(iter(self.runs.values()))

    @property
    def max_rate(self) -> float | None:
        """The highest rate that met the target, with every lower one. None if the lowest did not."""
        best = None
        for rate, report in self.runs.items():
            if not report.target_met:
                break
            best = rate
        return best

    def to_dict(self) -> dict[str, Any]:
        runs = [{"rate": rate} | report.to_dict() for rate, report in self.runs.items()]
        return {
            "version": FORMAT_VERSION,
            "target": runs[0]["target"],
            "ttft_target": runs[0]["ttft_target"],
            "max_rate": self.max_rate,
            "notes": list(self.notes),
            "runs": runs,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def to_text(self) -> str:
        parts = labelled(self.description()), tabulated(self.table()), labelled(self.warnings())
        return "\n\n".join(filter(None, parts))

    def description(self) -> list[tuple[str, str]]:
        lines = self.first.description()
        if targets := self.first.targets:
            found = "none of those tried" if self.max_rate is None else f"{self.max_rate:g} requests/s"
            found += ", the highest tried" if self.max_rate == max(self.runs) else ""
            lines += [*(("Target", str(target)) for target, _ in targets), ("Highest rate", found)]
        return lines

    def table(self) -> list[list[str]]:
        """A header, and a row for each run."""
        rows = [["rate", "completed", "failed", "requests/s", "mean s", "p50 s", "p99 s"]]
        rows[0] += ["TTFT p50 s", "TTFT p99 s"]
        rows[0] += ["goodput/s", "target"] if self.first.targets else []
        for rate, run in self.runs.items():
            figures = run.requests_per_s, *astuple(run.latency_s), run.ttft_s.p50, run.ttft_s.p99
            row = [f"{rate:g}", f"{run.completed:,}", f"{run.failed:,}"]
            row += ["-" if figure is None else f"{figure:.3f}" for figure in figures]
            row += [f"{run.goodput_per_s:.3f}", "met" if run.target_met else "missed"] if run.targets else []
            rows.append(row)
        return rows

    def warnings(self) -> list[tuple[str, str]]:
        """What holds for every run is said once."""
        rates_of: dict[tuple[str, str], list[str]] = {}
        for rate, report in self.runs.items():
            for warning in report.warnings():
                rates_of.setdefault(warning, []).append(f"{rate:g}")
        lines = [
            (label, text if len(rates) == len(self.runs) else f"At {', '.join(rates)}/s: {text}")
            for (label, text), rates in rates_of.items()
        ]
        return lines + [("Note", note) for note in self.notes]


def explore(
    measure: Callable[[float | None], Report], load: LoadSettings, sweep: SweepSettings
) -> Report | Sweep:
    if sweep.rates:
        if load.rate is not None:
            raise ConfigError("give --rate or --rates, not both")
        return sweep_rates(measure, sweep.rates)
    if sweep.find_max_rate:
        if not load.has_target:
            raise ConfigError("--find-max-rate needs --latency-target or --ttft-target")
        return find_max_rate(measure, start=load.rate or 1.0)
    return measure(load.rate)


def sweep_rates(measure: Measure, rates: Iterable[float]) -> Sweep:
    return _sweep({rate: measure(rate) for rate in sorted(set(rates))})


def find_max_rate(measure: Measure, start: float = 1.0, tolerance: float = 0.05) -> Sweep:
    """Doubles or halves the rate until the target's verdict changes, then bisects to within `tolerance`.

    The reports must have a target. The answer is the sweep's `max_rate`, a rate that was really run.
    """
    if not 0 < start < math.inf:
        raise ConfigError("--find-max-rate starts from --rate, which must be finite")
    runs: dict[float, Report] = {}
    good, bad, rate = 0.0, math.inf, start
    while rate not in runs:
        report = runs[rate] = measure(rate)
        if not report.targets:
            raise ConfigError("--find-max-rate needs --latency-target or --ttft-target")
        good, bad = (rate, bad) if report.target_met else (good, rate)
        if not good:
            if not report.completed and _is_idle(report):
                return _sweep(runs, "No request completed, so the search stopped.")
            if _is_idle(report) or len(runs) > _MOST_DOUBLINGS:
                return _sweep(runs, "The target is missed even when requests hardly meet: no rate meets it.")
            rate /= 2
        elif bad == math.inf:
            if _arrivals_s(report) < _AT_ONCE * report.duration_s or len(runs) > _MOST_DOUBLINGS:
                return _sweep(runs, "The target is met even when all arrive at once: raise --requests.")
            rate *= 2
        elif bad > good * (1 + tolerance):
            rate = float(f"{math.sqrt(good * bad):.3g}")
    return _sweep(runs)


def _sweep(runs: Mapping[float, Report], note: str | None = None) -> Sweep:
    sweep = Sweep(dict(sorted(runs.items())))
    notes = [note] if note else []
    if sweep.max_rate is not None:
        best = runs[sweep.max_rate]
        if best.too_long:
            served = sweep.max_rate * best.completed / best.requests
            notes.append(f"Without the rows that are too long, {sweep.max_rate:g}/s is {served:.3g}/s.")
        # A target on the first token alone says nothing of how long a request stays.
        stay_s = best.target.seconds if best.target else best.latency_s.p99 or 0.0
        if not note and _arrivals_s(best) < STEADY_TARGETS * stay_s:
            notes.append(
                f"At {sweep.max_rate:g}/s the requests arrive within {_arrivals_s(best):.1f} s, too short "
                "for a queue to build. A longer run may miss the target at that rate: raise --requests."
            )
    return Sweep(sweep.runs, notes)


def _arrivals_s(report: Report) -> float:
    return max(outcome.request.arrival_s for outcome in report.outcomes)


def _is_idle(report: Report) -> bool:
    """Whether few requests arrived during an earlier one. No rate parts those that arrive together."""
    busy_until, last_arrival_s, overlaps, arrivals = 0.0, -1.0, 0, 0
    for outcome in report.outcomes:
        if not (isinstance(outcome.result, Failure) and outcome.result.too_long):
            if outcome.request.arrival_s > last_arrival_s:
                last_arrival_s = outcome.request.arrival_s
                arrivals += 1
                overlaps += last_arrival_s < busy_until
            busy_until = max(busy_until, outcome.end_s)
    return overlaps <= _IDLE_OVERLAP * arrivals
