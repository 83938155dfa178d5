"""A benchmark from start to end: connect, warm up, send the load at one rate or several, report."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace

from sangam.bench.client import Client
from sangam.bench.load import Request, scenario_load, warm_up_requests
from sangam.bench.outcome import Failure, Outcome, Usage
from sangam.bench.progress import Log, RunCounts, show_progress, to_stderr
from sangam.bench.report import Report, count_failures, summarize
from sangam.bench.sending import send_in_turns, send_on_schedule
from sangam.bench.settings import BenchSettings
from sangam.bench.words import excerpt

_LATE_S, _LATE_SHARE = 0.01, 0.05  # a mean delay in sending matters once it is over both
_LENGTH_TOLERANCE = 0.02


def run_bench(settings: BenchSettings, log: Log = to_stderr) -> Report:
    """Raises ConfigError if the run cannot start. Requests that fail are counted in the report."""
    return Bench(settings, log).measure()


class Bench:
    """Any number of runs, as in `sweep_rates(Bench(settings).measure, [1, 2, 4])`. The first warms up."""

    def __init__(self, settings: BenchSettings, log: Log = to_stderr) -> None:
        self._settings, self._log = settings, log
        self._client = Client(settings)
        self._load = scenario_load(settings)
        self._warm = False

    def measure(self, rate: float | None = None) -> Report:
        settings = self._settings if rate is None else replace(self._settings, rate=rate)
        requests = self._load.requests(settings.rate if settings.scenario == "open" else math.inf)
        outcomes = asyncio.run(self._run(requests))
        report = summarize(
            outcomes,
            self._load,
            model=self._client.model.id,
            scenario=settings.scenario,
            concurrency=settings.concurrency,
            notes=[*self._client.notes, *_doubts(outcomes, self._client.dialect.stream)],
        )
        self._log(f"Done: {report.headline()}")
        return report

    async def _run(self, requests: list[Request]) -> list[Outcome]:
        async with self._client:
            if not self._warm:
                await self._warm_up(requests)
                self._warm = True
            if not any(map(self._client.fits, requests)):  # then there are no arrivals to wait for
                requests = [replace(request, arrival_s=0.0) for request in requests]
            return await self._send(requests)

    async def _warm_up(self, requests: Sequence[Request]) -> None:
        client, warm_up = self._client, warm_up_requests(requests)
        await client.meet(warm_up[0])
        if too_long := [request.length for request in requests if not client.fits(request)]:
            self._log(
                f"{len(too_long):,} of {len(requests):,} requests will fail: they need up to "
                f"{max(too_long):,} tokens, and the server's --max-model-len is {client.model.max_length}"
            )
        self._log(f"Warming up {excerpt(client.model.id)} at {client.url}")
        for failure in count_failures(await asyncio.gather(*map(client.complete, warm_up))):
            self._log(f"Warm-up failed: {failure.count} x {failure.cause}")

    async def _send(self, requests: Sequence[Request]) -> list[Outcome]:
        counts = RunCounts(len(requests))

        async def send(request: Request) -> Usage | Failure:
            counts.sent += 1
            result = await self._client.complete(request)
            counts.completed += isinstance(result, Usage)
            counts.failed += isinstance(result, Failure)
            return result

        concurrency, span_s = self._settings.concurrency, requests[-1].arrival_s
        pace = f"over {span_s:,.1f} s, at {(len(requests) - 1) / span_s:.4g}/s" if span_s else "at once"
        self._log(f"Sending {len(requests):,} requests {f'{concurrency} at a time' if concurrency else pace}")
        progress = asyncio.create_task(show_progress(counts, self._log))
        await asyncio.sleep(0)  # so that setting up the display delays no request
        try:
            if concurrency:
                return await send_in_turns(requests, send, concurrency)
            return await send_on_schedule(requests, send)
        finally:
            progress.cancel()


def _doubts(outcomes: Sequence[Outcome], streams: bool) -> list[str]:
    """Ways in which the load that the server met was not the one asked for."""
    done = [(outcome, outcome.result) for outcome in outcomes if isinstance(outcome.result, Usage)]
    notes = []
    if assumed := sum(usage.assumed for _, usage in done):
        notes.append(f"{assumed:,} replies had no token counts, so those asked for stand in.")
    if streams and (whole := sum(usage.streamed_s is None for _, usage in done)):
        notes.append(f"{whole:,} replies came whole, not as streams, so they have no time to first token.")
    lengths = {
        "prompt": [(usage.prompt_tokens, outcome.request.prompt_tokens) for outcome, usage in done],
        "output": [(usage.completion_tokens, outcome.request.max_tokens) for outcome, usage in done],
    }
    for kind, pairs in lengths.items():
        got, asked = sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)
        if abs(got - asked) > _LENGTH_TOLERANCE * asked:
            notes.append(f"The server counted {got:,} {kind} tokens where the rows have {asked:,}.")
    late_s = sum(outcome.late_s for outcome, _ in done)
    if late_s > max(_LATE_S * len(done), _LATE_SHARE * sum(outcome.latency_s for outcome, _ in done)):
        notes.append(f"This client sent {late_s / len(done):.3f} s late on average, which counts as latency.")
    return notes
