"""Limits on clients' connections: their number, how long a request may take to arrive, and its memory."""

import contextlib
import json
import logging
import math
import resource
import socket
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NamedTuple, Protocol

from sangam.protocol.errors import ErrorResponse, body_for, error_body

logger = logging.getLogger(__name__)

# What unfinished requests may hold in all before stalled ones are dropped, and before any are.
MAX_STALLED_BYTES, MAX_UNFINISHED_BYTES = 64 * 2**20, 256 * 2**20
STALL_S = 2  # an upload that has sent nothing for this long has stalled
SPARE_FILES = 64  # for restarting workers, compiling grammars and reopening logs
_REFUSALS_AT_ONCE = 64
_WARNING_INTERVAL_S = 60


class Refusal(NamedTuple):
    """An error that closes a connection. It bypasses the routes, since its request may have none yet."""

    status: int
    code: str
    message: str

    def response(self, route: str = "") -> bytes:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = ErrorResponse(self.status, error_body(self.message, kind, code=self.code))
        body = json.dumps(body_for(route, error))
        retry = "retry-after: 1\r\n" if self.status == HTTPStatus.SERVICE_UNAVAILABLE else ""
        return (
            f"HTTP/1.1 {self.status} {HTTPStatus(self.status).phrase}\r\nconnection: close\r\n{retry}"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}"
        ).encode()


_TOO_MANY = Refusal(503, "too_many_connections", "the server is at its limit of connections (ulimit -n)")
_NO_ROOM = Refusal(503, "too_many_uploads", "unfinished uploads hold too much of the server's memory")
REFUSAL_CODES = (_TOO_MANY.code, _NO_ROOM.code, "read_timeout", "headers_too_large", "too_many_blank_lines")


class Connection(Protocol):
    def refuse(self, refusal: Refusal) -> None: ...


@dataclass(slots=True)
class _Unfinished:
    began: float
    heard_at: float
    size: int = 0


class ConnectionLimits:
    """Tracks the connections that owe a request, and drops those that take too long or too much memory."""

    def __init__(self, read_timeout: float) -> None:
        self.read_timeout = read_timeout
        self.refused: Counter[str] = Counter()  # by code
        self._unfinished: OrderedDict[Connection, _Unfinished] = OrderedDict()  # oldest first
        self._bytes = 0
        self._warned_at = -math.inf

    def expect(self, connection: Connection, size: int = 0) -> None:
        """Start a connection's deadline, unless it is running, and count `size` more bytes of its request."""
        now = time.monotonic()
        if (request := self._unfinished.get(connection)) is None:
            request = self._unfinished[connection] = _Unfinished(now, now)
        request.heard_at = now
        request.size += size
        self._bytes += size

    def forget(self, connection: Connection) -> None:
        if request := self._unfinished.pop(connection, None):
            self._bytes -= request.size

    def drop(self, connection: Connection, refusal: Refusal) -> None:
        self.refused[refusal.code] += 1
        self.forget(connection)
        connection.refuse(refusal)

    def enforce(self) -> None:
        """Call this several times a second."""
        now = time.monotonic()
        while self._unfinished:
            connection, request = next(iter(self._unfinished.items()))
            if now - request.began < self.read_timeout:
                break
            message = f"the request did not arrive whole within {self.read_timeout:g} s (--read-timeout)"
            self.drop(connection, Refusal(408, "read_timeout", message))
        if self._bytes > MAX_STALLED_BYTES:
            self._make_room(now)

    def _make_room(self, now: float) -> None:
        """Uploads go in order of size times silence, which spares small ones and those that keep sending."""
        uploads = sorted(self._unfinished.items(), key=lambda item: item[1].size * (item[1].heard_at - now))
        for connection, request in uploads:
            stalled = now - request.heard_at > STALL_S
            if self._bytes <= (MAX_STALLED_BYTES if stalled else MAX_UNFINISHED_BYTES):
                return
            self.drop(connection, _NO_ROOM)

    def turn_away(self, client: socket.socket, open_files: int) -> None:
        self.refused[_TOO_MANY.code] += 1
        now = time.monotonic()
        if now - self._warned_at > _WARNING_INTERVAL_S:
            self._warned_at = now
            logger.warning(
                "Refusing new connections, near the limit of %d open files (ulimit -n)", open_files
            )
        with client, contextlib.suppress(OSError):
            client.send(_TOO_MANY.response(), socket.MSG_DONTWAIT)
            client.recv(2**16, socket.MSG_DONTWAIT)  # closing with data unread would reset the connection


class Listener(socket.socket):
    """A listening socket that keeps the last `SPARE_FILES` file descriptors from its clients.

    The system always gives out the lowest free descriptor, so nothing needs counting.
    """

    limits: ConnectionLimits
    _failed_at = -math.inf

    def accept(self) -> tuple[socket.socket, Any]:
        open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = open_files - min(SPARE_FILES, open_files // 2) if open_files > 0 else math.inf
        for _ in range(_REFUSALS_AT_ONCE):
            client, address = self._accept_next()
            if client.fileno() < most:
                return client, address
            self.limits.turn_away(client, open_files)
        raise BlockingIOError

    def _accept_next(self) -> tuple[socket.socket, Any]:
        """If files run out anyway, asyncio pauses for a second, but first logs thousands of further tries."""
        try:
            return super().accept()
        except (BlockingIOError, ConnectionError):
            raise
        except OSError:
            if time.monotonic() - self._failed_at < 0.5:
                raise BlockingIOError from None
            self._failed_at = time.monotonic()
            raise
