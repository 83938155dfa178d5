"""The figures of a run, as JSON and as text."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from sangam.bench.outcome import Failure, Outcome, Usage
from sangam.bench.settings import BenchSettings

FORMAT_VERSION = 1
_CAUSES_SHOWN = 10


@dataclass(frozen=True)
class Latency:
    """Seconds, over the completed requests. None where there were none."""

    mean: float | None = None
    p50: float | None = None
    p99: float | None = None


@dataclass(frozen=True)
class FailureCount:
    cause: str
    count: int


@dataclass(frozen=True, kw_only=True)
class Report:
    """The fields are those of the JSON format. Tokens and passes count completed requests only."""

    version: int = FORMAT_VERSION
    model: str
    scenario: str
    workload: str | None
    trace: str | None
    seed: int
    requests: int
    completed: int
    failed: int
    clipped: int
    duration_s: float
    offered_per_s: float | None
    requests_per_s: float
    prompt_tokens: int
    completion_tokens: int
    forward_passes: int
    passes_per_s: float
    latency_s: Latency
    failures: list[FailureCount]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    def to_text(self) -> str:
        lines = [
            f"Scenario    {self.scenario}" + (f", {self.workload}" if self.workload else ""),
            f"Requests    {self.completed:,} completed, {self.failed:,} failed, in {self.duration_s:.2f} s",
        ]
        if self.completed:
            latency = self.latency_s
            lines += [
                f"Throughput  {self.requests_per_s:.3f} requests/s, {self.passes_per_s:,.1f} passes/s",
                f"Latency     mean {latency.mean:.3f} s, p50 {latency.p50:.3f} s, p99 {latency.p99:.3f} s",
                f"Work        {self.prompt_tokens:,} prompt tokens, {self.completion_tokens:,} completion "
                f"tokens, {self.forward_passes:,} passes",
            ]
        if self.clipped:
            lines.append(f"Clipped     {self.clipped:,} outputs were cut to the canvas; see --gen-length")
        lines += [f"Failed      {each.count:,} x {each.cause}" for each in self.failures[:_CAUSES_SHOWN]]
        if len(self.failures) > _CAUSES_SHOWN:
            lines.append(f"            and {len(self.failures) - _CAUSES_SHOWN} more causes; see --json")
        return "\n".join(lines)


def summarize(outcomes: Sequence[Outcome], settings: BenchSettings, model: str, clipped: int) -> Report:
    usages = [outcome.result for outcome in outcomes if isinstance(outcome.result, Usage)]
    latencies = [each.end_s - each.arrival_s for each in outcomes if isinstance(each.result, Usage)]
    duration_s = max(outcome.end_s for outcome in outcomes)
    last_arrival_s = max(outcome.arrival_s for outcome in outcomes)
    passes = sum(usage.forward_passes for usage in usages)
    paced = settings.scenario == "open" and last_arrival_s > 0
    return Report(
        model=model,
        scenario=settings.scenario,
        workload=settings.workload_name,
        trace=None if settings.trace is None else str(settings.trace),
        seed=settings.seed,
        requests=len(outcomes),
        completed=len(usages),
        failed=len(outcomes) - len(usages),
        clipped=clipped,
        duration_s=duration_s,
        offered_per_s=(len(outcomes) - 1) / last_arrival_s if paced else None,
        requests_per_s=len(usages) / duration_s,
        prompt_tokens=sum(usage.prompt_tokens for usage in usages),
        completion_tokens=sum(usage.completion_tokens for usage in usages),
        forward_passes=passes,
        passes_per_s=passes / duration_s,
        latency_s=_latency(latencies),
        failures=count_failures(outcomes),
    )


def count_failures(outcomes: Iterable[Outcome]) -> list[FailureCount]:
    """Commonest first. Causes that differ only in their numbers count as one, shown by the first."""
    alike: dict[str, list[str]] = {}
    for outcome in outcomes:
        if isinstance(outcome.result, Failure):
            kind, _, detail = outcome.result.cause.partition(":")
            alike.setdefault(kind + re.sub(r"\d[\d,]*", "", detail), []).append(outcome.result.cause)
    return [FailureCount(causes[0], len(causes)) for causes in sorted(alike.values(), key=len, reverse=True)]


def _latency(seconds: Sequence[float]) -> Latency:
    if not seconds:
        return Latency()
    p50, p99 = np.percentile(seconds, [50, 99])
    return Latency(float(np.mean(seconds)), float(p50), float(p99))
