"""A request as its caller sees it: tokens that become final, then an end."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from sangam.core.decoding import FinishReason
from sangam.core.state import RequestState


@dataclass(frozen=True, slots=True)
class Update:
    token_ids: list[int]  # newly final; a stop token is the last
    commit_passes: list[int]
    finish_reason: FinishReason | None
    forward_passes: int


class Generation:
    def __init__(self, state: RequestState, cancel: Callable[[], None]) -> None:
        self.cancel = cancel
        self.deadline: asyncio.TimerHandle | None = None
        self._state = state
        # Copied as they settle, because a replay rewinds the state.
        self._token_ids: list[int] = []
        self._commit_passes: list[int] = []
        self._delivered = 0
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self._ended = asyncio.Event()

    def advance(self) -> bool:
        """Take in the state's latest pass, and say whether the reply is complete."""
        state = self._state
        new = slice(len(self._token_ids), min(state.settled, state.decoding.max_tokens))
        if new.stop > new.start:
            self._token_ids += state.canvas[new]
            self._commit_passes += state.commit_passes[new]
            self._changed.set()
        return state.finish_reason is not None

    def end(self, error: Exception | None) -> None:
        self._error = error
        if self.deadline is not None:
            self.deadline.cancel()
        self._changed.set()
        self._ended.set()

    async def finished(self) -> None:
        await self._ended.wait()

    async def __aiter__(self) -> AsyncIterator[Update]:
        while True:
            await self._changed.wait()
            self._changed.clear()
            if self._error is not None:
                raise self._error
            new, self._delivered = slice(self._delivered, None), len(self._token_ids)
            ended = self._ended.is_set()
            reason = self._state.finish_reason if ended else None
            yield Update(self._token_ids[new], self._commit_passes[new], reason, self._state.passes)
            if ended:
                return
