"""The ways of sending a list of requests: each at its own time, or one after another."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from sangam.bench.load import Request
from sangam.bench.outcome import Failure, Outcome, Usage

Send = Callable[[Request], Awaitable[Usage | Failure]]


async def send_on_schedule(requests: Sequence[Request], send: Send) -> list[Outcome]:
    """An open loop: no request waits for an earlier reply."""
    start = time.perf_counter()

    async def timed(request: Request) -> Outcome:
        result = await send(request)
        return Outcome(request, time.perf_counter() - start, result)

    tasks = []
    async with asyncio.TaskGroup() as group:
        for request in requests:
            await asyncio.sleep(start + request.arrival_s - time.perf_counter())
            tasks.append(group.create_task(timed(request)))
    return [task.result() for task in tasks]


async def send_one_by_one(requests: Sequence[Request], send: Send) -> list[Outcome]:
    start = time.perf_counter()
    outcomes = []
    for request in requests:
        arrival_s = time.perf_counter() - start
        result = await send(request)
        outcomes.append(Outcome(replace(request, arrival_s=arrival_s), time.perf_counter() - start, result))
    return outcomes
