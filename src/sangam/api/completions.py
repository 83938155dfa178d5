"""Writes replies as OpenAI's completion and chat completion objects."""

import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from sangam.api.fields import Options
from sangam.replies import Reply, Submission


class CompletionWriter:
    """The response to one request to /v1/completions."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, model: str, options: Options, prompt_tokens: int) -> None:
        self._options = options
        self._prompt_tokens = prompt_tokens
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, replies: list[Reply]) -> dict[str, Any]:
        tokens = sum(len(reply.token_ids) for reply in replies)
        return self._head | {
            "object": self.whole_object,
            "choices": [self._choice(reply, first=True) for reply in replies],
            "usage": self._usage(tokens, sum(reply.forward_passes for reply in replies)),
        }

    async def chunks(self, submission: Submission) -> AsyncGenerator[dict[str, Any], None]:
        head: dict[str, Any] = self._head | {"object": self.chunk_object}
        if self._options.include_usage:
            head["usage"] = None
        tokens = 0
        passes: dict[int, int] = {}  # by choice
        async with aclosing(submission.pieces()) as pieces:
            async for piece in pieces:
                yield head | {"choices": [self._choice(piece, first=piece.index not in passes)]}
                tokens += len(piece.token_ids)
                passes[piece.index] = piece.forward_passes
        if self._options.include_usage:
            yield head | {"choices": [], "usage": self._usage(tokens, sum(passes.values()))}

    def _text_fields(self, text: str, first: bool) -> dict[str, Any]:
        return {"text": text}

    def _choice(self, reply: Reply, first: bool) -> dict[str, Any]:
        choice = {
            "index": reply.index,
            **self._text_fields(reply.text, first),
            "logprobs": None,
            "finish_reason": reply.finish_reason,
        }
        if self._options.params.return_token_ids:
            choice.update(token_ids=reply.token_ids, commit_passes=reply.commit_passes)
            if first:
                choice["prompt_token_ids"] = reply.prompt_token_ids
        return choice

    def _usage(self, completion_tokens: int, forward_passes: int) -> dict[str, int]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self._prompt_tokens + completion_tokens,
            "forward_passes": forward_passes,
        }


class ChatWriter(CompletionWriter):
    """The response to one request to /v1/chat/completions."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _text_fields(self, text: str, first: bool) -> dict[str, Any]:
        if not self._options.stream:
            return {"message": {"role": "assistant", "content": text, "refusal": None}}
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}
