"""The replies of OpenAI's Responses API."""

import json
import secrets
import time
from itertools import count
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from sangam.protocol.errors import describe
from sangam.protocol.logprobs import RankedScore
from sangam.protocol.recent_items import RECENT_ITEMS
from sangam.protocol.responses_body import ResponsesBody
from sangam.protocol.translated_answer import Events, Kind, Passes, TokenIds, TranslatedAnswer
from sangam.protocol.translation import Json, pack_thought
from sangam.replies import Reply, Submission
from sangam.text.calls import ToolCall
from sangam.text.tokenizer import Tokenizer


class _OutputItem(TypedDict):
    """An output item of OpenAI's Responses API."""

    id: str
    type: Literal["reasoning", "message", "function_call", "custom_tool_call"]
    status: Literal["completed", "incomplete"]
    content: NotRequired[list[Json]]
    call_id: NotRequired[str]
    name: NotRequired[str]
    arguments: NotRequired[str]


class _ResponseUsage(Passes):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class _Response(TokenIds):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    weight_version: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[Literal["reason"], Literal["max_output_tokens"]] | None
    output: list[_OutputItem]
    usage: _ResponseUsage


class _ResponseEvent(TypedDict):
    """An event of OpenAI's Responses API."""

    type: str
    sequence_number: int


class ResponsesAnswer(TranslatedAnswer):
    body_type = ResponsesBody
    summary = "Answer a conversation, as OpenAI's Responses API does."
    whole_type, chunk_type = _Response, _ResponseEvent
    id_prefix = "resp"

    def __init__(
        self, body: ResponsesBody, submission: Submission, model: str, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(body, submission, model, tokenizer)
        self._body = body
        self._tools = {offered.full_name: offered for offered in body.offered_tools()}
        reasoning = body.reasoning or {}
        summary = reasoning.get("summary") or reasoning.get("generate_summary")
        self._summary = None if summary == "none" else summary
        self._numbers = count()
        self._item_id = ""  # of the open item
        self._scores: list[RankedScore] = []  # since the last message ended
        self._scores_sent = 0
        self._head = {"id": self.id, "object": "response", "created_at": int(time.time()), "model": model}
        self._head["weight_version"] = self.weight_version

    def _begin(self) -> Events:
        response = self._response("in_progress")
        yield self._event("created", response=response)
        yield self._event("in_progress", response=response)

    def _write(self, piece: Reply) -> Events:
        self._scores += map(self._speller.ranked, piece.logprobs or ())
        yield from super()._write(piece)

    def _start_part(self, kind: Kind) -> Events:
        yield self._add_item("msg" if kind == "text" else "rs", _item(kind, []))
        yield self._item_event("content_part.added", content_index=0, part=_part(kind, "", []))
        if kind == "thought" and self._summary:
            yield self._item_event("reasoning_summary_part.added", summary_index=0, part=_summary(""))

    def _delta(self, kind: Kind, text: str) -> Events:
        if kind == "text":
            scores, self._scores_sent = self._scores[self._scores_sent :], len(self._scores)
            yield self._item_event("output_text.delta", content_index=0, delta=text, logprobs=scores)
            return
        yield self._item_event("reasoning_text.delta", content_index=0, delta=text)
        if self._summary:  # many clients show only summaries, so the whole thought stands in for one
            yield self._item_event("reasoning_summary_text.delta", summary_index=0, delta=text)

    def _finish_part(self, kind: Kind, text: str, cut: bool) -> Events:
        part = _part(kind, text, self._scores)
        item = _item(kind, [part])
        if kind == "text":
            yield self._item_event("output_text.done", content_index=0, text=text, logprobs=self._scores)
            self._scores, self._scores_sent = [], 0
        else:
            yield self._item_event("reasoning_text.done", content_index=0, text=text)
            if self._summary:
                item["summary"] = [_summary(text)]
                yield self._item_event("reasoning_summary_text.done", summary_index=0, text=text)
                yield self._item_event("reasoning_summary_part.done", summary_index=0, part=_summary(text))
            if "reasoning.encrypted_content" in (self._body.include or ()):
                item["encrypted_content"] = pack_thought(text)
        yield self._item_event("content_part.done", content_index=0, part=part)
        self._remember({"type": item["type"], "role": "assistant", "content": text})
        yield self._finish_item(item, "incomplete" if cut else "completed")

    def _call(self, call: ToolCall) -> Events:
        tool, namespace, _ = self._tools[call.name]
        if tool["type"] == "custom":
            kind, prefix, key, value = "custom_tool_call", "ctc", "input", _custom_input(call)
        else:
            kind, prefix, key, value = "function_call", "fc", "arguments", call.arguments
        item = {"type": kind, "call_id": f"call_{secrets.token_hex(12)}", "name": tool["name"], key: value}
        if namespace:
            item["namespace"] = namespace["name"]
        yield self._add_item(prefix, item | {key: ""})
        yield self._item_event(f"{kind}_{key}.delta", delta=value)
        yield self._item_event(f"{kind}_{key}.done", name=tool["name"], **{key: value})
        self._remember(item)
        yield self._finish_item(item, "completed")

    def _result(self, last: Reply) -> Json:
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": last.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": last.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }
        ending: Json = {"usage": usage | self._passes(), **self._token_ids}
        if last.finish_reason == "length":
            return self._response("incomplete", incomplete_details={"reason": "max_output_tokens"}, **ending)
        return self._response("completed", completed_at=int(time.time()), **ending)

    def _end(self, result: Json) -> Events:
        yield self._event(result["status"], response=result)

    def _fail(self, error: Exception) -> Events:
        detail = describe(error).body["error"]
        # The API's reference has these fields at the top. Its client raises only if they are under `error`.
        yield {**detail, "type": "error", "sequence_number": next(self._numbers), "error": detail}
        cause = {"code": "server_error", "message": detail["message"]}
        yield self._event("failed", response=self._response("failed", error=cause))

    def _response(self, status: str, **fields: Any) -> Json:
        body, params = self._body, self._params
        text_format = (body.text or {}).get("format") or {"type": "text"}
        if text_format["type"] == "json_schema":
            text_format = {**text_format, "name": text_format.get("name") or "response"}
        return {
            **self._head,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": list(self._parts),
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "reasoning": {"effort": params.reasoning_effort, "summary": self._summary},
            "temperature": params.temperature or 0.0,
            "top_p": 1.0 if params.top_p is None else params.top_p,
            "text": {"format": text_format},
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            "truncation": "disabled",
            "background": False,
            "previous_response_id": None,
            "store": False,
            **fields,
        }

    def _remember(self, item: Json) -> None:
        if self._body.store is not False:
            RECENT_ITEMS.add(self._item_id, item)

    def _add_item(self, prefix: str, item: Json) -> Json:
        self._item_id = f"{prefix}_{secrets.token_hex(16)}"
        item = {"id": self._item_id, "status": "in_progress", **item}
        return self._event("output_item.added", output_index=len(self._parts), item=item)

    def _finish_item(self, item: Json, status: str) -> Json:
        self._parts.append({"id": self._item_id, "status": status, **item})
        return self._event("output_item.done", output_index=len(self._parts) - 1, item=self._parts[-1])

    def _item_event(self, step: str, /, **fields: Any) -> Json:
        return self._event(step, item_id=self._item_id, output_index=len(self._parts), **fields)

    def _event(self, step: str, /, **fields: Any) -> Json:
        return {"type": f"response.{step}", "sequence_number": next(self._numbers), **fields}


def _item(kind: Kind, content: list[Json]) -> Json:
    if kind == "text":
        return {"type": "message", "role": "assistant", "content": content}
    return {"type": "reasoning", "summary": [], "content": content}


def _part(kind: Kind, text: str, scores: list[RankedScore]) -> Json:
    if kind == "text":
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": scores}
    return {"type": "reasoning_text", "text": text}


def _custom_input(call: ToolCall) -> str:
    """The tool is not strict, so its call may lack the one string that it should have."""
    text = json.loads(call.arguments).get("input")
    return text if isinstance(text, str) else call.arguments


def _summary(text: str) -> Json:
    return {"type": "summary_text", "text": text}
