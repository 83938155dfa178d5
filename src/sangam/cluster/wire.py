"""Typed messages over TCP: a 4-byte length, then a MessagePack list of [type name, fields].

Only the listed dataclasses are ever built from what arrives, with every field's type checked.
"""

import asyncio
import contextlib
import ipaddress
import math
import socket
import struct
from collections import deque
from collections.abc import Sequence
from dataclasses import is_dataclass
from types import ModuleType

import msgspec

from sangam.core.errors import ConfigError

MAX_FRAME = 2**26
MAX_FIRST_FRAME = 2**12  # from a peer that has not yet shown the token
_LENGTH = struct.Struct("!I")


class ProtocolError(ConnectionError):
    """The peer sent something other than our messages."""


class Codec:
    """Encodes dataclasses as frames, and decodes them."""

    def __init__(self, *modules: ModuleType) -> None:
        """Accept the dataclasses that these modules define."""
        self._frames = msgspec.msgpack.Decoder(list[tuple[str, msgspec.Raw]])
        self._decoders = {
            name: msgspec.msgpack.Decoder(kind)
            for module in modules
            for name, kind in vars(module).items()
            if is_dataclass(kind) and kind.__module__ == module.__name__
        }

    def encode(self, messages: Sequence[object]) -> bytes:
        """One frame, or several if one would be over the limit."""
        body = msgspec.msgpack.encode([(type(message).__name__, message) for message in messages])
        if len(body) <= MAX_FRAME:
            return _LENGTH.pack(len(body)) + body
        if not (half := len(messages) // 2):
            raise ValueError(f"a {type(messages[0]).__name__} of {len(body)} bytes does not fit in a frame")
        return self.encode(messages[:half]) + self.encode(messages[half:])

    def decode(self, body: bytes | bytearray) -> list[object]:
        try:
            return [self._decoders[name].decode(fields) for name, fields in self._frames.decode(body)]
        except (msgspec.DecodeError, KeyError, ValueError, RecursionError) as error:
            raise ProtocolError(f"an unreadable message arrived: {error}") from None


def _body_length(header: bytes | bytearray, limit: int) -> int:
    length: int = _LENGTH.unpack(header)[0]
    if length > limit:
        raise ProtocolError("the peer does not speak Sangam's cluster protocol")
    return length


async def read_frame(reader: asyncio.StreamReader, codec: Codec, limit: int = MAX_FRAME) -> list[object]:
    try:
        return codec.decode(
            await reader.readexactly(_body_length(await reader.readexactly(_LENGTH.size), limit))
        )
    except asyncio.IncompleteReadError:
        raise ConnectionError("the connection closed") from None


class Channel:
    """A blocking connection. One thread may send while another receives."""

    def __init__(self, connection: socket.socket, codec: Codec) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.local_host: str = connection.getsockname()[0]
        self._codec = codec
        self._received: deque[object] = deque()

    def send(self, messages: Sequence[object]) -> None:
        self.socket.sendall(self._codec.encode(messages))

    def receive(self, limit: int = MAX_FRAME) -> object:
        while not self._received:
            self._received += self._codec.decode(self._read(_body_length(self._read(_LENGTH.size), limit)))
        return self._received.popleft()

    def fail_when_cut(self, patience: float) -> None:
        """Wait for ever for a peer that is quiet, but not for a host that acknowledges nothing."""
        self.socket.settimeout(None)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            interval = min(math.ceil(patience / 4), 60)
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * patience))

    def interrupt(self) -> None:
        """Make every present and later call fail, in whichever thread."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (chunk := self.socket.recv(size - len(data))):
                raise ConnectionError("the connection closed")
            data += chunk
        return data


def listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536):
        raise ConfigError(f"--join must be HOST:PORT, not {text!r}")
    return host.strip("[]"), int(port)
