"""The figures of a run: `summarize(outcomes, load, model=...)` gives a `Report`, with JSON and text forms."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from sangam.bench.load import Load
from sangam.bench.outcome import Failure, Outcome, Usage
from sangam.bench.settings import LoadSettings
from sangam.bench.words import labelled, part_name
from sangam.core.timing import PARTS

FORMAT_VERSION = 1
_CAUSES_SHOWN = 10


@dataclass(frozen=True)
class Latency:
    """Seconds, over the completed requests. None where there were none."""

    mean: float | None = None
    p50: float | None = None
    p99: float | None = None

    def __str__(self) -> str:
        return f"mean {self.mean:.3f} s, p50 {self.p50:.3f} s, p99 {self.p99:.3f} s"


@dataclass(frozen=True)
class Target:
    """A limit on the latency."""

    what: ClassVar[str] = "latency"
    metric: str  # a field of Latency
    seconds: float

    def __str__(self) -> str:
        return f"{self.metric} {self.what} within {self.seconds:g} s"

    def is_met_by(self, figures: Latency) -> bool:
        seconds: float | None = getattr(figures, self.metric)
        return seconds is not None and seconds <= self.seconds


class TtftTarget(Target):
    """A limit on the time to first token."""

    what = "time to first token"


def targets_of(settings: LoadSettings) -> tuple[Target | None, Target | None]:
    """The target on latency, and that on the time to first token."""
    latency, ttft, metric = settings.latency_target, settings.ttft_target, settings.target_metric
    return Target(metric, latency) if latency else None, TtftTarget(metric, ttft) if ttft else None


@dataclass(frozen=True)
class FailureCount:
    cause: str
    count: int


@dataclass(frozen=True, kw_only=True)
class Report:
    """All fields but `outcomes` are the JSON format's. Tokens and passes count completed requests only."""

    version: int = FORMAT_VERSION
    model: str
    simulated: bool
    setup: Mapping[str, object]
    scenario: str
    concurrency: int | None
    workload: str | None
    trace: str | None
    arrivals: str | None
    burstiness: float | None
    swing: float | None = None
    swing_period: int | None = None
    seed: int
    requests: int
    completed: int
    failed: int
    too_long: int
    clipped: int
    skipped: int
    duration_s: float
    offered_per_s: float | None
    requests_per_s: float
    prompt_tokens: int
    completion_tokens: int
    completion_tokens_per_s: float
    forward_passes: int | None
    passes_per_s: float | None
    latency_s: Latency
    timings: Mapping[str, Latency] | None
    target: Target | None
    goodput_per_s: float | None
    failures: list[FailureCount]
    notes: list[str]
    ttft_s: Latency = Latency()
    ttft_target: Target | None = None
    outcomes: Sequence[Outcome] = field(repr=False, compare=False)

    @property
    def targets(self) -> list[tuple[Target, Latency]]:
        """Each target that was given, with the figures that it limits."""
        both = (self.target, self.latency_s), (self.ttft_target, self.ttft_s)
        return [(target, figures) for target, figures in both if target]

    @property
    def target_met(self) -> bool | None:
        """A failure misses the targets too, or shedding load would pass. Rows that are too long do not."""
        return all(self._meets(*pair) for pair in self.targets) if self.targets else None

    def _meets(self, target: Target, figures: Latency) -> bool:
        return target.is_met_by(figures) and self.failed == self.too_long

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(replace(self, outcomes=(), setup=dict(self.setup)))
        del fields["outcomes"]
        return fields | {"target_met": self.target_met}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def to_text(self) -> str:
        return labelled([*self.description(), *self.figures(), *self.warnings()])

    def description(self) -> list[tuple[str, str]]:
        """What was run, whatever the rate."""
        load = [self.scenario, self.workload or self.trace, self.arrivals and f"{self.arrivals} arrivals"]
        load.append(f"burstiness {self.burstiness:g}" if self.burstiness else None)
        load.append(f"a swing of {self.swing:g} over {self.swing_period:,} requests" if self.swing else None)
        load.append(f"{self.concurrency} at a time" if self.concurrency else None)
        lines = [
            ("Model", self.model + (" (simulated)" if self.simulated else "")),
            ("Scenario", ", ".join(filter(None, load))),
        ]
        if self.setup:
            lines.append(("Setup", ", ".join(f"{name} {value}" for name, value in self.setup.items())))
        return lines

    def headline(self) -> str:
        latency = f"; {self.latency_s}" if self.completed else ""
        verdict = f"; target {'met' if self.target_met else 'missed'}" if self.targets else ""
        return self._counts() + latency + verdict

    def _counts(self) -> str:
        too_long = f" ({self.too_long:,} too long for the model)" if self.too_long else ""
        return f"{self.completed:,} completed, {self.failed:,} failed{too_long}, in {self.duration_s:.2f} s"

    def figures(self) -> list[tuple[str, str]]:
        offered = f", offered at {self.offered_per_s:.3f}/s" if self.offered_per_s else ""
        lines = [("Requests", self._counts() + offered)]
        if not self.completed:
            return lines
        speed = f"{self.requests_per_s:.3f} requests/s, {self.completion_tokens_per_s:,.1f} tokens/s"
        work = f"{self.prompt_tokens:,} prompt tokens, {self.completion_tokens:,} completion tokens"
        if self.forward_passes is not None:
            speed += f", {self.passes_per_s:,.1f} passes/s"
            work += f", {self.forward_passes:,} passes"
        lines += [("Throughput", speed), ("Latency", str(self.latency_s))]
        lines += [(f"  {part_name(part)}", str(spent)) for part, spent in (self.timings or {}).items()]
        if self.ttft_s.mean is not None:
            lines.append(("First token", str(self.ttft_s)))
        if self.targets:
            limits = " and ".join(f"{each.what} within {each.seconds:g} s" for each, _ in self.targets)
            lines.append(("Goodput", f"{self.goodput_per_s:.3f} requests/s with {limits}"))
        for target, figures in self.targets:
            lines.append(("Target", f"{target}: {'met' if self._meets(target, figures) else 'missed'}"))
        return [*lines, ("Work", work)]

    def warnings(self) -> list[tuple[str, str]]:
        lines = [("Failed", f"{each.count:,} x {each.cause}") for each in self.failures[:_CAUSES_SHOWN]]
        if len(self.failures) > _CAUSES_SHOWN:
            lines.append(("", f"and {len(self.failures) - _CAUSES_SHOWN} more causes; see --json"))
        if self.clipped:
            lines.append(("Clipped", f"{self.clipped:,} outputs were cut to the canvas; see --gen-length"))
        return lines + [("Note", note) for note in self.notes]


def summarize(
    outcomes: Sequence[Outcome],
    load: Load,
    *,
    model: str,
    scenario: str = "open",
    concurrency: int | None = None,
    simulated: bool = False,
    setup: Mapping[str, object] | None = None,
    notes: Sequence[str] = (),
) -> Report:
    """There is one outcome for each request, in order of arrival.

    `setup` names whatever else defines the run, such as a layout. Its values must be valid in JSON.
    """
    settings = load.settings
    usages = [outcome.result for outcome in outcomes if isinstance(outcome.result, Usage)]
    latencies = [outcome.latency_s for outcome in outcomes if isinstance(outcome.result, Usage)]
    duration_s = max(outcome.end_s for outcome in outcomes)
    last_arrival_s = max(outcome.request.arrival_s for outcome in outcomes)
    paced = scenario == "open" and last_arrival_s > 0
    counted_passes = [usage.forward_passes for usage in usages if usage.forward_passes is not None]
    passes = sum(counted_passes) if len(counted_passes) == len(usages) else None
    completion_tokens = sum(usage.completion_tokens for usage in usages)
    timings = [usage.timings for usage in usages if usage.timings]
    split = {part: _latency([getattr(each, part) for each in timings]) for part in PARTS}
    target, ttft_target = targets_of(settings)

    def per_s(count: int) -> float:
        return count / duration_s if duration_s else 0.0

    return Report(
        model=model,
        simulated=simulated,
        setup=setup or {},
        scenario=scenario,
        concurrency=concurrency,
        workload=settings.workload_name,
        trace=None if settings.trace is None else str(settings.trace),
        arrivals=load.arrivals if paced else None,
        burstiness=settings.burstiness if paced else None,
        swing=settings.swing if paced else None,
        swing_period=settings.requests_a_swing if paced else None,
        seed=settings.seed,
        requests=len(outcomes),
        completed=len(usages),
        failed=len(outcomes) - len(usages),
        too_long=sum(isinstance(each.result, Failure) and each.result.too_long for each in outcomes),
        clipped=sum(outcome.request.clipped for outcome in outcomes),
        skipped=load.skipped,
        duration_s=duration_s,
        offered_per_s=(len(outcomes) - 1) / last_arrival_s if paced else None,
        requests_per_s=per_s(len(usages)),
        prompt_tokens=sum(usage.prompt_tokens for usage in usages),
        completion_tokens=completion_tokens,
        completion_tokens_per_s=per_s(completion_tokens),
        forward_passes=passes,
        passes_per_s=None if passes is None else per_s(passes),
        latency_s=_latency(latencies),
        timings=split if timings else None,
        target=target,
        ttft_s=_latency([seconds for each in outcomes if (seconds := each.ttft_s) is not None]),
        ttft_target=ttft_target,
        goodput_per_s=per_s(sum(_is_good(each, settings) for each in outcomes))
        if settings.has_target
        else None,
        failures=count_failures(outcome.result for outcome in outcomes),
        notes=[*load.notes, *notes],
        outcomes=outcomes,
    )


def count_failures(results: Iterable[Usage | Failure]) -> list[FailureCount]:
    """Commonest first. Causes that differ only in their numbers count as one, shown by the first."""
    alike: dict[str, list[str]] = {}
    for result in results:
        if isinstance(result, Failure):
            kind, _, detail = result.cause.partition(":")
            alike.setdefault(kind + re.sub(r"\d[\d,]*", "", detail), []).append(result.cause)
    return [FailureCount(causes[0], len(causes)) for causes in sorted(alike.values(), key=len, reverse=True)]


def _is_good(outcome: Outcome, settings: LoadSettings) -> bool:
    limited = (outcome.latency_s, settings.latency_target), (outcome.ttft_s, settings.ttft_target)
    in_time = all(limit is None or (seconds is not None and seconds <= limit) for seconds, limit in limited)
    return in_time and isinstance(outcome.result, Usage)


def _latency(seconds: Sequence[float]) -> Latency:
    if not seconds:
        return Latency()
    p50, p99 = np.percentile(seconds, [50, 99])
    return Latency(float(np.mean(seconds)), float(p50), float(p99))
