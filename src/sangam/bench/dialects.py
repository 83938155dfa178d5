"""The forms of request that OpenAI-compatible servers take, and what their replies say."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np

from sangam.bench.load import Request
from sangam.bench.outcome import Failure, Usage
from sangam.bench.words import excerpt
from sangam.core.timing import PARTS, Timings

ROUTES = {"chat": "/chat/completions", "completions": "/completions"}

# Plain tokens in vocabularies of 10,000 or more, whose special ones lie at either end.
_COMMON_IDS = range(1000, 10_000)
# Each is a single token, after a space, in the usual English vocabularies.
_COMMON_WORDS = (
    "the of and to in is that for it with as was on be by at this have from or one had not but what all "
    "were when we there can an your which their said if do will each about how up out them then she many "
    "some so these would other into has more her two like him see time could no make than first been its"
)
_WORDS = np.array(_COMMON_WORDS.split())
_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length|too long", re.IGNORECASE)

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]


@dataclass(frozen=True)
class Dialect:
    endpoint: str
    token_ids: range | None  # what prompts are drawn from; None sends words
    ignore_eos: bool
    canvas: bool = False  # only Sangam knows `gen_length`
    length_field: str = "max_tokens"
    stream: bool = True

    def __str__(self) -> str:
        prompts = "token ids" if self.token_ids else "text"
        form = f"{prompts} to {ROUTES[self.endpoint]}, {'with' if self.ignore_eos else 'without'} ignore_eos"
        return form if self.stream else f"{form}, not streamed"

    def body(self, request: Request, random: np.random.Generator) -> dict[str, object]:
        """Prompts are random, so that no prefix cache shortens them."""
        prompt: object
        if ids := self.token_ids:
            prompt = random.integers(ids.start, ids.stop, request.prompt_tokens).tolist()
        else:
            prompt = " ".join(random.choice(_WORDS, request.prompt_tokens).tolist())
        chat = self.endpoint == "chat"
        return {
            **({"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}),
            self.length_field: request.max_tokens,
            **({"gen_length": request.gen_length} if self.canvas else {}),
            **({"ignore_eos": True} if self.ignore_eos else {}),
            **({"stream": True, "stream_options": {"include_usage": True}} if self.stream else {}),
        }


def sangam_dialect(endpoint: str | None, vocab_size: int, stream: bool) -> Dialect:
    # The mask and the other special tokens lie at the top of a vocabulary.
    ids = None if endpoint == "chat" else range(vocab_size // 2)
    return Dialect(endpoint or "completions", ids, ignore_eos=True, canvas=True, stream=stream)


def other_dialects(endpoint: str | None, stream: bool) -> list[Dialect]:
    """To be tried in this order, which begins with those that fix both lengths exactly."""
    forms = [
        ("completions", _COMMON_IDS, "max_tokens"),
        ("completions", None, "max_tokens"),
        ("chat", None, "max_tokens"),
        ("chat", None, "max_completion_tokens"),
    ]
    return [
        Dialect(route, ids, ignore_eos, length_field=length_field, stream=streamed)
        for route, ids, length_field in forms
        for ignore_eos in (True, False)
        for streamed in ((True, False) if stream else (False,))
        if endpoint in (None, route)
    ]


class UsageBody(msgspec.Struct):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    # Another server may mean something else by these names.
    forward_passes: Any = None
    timings: Any = None


class _ReplyBody(msgspec.Struct):
    choices: list[msgspec.Raw] | None = None
    usage: UsageBody | None = None
    error: Any = None


def read_reply(status: int, reason: str | None, content: bytes, request: Request) -> Usage | Failure:
    if status != 200:
        return refusal(status, reason, content)
    try:
        reply = msgspec.json.decode(content, type=_ReplyBody)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        return Failure(f"malformed reply: {excerpt(str(error))}")
    if reply.error:  # a gateway may send its status before it knows the outcome
        return refusal(status, "an error", content)
    if not (reply.choices or reply.usage):
        return Failure("malformed reply: it has no choices")
    return usage_of(reply.usage, request)


def usage_of(counts: UsageBody | None, request: Request) -> Usage:
    if counts is None or counts.prompt_tokens is None or counts.completion_tokens is None:
        return Usage(request.prompt_tokens, request.max_tokens, assumed=True)
    passes = timings = None
    with suppress(msgspec.ValidationError):
        passes = msgspec.convert(counts.forward_passes, _Count)
    if isinstance(counts.timings, dict) and counts.timings.keys() >= set(PARTS):
        with suppress(msgspec.ValidationError):
            timings = msgspec.convert(counts.timings, Timings)
    return Usage(counts.prompt_tokens, counts.completion_tokens, passes, timings)


def refusal(status: int, reason: str | None, content: bytes) -> Failure:
    """Finds the message in OpenAI's shape of error, or in those of vLLM, FastAPI and TGI."""
    detail: Any = None
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        detail = msgspec.json.decode(content)
    code = None
    while isinstance(detail, Mapping):
        code = detail.get("code", code)
        detail = detail.get("error") or detail.get("message") or detail.get("detail") or detail.get("msg")
        detail = detail[0] if isinstance(detail, list) and detail else detail
    message = excerpt(detail if isinstance(detail, str) else reason or "no reason given")
    too_long = status == 413 or (status in (400, 422) and bool(_TOO_LONG.search(f"{code} {message}")))
    return Failure(f"HTTP {status}: {message}", too_long, status)
