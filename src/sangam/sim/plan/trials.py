"""One recipe in the simulator: at a given rate, or at the highest that meets the target."""

import math
from dataclasses import dataclass, replace

import numpy as np

from sangam.bench.load import Load
from sangam.bench.outcome import Usage
from sangam.bench.report import Latency, Report
from sangam.bench.settings import LoadSettings
from sangam.core.errors import ConfigError
from sangam.sim.plan.recipes import Recipe
from sangam.sim.setup import Setup
from sangam.sim.simulation import simulate

_OVERLOAD = 0.02  # a backlog that gains this share of the arrivals is growing for good
_NOISE = 3  # or it must gain this many of its standard deviations, if that is more
_TAIL = 0.05
_WIDEST_SEARCH = 2**12  # as a factor on the first rate


@dataclass(frozen=True)
class Trial:
    setup: Setup
    load: Load
    recipe: Recipe
    workers: int
    rate: float


@dataclass(frozen=True)
class Result:
    recipe: Recipe
    workers: int
    rate: float
    latency_s: Latency
    ttft_s: Latency
    strain: float  # the largest ratio of a figure to its target; 0 without a target
    score: float  # what short runs are compared by; lower is better
    requests_per_s: float
    keeps_up: bool
    meets: bool  # keeps up, and within any targets


def run(trial: Trial) -> Result:
    report = simulate(trial.setup.but(**trial.recipe.settings(trial.workers)), trial.load, trial.rate)
    if report.too_long:  # by its own blocks or with guidance, though the sample left out the longest rows
        raise ConfigError(f"{report.too_long:,} requests are {report.failures[0].cause}")
    one_burst = report.requests_per_s < trial.rate / 2  # most of the run came after the last arrival
    keeps_up = not (report.failed or one_burst or backlog_grows(report))
    strain = max((getattr(figures, one.metric) / one.seconds for one, figures in report.targets), default=0.0)
    figures = report.latency_s, report.ttft_s, strain, _score(report, trial.load.settings)
    meets = keeps_up and report.target_met is not False
    return Result(trial.recipe, trial.workers, trial.rate, *figures, report.requests_per_s, keeps_up, meets)


def _score(report: Report, settings: LoadSettings) -> float:
    """The strain, or else the latency. The mean of the slowest stands for p99, which a short run shakes."""
    completed = [each for each in report.outcomes if isinstance(each.result, Usage)]

    def figure(seconds: list[float], summary: Latency) -> float:
        if settings.target_metric == "p99":
            return float(np.mean(sorted(seconds)[-math.ceil(_TAIL * len(seconds)) :]))
        return float(getattr(summary, settings.target_metric))

    latency = figure([each.latency_s for each in completed], report.latency_s)
    if settings.ttft_target is None:
        return latency
    ttft = figure([each.ttft_s or 0.0 for each in completed], report.ttft_s)
    return max(ttft / settings.ttft_target, latency / (settings.latency_target or math.inf))


def backlog_grows(report: Report) -> bool:
    """A run ends, so an overloaded server could meet a lax target. A burst leaves the troughs alone."""
    arrivals = np.array([outcome.request.arrival_s for outcome in report.outcomes])
    ends = np.sort([outcome.end_s for outcome in report.outcomes])
    backlog = np.arange(len(arrivals)) - np.searchsorted(ends, arrivals)
    if len(backlog) < 4:
        return False
    _, second, _, last = (int(quarter.min()) for quarter in np.array_split(backlog, 4))
    return last - second > max(_OVERLOAD * len(backlog) / 2, _NOISE * math.sqrt(second + last))


def at_highest_rate(trial: Trial, step: float = 1.06, tolerance: float = 1.03) -> Result:
    """From the trial's rate, in steps that grow, then by bisection. If no rate meets, the lowest tried."""
    good: Result | None = None
    bad: Result | None = None
    rate = trial.rate
    while True:
        result = run(replace(trial, rate=float(f"{rate:.3g}")))
        good, bad = (result, bad) if result.meets else (good, result)
        if good and bad:
            if bad.rate <= good.rate * tolerance * 1.005:
                return good
            rate = math.sqrt(good.rate * bad.rate)
        elif not 1 / _WIDEST_SEARCH < rate / trial.rate < _WIDEST_SEARCH:
            return result
        else:
            rate = rate * step if good else rate / step
            step = min(step**2, 4)
