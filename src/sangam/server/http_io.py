"""Reads a request's body, and writes responses: JSON, errors and event streams."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from sangam.core.errors import RequestError, SangamError
from sangam.protocol.bodies import MAX_BODY_BYTES
from sangam.protocol.errors import BodyTooLargeError, body_for, describe
from sangam.server.disconnects import unless_disconnected

logger = logging.getLogger(__name__)

# By an error's code. OpenAI's clients retry every 5xx unless told otherwise.
_ERROR_HEADERS: Mapping[str | None, Mapping[str, str]] = {
    "invalid_api_key": {"WWW-Authenticate": "Bearer"},
    "overloaded": {"Retry-After": "1"},
    "unavailable": {"Retry-After": "1"},
    "request_failed": {"x-should-retry": "false"},
    "timeout": {"x-should-retry": "false"},
}

# ASCII only: some clients break lines at U+2028, and a lone surrogate has no UTF-8.
_to_json = json.JSONEncoder(separators=(",", ":")).encode
_to_utf8_json = msgspec.json.Encoder().encode


def _event_json(event: Any) -> bytes:
    """A stream has many small events, for which msgspec is ten times as fast. It cannot write ASCII only."""
    try:
        data = _to_utf8_json(event)
    except UnicodeEncodeError:
        return _to_json(event).encode()
    return data if data.isascii() else _to_json(event).encode()


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return _to_json(content).encode()


async def completion_response(completion: dict[str, Any] | list[dict[str, Any]]) -> Response:
    """Encoding blocks every thread, so several choices are encoded in turns."""
    if isinstance(completion, list) or len(completion.get("choices", ())) <= 1:
        return JsonResponse(completion)
    choices = []
    for choice in completion.pop("choices"):
        choices.append(_to_json(choice).encode())
        await asyncio.sleep(0)
    head = _to_json(completion).encode().removesuffix(b"}")
    return Response(b'%b,"choices":[%b]}' % (head, b",".join(choices)), media_type="application/json")


def error_response(error: Exception, route: str = "") -> Response:
    if isinstance(error, HTTPException):  # the router's 404 and 405
        described = describe(RequestError(error.detail))._replace(status=error.status_code)
        headers = error.headers
    else:
        described = describe(error)
        headers = _ERROR_HEADERS.get(described.body["error"]["code"])
    return JsonResponse(body_for(route, described), described.status, headers)


async def read_body(request: Request) -> bytearray:
    too_large = f"the request body is over the limit of {MAX_BODY_BYTES} bytes"
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > MAX_BODY_BYTES:
        raise BodyTooLargeError(too_large)
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > MAX_BODY_BYTES:
            raise BodyTooLargeError(too_large)
    return raw


class EventStream(Response):
    """Server-sent events. `on_close` is called however the stream ends, even if it never began.

    `named` events go by their `type`, and nothing is added to them: neither an error nor [DONE].
    """

    def __init__(
        self,
        events: AsyncGenerator[dict[str, Any], None],
        on_close: Callable[[], None],
        named: bool = False,
        done: bool = True,
    ) -> None:
        self._events = events
        self._named = named
        self._end = b"data: [DONE]\n\n" if done and not named else b""
        self._on_close = on_close
        self.status_code = 200
        self.background = None
        self.media_type = "text/event-stream"
        # The second header stops nginx from holding events back.
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await unless_disconnected(receive, self._send_events(send))
        except ClientDisconnect:
            pass
        finally:
            self._on_close()

    async def _send_events(self, send: Send) -> None:
        def send_event(event: Mapping[str, Any]) -> Awaitable[None]:
            name = b"event: %b\n" % event["type"].encode() if self._named else b""
            body = b"%bdata: %b\n\n" % (name, _event_json(event))
            return send({"type": "http.response.body", "body": body, "more_body": True})

        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        try:
            async with aclosing(self._events) as events:
                async for event in events:
                    await send_event(event)
        except Exception as error:  # the status has been sent, so the error must be an event
            if not isinstance(error, SangamError):
                logger.exception("A stream failed")
            if not self._named:
                await send_event(describe(error).body)
        await send({"type": "http.response.body", "body": self._end, "more_body": False})
