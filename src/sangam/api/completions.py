"""Writes replies as OpenAI's completion and chat completion objects."""

import time
from typing import Any

from sangam.api.fields import Options
from sangam.api.outcome import Outcome
from sangam.replies import Reply


class CompletionWriter:
    """The response to one request to /v1/completions."""

    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, model: str, options: Options, outcome: Outcome) -> None:
        self._options = options
        self._outcome = outcome
        self._head: dict[str, Any] = {
            "id": outcome.id,
            "object": self.chunk_object if options.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        if options.include_usage:
            self._head["usage"] = None

    def whole(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"choices": choices, "usage": self._outcome.usage}

    def chunk(self, choice: dict[str, Any]) -> dict[str, Any]:
        return self._head | {"choices": [choice]}

    def usage_chunk(self) -> dict[str, Any] | None:
        return self.whole([]) if self._options.include_usage else None

    def choice(self, reply: Reply) -> dict[str, Any]:
        first = reply.index not in self._outcome.replies
        self._outcome.add(reply, reply.finish_reason)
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

    def _text_fields(self, text: str, first: bool) -> dict[str, Any]:
        return {"text": text}


class ChatWriter(CompletionWriter):
    """The response to one request to /v1/chat/completions."""

    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _text_fields(self, text: str, first: bool) -> dict[str, Any]:
        if not self._options.stream:
            return {"message": {"role": "assistant", "content": text, "refusal": None}}
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}
