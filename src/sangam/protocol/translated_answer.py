"""What the replies of /v1/responses and /v1/messages share: a row of thoughts, texts and calls."""

from abc import abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from sangam.protocol.answer import Answer
from sangam.protocol.translation import Json, TranslatedBody
from sangam.replies import Reply, Submission
from sangam.text.calls import ToolCall
from sangam.text.tokenizer import Tokenizer

Events = Iterator[Json]
Kind = Literal["thought", "text"]


class Passes(TypedDict):
    """Sangam's own part of `usage`."""

    forward_passes: int
    speculated_passes: int
    timings: dict[str, float]


class TokenIds(TypedDict):
    """What `return_token_ids` adds to a reply."""

    token_ids: NotRequired[list[int]]
    commit_passes: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]


class TranslatedAnswer(Answer):
    """A response that is a list of parts, each opened, extended and closed by events.

    An unstreamed reply is written by the same steps as a stream, so the two cannot differ.
    """

    names_events = True

    def __init__(
        self, body: TranslatedBody, submission: Submission, model: str, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(body, submission, model, tokenizer)
        self._shows_reasoning = body.include_reasoning is not False
        self._parts: list[Json] = []  # those that are whole
        self._open: Kind | None = None
        self._pieces: list[str] = []  # of the open part
        self._answered = False  # with text or a call
        self._token_ids: Json = {}

    async def whole(self) -> Json:
        [reply] = await self.submission.replies()
        deque(self._write(reply), maxlen=0)
        return self._result(reply)

    async def events(self) -> AsyncGenerator[Json, None]:
        for event in self._begin():
            yield event
        try:
            async with aclosing(self.submission.pieces()) as pieces:
                async for piece in pieces:
                    for event in self._write(piece):
                        yield event
            for event in self._end(self._result(piece)):
                yield event
        except Exception as error:
            self.error = error
            for event in self._fail(error):
                yield event
            raise

    def _write(self, piece: Reply) -> Events:
        self._count(piece)
        if self._params.return_token_ids:
            self._token_ids.setdefault("token_ids", []).extend(piece.token_ids)
            self._token_ids.setdefault("commit_passes", []).extend(piece.commit_passes)
            self._token_ids["prompt_token_ids"] = piece.prompt_token_ids
        if piece.reasoning and self._shows_reasoning:
            yield from self._extend("thought", piece.reasoning)
        if piece.text:
            yield from self._extend("text", piece.text)
        for call in piece.tool_calls or ():
            self._answered = True
            yield from self._close()
            yield from self._call(call)
        if piece.finish_reason:
            cut = piece.finish_reason == "length"
            if not (self._answered or (cut and self._open)):  # clients count on an answer, if an empty one
                yield from self._extend("text", "")
            yield from self._close(cut)

    def _extend(self, kind: Kind, text: str) -> Events:
        if kind != self._open:
            yield from self._close()
            self._open, self._answered = kind, self._answered or kind == "text"
            yield from self._start_part(kind)
        self._pieces.append(text)
        yield from self._delta(kind, text)

    def _close(self, cut: bool = False) -> Events:
        if kind := self._open:
            text, self._open, self._pieces = "".join(self._pieces), None, []
            yield from self._finish_part(kind, text, cut)

    def _passes(self) -> Json:
        usage: Json = dict(self.usage())
        return {name: usage[name] for name in Passes.__annotations__}

    def _begin(self) -> Events:
        """The events that need not wait for the model."""
        yield from ()

    @abstractmethod
    def _start_part(self, kind: Kind) -> Events: ...

    @abstractmethod
    def _delta(self, kind: Kind, text: str) -> Events: ...

    @abstractmethod
    def _finish_part(self, kind: Kind, text: str, cut: bool) -> Events:
        """Add the part to `_parts`. It is `cut` if the reply ran out of tokens within it."""

    @abstractmethod
    def _call(self, call: ToolCall) -> Events:
        """Add a call to `_parts`."""

    @abstractmethod
    def _result(self, last: Reply) -> Json: ...

    @abstractmethod
    def _end(self, result: Json) -> Events: ...

    @abstractmethod
    def _fail(self, error: Exception) -> Events: ...
