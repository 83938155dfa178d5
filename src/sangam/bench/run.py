"""One benchmark from start to end: connect, warm up, send the load, report."""

import asyncio
import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from sangam.bench.client import Client, connect, printable
from sangam.bench.load import Load, Request
from sangam.bench.outcome import Failure, Outcome, Usage
from sangam.bench.report import Report, count_failures, summarize
from sangam.bench.scenarios import plan_load, plan_warm_up
from sangam.bench.sending import send_on_schedule, send_one_by_one
from sangam.bench.settings import BenchSettings

Log = Callable[[str], object]

_PROGRESS_INTERVAL_S = 5


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def run_bench(settings: BenchSettings, log: Log = _to_stderr) -> Report:
    """Raises ConfigError if the run cannot start. Requests that fail are counted in the report."""
    return asyncio.run(_run(settings, plan_load(settings), log))


async def _run(settings: BenchSettings, load: Load, log: Log) -> Report:
    requests = load.requests(None if settings.scenario == "open" else math.inf)
    async with connect(settings.url, settings.api_key, settings.seed, settings.extra_body) as client:
        limit = client.model.max_model_len
        if too_long := sum(request.length > limit for request in requests):
            longest = max(request.length for request in requests)
            log(
                f"{too_long} of {len(requests)} requests will fail: they need up to {longest} tokens, "
                f"and the server's --max-model-len is {limit}"
            )
        if too_long == len(requests):  # none will be sent, so there are no arrivals to wait for
            requests = [replace(request, arrival_s=0.0) for request in requests]
        log(f"Warming up {printable(client.model.id)} at {client.url}")
        for failure in count_failures(await asyncio.gather(*map(client.complete, plan_warm_up(requests)))):
            log(f"Warm-up failed: {failure.count} x {failure.cause}")
        outcomes = await _measure(client, requests, settings.scenario, log)
    return summarize(outcomes, load, model=client.model.id, scenario=settings.scenario)


async def _measure(client: Client, requests: Sequence[Request], scenario: str, log: Log) -> list[Outcome]:
    tally: Counter[str] = Counter()

    async def send(request: Request) -> Usage | Failure:
        tally["sent"] += 1
        result = await client.complete(request)
        tally["failed" if isinstance(result, Failure) else "completed"] += 1
        return result

    async def show_progress() -> None:
        for seconds in itertools.count(_PROGRESS_INTERVAL_S, _PROGRESS_INTERVAL_S):
            await asyncio.sleep(_PROGRESS_INTERVAL_S)
            log(
                f"{seconds:4} s: {tally['sent']} of {len(requests)} sent, "
                f"{tally['completed']} completed, {tally['failed']} failed"
            )

    one_by_one = scenario == "single"
    pace = "one by one" if one_by_one else f"over {requests[-1].arrival_s:.1f} s"
    log(f"Sending {len(requests)} requests {pace}")
    progress = asyncio.create_task(show_progress())
    try:
        return await (send_one_by_one if one_by_one else send_on_schedule)(requests, send)
    finally:
        progress.cancel()
