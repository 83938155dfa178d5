"""uvicorn's HTTP protocol with its parser in C, made to keep to limits.

By itself it waits for a request for ever, reads headers of any size and any number of pipelined requests, and
loses the body of a request that offers an upgrade, as Java's client and `curl --http2` do.
"""

import asyncio
import re
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sangam.server.connections import ConnectionLimits, Refusal
from sangam.server.root_path import route_of

MAX_HEAD_BYTES = 2**16  # from the request line through the blank line
MAX_BLANK_LINES = 2**16  # in a chunked body, where each costs a call of the parser

_LONG_HEAD = Refusal(
    400, "headers_too_large", f"the request's headers are over the limit of {MAX_HEAD_BYTES} bytes"
)
_MANY_BLANK_LINES = Refusal(
    400, "too_many_blank_lines", f"the request's chunked body has over {MAX_BLANK_LINES} blank lines"
)
_BYTES_FOR_A_HEADER = 128  # what its Python objects take, besides its text
_BLANK_LINE = b"\r\n\r\n"
_UPGRADE = re.compile(rb"(\nupgrade):", re.IGNORECASE)
_TAIL_BYTES = len(b"\nupgrade")


class FastHttp(HttpToolsProtocol):
    """One client's connection.

    The parser gets one part of one request at a time, so that each byte is counted where it belongs.
    """

    answering = False  # a whole request has arrived, and its response has not ended
    _unparsed = b""  # pipelined requests, which wait for that response
    _begun = False  # some of a request has arrived
    _reading_body = False
    _body_left = 0  # by Content-Length
    _head_bytes = 0  # parsed since the last whole head or piece of a body, so trailers count too
    _blank_lines = 0  # in the body
    _tail = b""  # the last bytes parsed, in case a read ended within a blank line or a header's name

    def __init__(self, limits: ConnectionLimits, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits = limits

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._limits.expect(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._limits.forget(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        start = 0
        while start < len(data) and not (self.answering or self.transport.is_closing()):
            end = start + self._body_left if self._body_left else self._end_of_blank_line(data, start)
            self._parse(data[start:end])
            start = end
        if self.answering and start < len(data):
            self._unparsed += data[start:]
            if len(self._unparsed) > MAX_HEAD_BYTES:  # until then, reading shows whether the client has left
                self.flow.pause_reading()

    def on_headers_complete(self) -> None:
        self._head_bytes, self._tail, self._reading_body = 0, b"", True
        self._body_left = int(dict(self.headers).get(b"content-length", 0))
        self._blank_lines = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes, self._body_left = 0, max(self._body_left - len(body), 0)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes, self._body_left, self._tail = 0, 0, b""
        self._begun = self._reading_body = False
        self._limits.forget(self)
        self.answering = not self.cycle.response_complete
        if not self.answering:  # it was refused early, so uvicorn's timer for idle connections is not running
            self._limits.expect(self)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self.answering = False
        if self._unparsed:
            waiting, self._unparsed = self._unparsed, b""
            self.data_received(waiting)

    def refuse(self, refusal: Refusal) -> None:
        """Close the connection, and say why if a request is waiting for a response."""
        if self.transport.is_closing():
            return
        if self._begun and not (self._reading_body and self.cycle.response_started):
            self.transport.write(
                refusal.response(route_of(cast(Any, self.scope)) if self._reading_body else "")
            )
            if self._reading_body:
                self.scope["state"]["refusal"] = refusal  # for the request log
                self.cycle.disconnected = True
        self.transport.close()

    def _end_of_blank_line(self, data: bytes, start: int) -> int:
        """Both a head and a chunked body end with one."""
        if before := self._tail[-3:]:
            found = (before + data[start : start + 3]).find(_BLANK_LINE)
            if found >= 0:
                return start + found + len(_BLANK_LINE) - len(before)
        found = data.find(_BLANK_LINE, start)
        return found + len(_BLANK_LINE) if found >= 0 else len(data)

    def _parse(self, part: bytes) -> None:
        self._begun, size = True, len(part)
        self._head_bytes += size
        if not self._body_left:
            parsed, text = len(self._tail), self._tail + part
            self._tail = text[-_TAIL_BYTES:]
            if not self._reading_body:
                if self._head_bytes > MAX_HEAD_BYTES:
                    return self._limits.drop(self, _LONG_HEAD)
                part = _UPGRADE.sub(rb"\1-ignored:", text)[parsed:]  # a server is free to ignore the offer
                size += _BYTES_FOR_A_HEADER * part.count(b"\n")
            elif text.endswith(_BLANK_LINE):
                self._blank_lines += 1
                if self._blank_lines > MAX_BLANK_LINES:
                    return self._limits.drop(self, _MANY_BLANK_LINES)
        super().data_received(part)
        if self._head_bytes > MAX_HEAD_BYTES:
            self._limits.drop(self, _LONG_HEAD)
        elif self._begun and not self.transport.is_closing():
            discarded = self._reading_body and self.cycle.response_complete
            self._limits.expect(self, 0 if discarded else size)
