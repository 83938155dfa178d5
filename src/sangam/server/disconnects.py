"""Cancels the work of a request whose client has left."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

T = TypeVar("T")

_WATCH_AFTER_S = 0.05  # quicker work needs no task to watch its client


async def unless_disconnected(receive: Receive, work: Awaitable[T]) -> T:
    """Do `work`, but cancel it and raise `ClientDisconnect` once the client has gone."""
    loop, watchers = asyncio.get_running_loop(), []

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.reschedule(loop.time())

    timer = loop.call_later(_WATCH_AFTER_S, lambda: watchers.append(loop.create_task(watch())))
    try:
        async with asyncio.timeout(None) as scope:
            return await work
    except TimeoutError:
        if scope.expired():
            raise ClientDisconnect from None
        raise
    finally:
        timer.cancel()
        for watcher in watchers:
            watcher.cancel()
