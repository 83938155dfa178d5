"""Follows generations in the cluster and turns their tokens into replies."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Coroutine, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from sangam.cluster.generation import Generation, Update
from sangam.core.decoding import FinishReason
from sangam.text.detokenizer import Detokenizer
from sangam.text.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True, slots=True)
class Reply:
    """A whole reply or, in a stream, what has become final since the last piece."""

    index: int  # prompt by prompt, then choice by choice
    text: str  # without special tokens or the stop string
    token_ids: list[int]  # with the stop token, if one ended the reply
    commit_passes: list[int]  # the pass, from 0, that fixed each token
    prompt_token_ids: list[int]
    finish_reason: FinishReason | None  # None until a stream's last piece
    forward_passes: int  # so far


class Choice:
    """One running generation. Whoever makes one must cancel it in the end."""

    def __init__(
        self,
        index: int,
        prompt_ids: list[int],
        generation: Generation,
        tokenizer: Tokenizer | None,
        stop: Sequence[str],
    ) -> None:
        self._index = index
        self._prompt_ids = prompt_ids
        self._generation = generation
        self._updates = aiter(generation)
        self._detokenizer = Detokenizer(tokenizer, stop) if tokenizer else None
        self._has_stop_strings = bool(stop)

    def cancel(self) -> None:
        self._generation.cancel()

    async def next_piece(self) -> Reply:
        return self._piece(await anext(self._updates))

    async def whole(self) -> Reply:
        if not self._has_stop_strings:  # then nothing needs a look at each pass
            await self._generation.finished()
        pieces = [await self.next_piece()]
        while pieces[-1].finish_reason is None:
            pieces.append(await self.next_piece())
        return Reply(
            index=self._index,
            text="".join(piece.text for piece in pieces),
            token_ids=[token for piece in pieces for token in piece.token_ids],
            commit_passes=[number for piece in pieces for number in piece.commit_passes],
            prompt_token_ids=self._prompt_ids,
            finish_reason=pieces[-1].finish_reason,
            forward_passes=pieces[-1].forward_passes,
        )

    def _piece(self, update: Update) -> Reply:
        text, kept, finish_reason = "", len(update.token_ids), update.finish_reason
        if self._detokenizer:
            spoken = update.token_ids[:-1] if finish_reason == "stop" else update.token_ids
            text, used = self._detokenizer.feed(spoken, last=finish_reason is not None)
            if self._detokenizer.stopped:
                kept, finish_reason = used, "stop"
                self.cancel()
        return Reply(
            index=self._index,
            text=text,
            token_ids=update.token_ids[:kept],
            commit_passes=update.commit_passes[:kept],
            prompt_token_ids=self._prompt_ids,
            finish_reason=finish_reason,
            forward_passes=update.forward_passes,
        )


class Submission:
    """The choices of one request. Leaving its `with` block cancels those that still run."""

    def __init__(self) -> None:
        self.choices: list[Choice] = []

    def __enter__(self) -> "Submission":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def cancel(self) -> None:
        for choice in self.choices:
            choice.cancel()

    async def replies(self) -> list[Reply]:
        if len(self.choices) == 1:
            return [await self.choices[0].whole()]
        return await gather_or_cancel([choice.whole() for choice in self.choices])

    async def pieces(self) -> AsyncGenerator[Reply, None]:
        """Pieces of all the choices, as they come. Nothing queues up for a slow reader."""
        if len(self.choices) == 1:  # the usual case needs no task for each piece
            while (piece := await self.choices[0].next_piece()).finish_reason is None:
                yield piece
            yield piece
            return
        waiting = {asyncio.create_task(choice.next_piece()) for choice in self.choices}
        try:
            while waiting:
                done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    piece = task.result()
                    waiting.remove(task)
                    if piece.finish_reason is None:
                        waiting.add(asyncio.create_task(self.choices[piece.index].next_piece()))
                    yield piece
        finally:
            await _cancel_all(waiting)


async def gather_or_cancel(work: Iterable[Coroutine[Any, Any, Reply]]) -> list[Reply]:
    """Like `asyncio.gather`, but the first failure ends the rest."""
    tasks = [asyncio.create_task(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel_all(tasks)


async def _cancel_all(tasks: Collection[asyncio.Task[Reply]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
