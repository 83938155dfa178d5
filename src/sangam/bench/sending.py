"""The ways of sending a list of requests: each at its own time, or a fixed number at once."""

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
    outcomes = {}

    async def timed(number: int, request: Request) -> None:
        late_s = max(time.perf_counter() - start - request.arrival_s, 0.0)
        result = await send(request)
        outcomes[number] = Outcome(request, time.perf_counter() - start, result, late_s)

    async with asyncio.TaskGroup() as group:
        for number, request in enumerate(requests):
            await asyncio.sleep(start + request.arrival_s - time.perf_counter())
            group.create_task(timed(number, request))
    return [outcomes[number] for number in range(len(requests))]


async def send_in_turns(requests: Sequence[Request], send: Send, concurrency: int) -> list[Outcome]:
    """A closed loop: each reply lets the next request go, and that moment is its arrival."""
    start = time.perf_counter()
    outcomes = {}
    unsent = enumerate(requests)

    async def user() -> None:
        for number, request in unsent:
            arrived = replace(request, arrival_s=time.perf_counter() - start)
            result = await send(request)
            outcomes[number] = Outcome(arrived, time.perf_counter() - start, result)

    await asyncio.gather(*(user() for _ in range(min(concurrency, len(requests)))))
    return [outcomes[number] for number in range(len(requests))]
