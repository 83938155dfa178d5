"""Gives every response an id, and tells the metrics and the request log how each request ended."""

import logging
import re
import secrets
import time
from collections.abc import Collection

import msgspec
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sangam.cluster.spool import Spool
from sangam.protocol.errors import is_anthropic
from sangam.protocol.formats import FORMATS
from sangam.protocol.likelihood import LIKELIHOOD
from sangam.server.metrics import Metrics
from sangam.server.records import CLIENT_LEFT, Record
from sangam.server.root_path import route_of

logger = logging.getLogger(__name__)

# Nothing that means something to a header, a terminal, a page or a spreadsheet.
_SANE_ID = re.compile(rb"[A-Za-z0-9][A-Za-z0-9_.:/+=@-]{0,127}")
# W3C Trace Context: version, trace, parent and flags. Version ff, and ids of zeros, are invalid.
_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_RECORDED = frozenset((*FORMATS, LIKELIHOOD))
_USUAL_STATUSES = (200, 400, 429, CLIENT_LEFT, 500, 503, 504)

_encode = msgspec.json.Encoder().encode


class TrackRequests:
    """The outermost middleware, which sees every response. A path that is not in `routes` counts as other."""

    def __init__(self, app: ASGIApp, routes: Collection[str], metrics: Metrics, log: Spool | None) -> None:
        self._app = app
        self._routes = frozenset(routes)
        self._metrics = metrics
        self._log = log
        for route in _RECORDED:
            for status in _USUAL_STATUSES:
                metrics.expect(route, status)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived, unix_time = time.monotonic(), time.time()
        request_id = _header(scope, b"x-request-id", _SANE_ID) or f"req_{secrets.token_hex(16)}"
        status = CLIENT_LEFT
        state, path = scope.setdefault("state", {}), route_of(scope)
        names = (b"x-request-id", b"request-id") if is_anthropic(path) else (b"x-request-id",)
        id_headers = [(name, request_id.encode()) for name in names]

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), *id_headers]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            error.add_note(f"The request's id is {request_id}")
            raise
        finally:
            route, latency = path if path in self._routes else "other", round(time.monotonic() - arrived, 6)
            cause = state.pop("error", None)  # its traceback would keep the request's body in memory
            if refusal := state.get("refusal"):
                status = refusal.status
            if route in _RECORDED and scope["method"] == "POST":
                record = Record(id=request_id, time=unix_time, route=route, status=status, latency_s=latency)
                if answer := state.get("answer"):
                    record.add(answer, arrived)
                elif scored := state.get("scored"):
                    record.add_scored(scored)
                if refusal:
                    record.code = refusal.code
                elif cause:
                    record.add_error(cause)
                status = record.status
                self._metrics.observe(record)
                if self._log:
                    record.traceparent = _header(scope, b"traceparent", _TRACEPARENT)
                    self._log.write(_encode(record) + b"\n")
            self._metrics.count(route, status)
            logger.debug("%s %s: %d in %.3f s (%s)", scope["method"], route, status, latency, request_id)


def _header(scope: Scope, wanted: bytes, form: re.Pattern[bytes]) -> str | None:
    for name, value in scope["headers"]:
        if name == wanted and form.fullmatch(value):
            return str(value.decode())
    return None
