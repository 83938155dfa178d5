"""Follows generations in the cluster and turns their tokens into replies."""

import asyncio
from collections.abc import AsyncGenerator, Collection, Coroutine, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from sangam.cluster.generation import Generation, Update
from sangam.core.request.decoding import FinishReason, TokenScore
from sangam.core.request.state import MASKED
from sangam.core.request.trajectory import Trajectory
from sangam.core.timing import Timings
from sangam.prepare.request import PreparedChoice
from sangam.text.calls import ToolCall
from sangam.text.detokenizer import Detokenizer, Preview
from sangam.text.infill import GapReader
from sangam.text.thoughts import Split
from sangam.text.vocabulary import Vocabulary

T = TypeVar("T")

_NO_ECHO, _NO_PREVIEW = Split("", ""), Preview("")


@dataclass(frozen=True, kw_only=True, slots=True)
class Reply:
    """A whole reply or, in a stream, what has become final since the last piece."""

    index: int  # prompt by prompt, then choice by choice
    text: str  # without the reasoning, and by default without special tokens or the stop string
    token_ids: list[int]  # with the stop token, if one ended the reply
    commit_passes: list[int]  # the pass, from 0, that fixed each token; -1 for an infill's given text
    prompt_token_ids: list[int]
    finish_reason: FinishReason | Literal["tool_calls"] | None  # None until a stream's last piece
    forward_passes: int  # so far
    speculated_passes: int = field(default=0, compare=False)  # those of them that needed no forward
    prompt_tokens: int = 0  # with those of a suffix, or of an infill's given text
    cached_tokens: int = field(default=0, compare=False)  # those of them found in the prefix cache
    logprobs: list[TokenScore] | None = None  # for each of `token_ids`, if asked for
    # With `echo` too, a causal model's for each of the prompt's tokens but the first:
    prompt_logprobs: list[TokenScore] | None = None
    gaps: list[str] | None = None  # what filled each gap of an infill, on its last piece
    # With `diffusing`, what follows the final tokens so far. None is a mask.
    draft: list[TokenScore | None] | None = None
    draft_text: str = ""
    timings: Timings | None = field(default=None, compare=False)  # None until a stream's last piece
    tool_calls: list[ToolCall] | None = None  # those that are whole; None until the model begins one
    reasoning: str | None = None  # None unless a reasoning parser splits the reply
    reasoning_tokens: int = 0  # of the tokens so far, with the thought's markers
    draft_reasoning: str = ""
    draft_reasoning_tokens: int = 0  # of those in `draft`
    stop_string: str | None = None  # the one that ended the reply
    trajectory: Trajectory | None = None  # with `return_trajectory`, on the last piece
    weight_version: str = field(default="0", compare=False)  # of the weights that wrote all of it

    @property
    def reasoning_content(self) -> str | None:
        return self.reasoning

    @property
    def completion_tokens(self) -> int:
        """How many of `token_ids` the model wrote."""
        return len(self.commit_passes) - self.commit_passes.count(-1)


class Choice:
    """Turns one generation's tokens into a `Reply`, whole or in pieces. Its maker must cancel it."""

    def __init__(
        self, index: int, prepared: PreparedChoice, generation: Generation, vocabulary: Vocabulary
    ) -> None:
        self.prepared = prepared
        self._index = index
        self.generation = generation
        self.prompt_scores: asyncio.Task[list[TokenScore]] | None = None  # for `echo` with `logprobs`
        self.weight_version = "0"
        self._vocabulary = vocabulary
        self._updates = aiter(generation)
        tokenizer, template = vocabulary.tokenizer, prepared.decoding.template
        stop, min_tokens = prepared.params.stop or (), prepared.decoding.min_tokens
        thought = prepared.reasoning.start if prepared.reasoning else None
        self._skip_special = prepared.params.skip_special_tokens is not False
        self._include_stop = bool(prepared.params.include_stop_str_in_output)
        self._detokenizer = tokenizer and Detokenizer(
            tokenizer,
            stop,
            min_tokens,
            thought,
            skip_special=self._skip_special,
            include_stop=self._include_stop,
        )
        self.prompt_tokens = len(prepared.prompt_ids) + len(template) - template.count(MASKED)
        self._gaps = self.new_gaps()
        self._echo = Split("", prepared.echo)
        if prepared.echo and prepared.reasoning and any(prepared.reasoning.given):
            self._echo = prepared.reasoning.given
        self._calls = prepared.tool_use.reader() if prepared.tool_use else None

    def new_gaps(self) -> GapReader | None:
        stop_ids = () if self.prepared.params.ignore_eos else self._vocabulary.stop_ids
        return GapReader(self.prepared.decoding.template, stop_ids) if self.prepared.infill else None

    def cancel(self) -> None:
        self.generation.cancel()
        if (task := self.prompt_scores) and not (task.cancel() or task.cancelled()):
            task.exception()  # or asyncio would log one that came after the reply's own

    async def next_piece(self) -> Reply:
        if self.prompt_scores:
            await self.prompt_scores
        return self._piece(await anext(self._updates))

    async def whole(self) -> Reply:
        if not self.prepared.params.stop:  # then nothing needs a look at each pass
            await self.generation.finished()
        pieces = [last := await self.next_piece()]
        while last.finish_reason is None:
            pieces.append(last := await self.next_piece())
        if len(pieces) == 1:
            return last
        scores = [score for piece in pieces for score in piece.logprobs or ()]
        calls = [call for piece in pieces for call in piece.tool_calls or ()]
        return replace(
            last,
            tool_calls=None if last.tool_calls is None else calls,
            text="".join(piece.text for piece in pieces),
            reasoning=None if last.reasoning is None else "".join(piece.reasoning or "" for piece in pieces),
            token_ids=[token for piece in pieces for token in piece.token_ids],
            commit_passes=[number for piece in pieces for number in piece.commit_passes],
            logprobs=None if last.logprobs is None else scores,
        )

    def _piece(self, update: Update) -> Reply:
        text, kept, finish_reason = "", len(update.token_ids), update.finish_reason
        draft, preview, gaps = update.draft, _NO_PREVIEW, None
        reasoning, reasoning_tokens, passes = None, 0, update.forward_passes
        if self._detokenizer and (tokenizer := self._vocabulary.tokenizer):
            text, used = self._detokenizer.feed(self._spoken(update), last=finish_reason is not None)
            if self._detokenizer.stopped:
                kept, finish_reason, draft = used, "stop", draft and []
                passes = self.generation.passes_until(len(update.token_ids) - kept)
                self.cancel()
            if draft is not None and finish_reason is None:
                preview = self._detokenizer.preview(
                    [score.token_id if score else None for score in draft], self._vocabulary.mask_text
                )
            if thought := self._detokenizer.thought:
                reasoning = self._echo.reasoning + self._detokenizer.take_reasoning()
                reasoning_tokens = thought.tokens
            if self._gaps and finish_reason is not None:
                gaps = [tokenizer.spell(filling, self._skip_special) for filling in self._gaps.fillings()]
                whole = self.prepared.decoding.max_tokens == self.prepared.decoding.gen_length
                finish_reason = "stop" if whole else "length"
        calls, called = None, False
        if self._calls:
            text, calls = self._calls.feed(text, last=finish_reason is not None)
            called = self._calls.count > 0 and finish_reason == "stop"
        text, self._echo = self._echo.answer + text, _NO_ECHO
        return Reply(
            index=self._index,
            text=text,
            tool_calls=calls,
            token_ids=update.token_ids[:kept],
            commit_passes=update.commit_passes[:kept],
            prompt_token_ids=self.prepared.prompt_ids,
            finish_reason="tool_calls" if called else finish_reason,
            forward_passes=passes,
            speculated_passes=self.generation.speculated_among(passes),
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.generation.cached_tokens,
            logprobs=update.scores and update.scores[:kept],
            prompt_logprobs=self.prompt_scores.result() if self.prompt_scores else None,
            gaps=gaps,
            draft=draft,
            draft_text=preview.text,
            reasoning=reasoning,
            reasoning_tokens=reasoning_tokens,
            draft_reasoning=preview.reasoning,
            draft_reasoning_tokens=preview.reasoning_tokens,
            stop_string=self._detokenizer.stop_string if self._detokenizer else None,
            weight_version=self.weight_version,
            timings=self.generation.timings if finish_reason else None,
            trajectory=self.generation.trajectory(len(update.token_ids) - kept) if finish_reason else None,
        )

    def _spoken(self, update: Update) -> list[int]:
        if self._gaps is None:
            hides_stop = update.finish_reason == "stop" and not self._include_stop
            return update.token_ids[:-1] if hides_stop else update.token_ids
        return self._gaps.feed(update.token_ids)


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


async def gather_or_cancel(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure ends the rest."""
    tasks = [asyncio.create_task(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel_all(tasks)


async def _cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
