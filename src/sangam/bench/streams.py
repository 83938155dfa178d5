"""Reads a streamed reply, and notes when its first token came."""

import time
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import replace
from typing import Any

import msgspec

from sangam.bench.dialects import UsageBody, refusal, usage_of
from sangam.bench.load import Request
from sangam.bench.outcome import Failure, Usage
from sangam.bench.words import excerpt

_OUTPUT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls", "refusal")


class _StreamChoice(msgspec.Struct):
    text: Any = None
    delta: dict[str, Any] | None = None
    finish_reason: Any = None

    @property
    def has_output(self) -> bool:
        return bool(self.text or any(map((self.delta or {}).get, _OUTPUT_FIELDS)))


class _StreamChunk(msgspec.Struct):
    choices: list[_StreamChoice] | None = None
    usage: UsageBody | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_StreamChunk).decode


async def read_stream(content: AsyncIterable[bytes], request: Request, is_sangam: bool) -> Usage | Failure:
    """Sangam sends a chunk only for final tokens, so its first counts even if they have no text.

    They have none if they are special tokens, or if a model with random weights has no tokenizer.
    """
    first_token_at, counts, began, ended = None, None, False, False
    async for event in _events(content):
        if event == b"[DONE]":
            ended = True
            continue
        try:
            chunk = _decode_chunk(event)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return Failure(f"malformed reply: {excerpt(str(error))}")
        if chunk.error:
            return refusal(200, "an error", event)
        counts = chunk.usage or counts
        for choice in chunk.choices or ():
            began, ended = True, ended or bool(choice.finish_reason)
            if first_token_at is None and (is_sangam or choice.has_output):
                first_token_at = time.perf_counter()
    if not (began and ended):
        return Failure(f"malformed reply: its stream {'was cut short' if began else 'has no choices'}")
    streamed_s = 0.0 if first_token_at is None else time.perf_counter() - first_token_at
    return replace(usage_of(counts, request), streamed_s=streamed_s)


async def _events(content: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """The data of server-sent events. aiohttp's own reader of lines refuses long ones."""
    rest = b""
    async for piece in content:
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                yield data
