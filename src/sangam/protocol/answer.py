"""What the generation routes share: most request fields, the counts, and the response around choices."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, ClassVar, Generic, Literal, NotRequired, Self, TypeVar

import msgspec
from pydantic import StrictBool
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from sangam.core.errors import RequestError
from sangam.core.request.decoding import TokenScore
from sangam.core.request.trajectory import Trajectory
from sangam.core.timing import Timings
from sangam.params import SamplingParams
from sangam.prepare.request import GenerationRequest
from sangam.protocol.logprobs import Score, Speller
from sangam.replies import Reply, Submission
from sangam.text.tokenizer import Tokenizer
from sangam.validation.checked import checked, optional

T = TypeVar("T")


class _StreamOptions(TypedDict, total=False):
    include_usage: StrictBool | None
    continuous_usage_stats: StrictBool | None


@checked
class GenerationBody(SamplingParams, ABC):
    """The fields of every generation route. A null is the same as a field left out."""

    stream: StrictBool | None = optional("Answer in server-sent events.")
    stream_options: _StreamOptions | None = optional("Asks for usage in a stream.")
    return_tokens_as_token_ids: StrictBool | None = optional("Spell tokens in logprobs as token_id:N.")

    @abstractmethod
    def request(self) -> GenerationRequest: ...

    def reworded(self, error: RequestError) -> RequestError:
        """An error in `request()`, in the terms of this body."""
        return error


class UsageReport(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: NotRequired[dict[str, int]]  # if the reasoning is split off
    forward_passes: int
    speculated_passes: int
    timings: dict[str, float]


class BaseChoice(TypedDict):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"] | None
    token_ids: NotRequired[list[int]]
    commit_passes: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]
    gaps: NotRequired[list[str]]
    draft: NotRequired[list[Score | None]]
    trajectory: NotRequired[Trajectory]


class ResponseBody(TypedDict, Generic[T]):
    id: str
    object: str
    created: int
    model: str
    weight_version: str
    choices: list[T]
    usage: NotRequired[UsageReport | None]


class Answer(ABC):
    """Writes the response to a running request. Leaving its `with` block cancels what is left of that.

    Read it once: with `events` if `stream`, and otherwise with `whole`. Its counts grow as it is read, so
    after a disconnect they hold what was written until then.
    """

    body_type: ClassVar[type[GenerationBody]]
    summary: ClassVar[str]  # these three describe the route in /openapi.json
    whole_type: ClassVar[Any]
    chunk_type: ClassVar[Any]
    id_prefix: ClassVar[str]
    names_events: ClassVar[bool] = False  # by their `type`. Such a stream spells its own errors and end
    ends_with_done: ClassVar[bool] = True  # whether a stream of unnamed events ends with [DONE]

    def __init__(
        self, body: GenerationBody, submission: Submission, model: str, tokenizer: Tokenizer | None
    ) -> None:
        self.submission = submission
        self.id = f"{self.id_prefix}{'_' if self.names_events else '-'}{secrets.token_hex(16)}"
        self.stream = bool(body.stream)
        self.weight_version = submission.choices[0].weight_version
        self._params = submission.choices[0].prepared.params
        self.n = self._params.n or 1
        self.prompt_tokens = sum(choice.prompt_tokens for choice in submission.choices[:: self.n])
        self.completion_tokens = 0
        self.replies: dict[int, Reply] = {}  # by choice: the whole reply, or a stream's latest piece
        self.error: Exception | None = None  # what cut a stream short
        skip_special = self._params.skip_special_tokens is not False
        self._tokenizer = tokenizer
        self._speller = Speller(tokenizer, bool(body.return_tokens_as_token_ids), skip_special)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.submission.cancel()

    @abstractmethod
    async def whole(self) -> dict[str, Any] | list[dict[str, Any]]: ...

    @abstractmethod
    def events(self) -> AsyncGenerator[dict[str, Any], None]: ...

    def usage(self) -> UsageReport:
        timings = [reply.timings or Timings() for reply in self.replies.values()]
        # A prompt counts once, however many choices it has.
        cached = sum(reply.cached_tokens for index, reply in self.replies.items() if index % self.n == 0)
        report: UsageReport = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached},
            "forward_passes": sum(reply.forward_passes for reply in self.replies.values()),
            "speculated_passes": sum(reply.speculated_passes for reply in self.replies.values()),
            "timings": Timings.mean(timings or [Timings()]).as_dict(),
        }
        if self.submission.choices[0].prepared.reasoning:
            thought = sum(reply.reasoning_tokens for reply in self.replies.values())
            report["completion_tokens_details"] = {"reasoning_tokens": thought}
        return report

    def _count(self, reply: Reply) -> None:
        self.replies[reply.index] = reply
        self.completion_tokens += reply.completion_tokens


class ChoicesAnswer(Answer):
    """A response that lists choices, as OpenAI's chats and completions do."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, body: GenerationBody, submission: Submission, model: str, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(body, submission, model, tokenizer)
        self._final_texts: dict[int, str] = {}  # by choice, for `diffusing`, which repeats them in each chunk
        options = body.stream_options or {}
        self._usage_at_end = options.get("include_usage")
        self._usage_throughout = self._usage_at_end and options.get("continuous_usage_stats")
        kind = self.chunk_object if self.stream else self.whole_object
        self._head: dict[str, Any] = {
            "id": self.id,
            "object": kind,
            "created": int(time.time()),
            "model": model,
            "weight_version": self.weight_version,
        }
        if self._usage_at_end:
            self._head["usage"] = None

    async def whole(self) -> dict[str, Any]:
        choices = []
        for reply in await self.submission.replies():
            choices.append(self._choice(reply))
            await _let_others_run(reply)
        return self._head | {"choices": choices, "usage": self.usage()}

    async def events(self) -> AsyncGenerator[dict[str, Any], None]:
        try:
            async with aclosing(self.submission.pieces()) as pieces:
                async for piece in pieces:
                    chunk = self._head | {"choices": [self._choice(piece)]}
                    yield chunk | {"usage": self.usage()} if self._usage_throughout else chunk
                    await _let_others_run(piece)
        except Exception as error:
            self.error = error
            raise
        if self._usage_at_end:
            yield self._head | {"choices": [], "usage": self.usage()}

    def _choice(self, reply: Reply) -> dict[str, Any]:
        params, index, text, first = self._params, reply.index, reply.text, reply.index not in self.replies
        self._count(reply)
        scores = None if params.logprobs is None else self._logprobs(index, reply.logprobs or [])
        choice: dict[str, Any] = {"index": index, "logprobs": scores, "finish_reason": reply.finish_reason}
        if params.diffusing:
            self._final_texts[index] = self._final_texts.get(index, "") + text
            text = self._final_texts[index] + reply.draft_text
            choice["draft"] = [
                score and self._speller.entry(score.token_id, score.logprob) for score in reply.draft or ()
            ]
        choice |= self._content(reply, text, first)
        if reply.gaps is not None:
            choice["gaps"] = reply.gaps
        if reply.trajectory is not None:
            choice["trajectory"] = msgspec.to_builtins(reply.trajectory)
        if params.return_token_ids:
            choice.update(token_ids=reply.token_ids, commit_passes=reply.commit_passes)
            if first:
                choice["prompt_token_ids"] = reply.prompt_token_ids
        return choice

    @abstractmethod
    def _logprobs(self, index: int, scores: list[TokenScore]) -> object:
        """The `logprobs` of the next piece of choice `index`."""

    @abstractmethod
    def _content(self, reply: Reply, text: str, first: bool) -> dict[str, Any]:
        """The fields of a choice that hold its text."""


async def _let_others_run(written: Reply) -> None:
    """Scores are slow to write, and many choices can be ready at once."""
    if written.logprobs or written.draft or written.trajectory:
        await asyncio.sleep(0)
