"""The front process's end of the control plane: who is in the cluster, and whether they are alive."""

import asyncio
import contextlib
import hmac
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from sangam.cluster import messages
from sangam.cluster.grammars import SentGrammars
from sangam.cluster.messages import (
    LOADING_SILENCE_S,
    PROTOCOL,
    Failed,
    Heartbeat,
    Hello,
    Loading,
    Peer,
    Ping,
    Ready,
    Refused,
    Welcome,
)
from sangam.cluster.weights import messages as rpc_messages
from sangam.cluster.wire import MAX_FIRST_FRAME, Codec, is_loopback, is_wildcard, listen, read_frame
from sangam.core import messages as routing_messages
from sangam.core.errors import ConfigError
from sangam.core.layout import Role

logger = logging.getLogger(__name__)

# A stale worker has loaded, but lacks the weights of the latest update.
WorkerState = Literal["starting", "stale", "ready", "draining", "dead"]

CODEC = Codec(messages, routing_messages, rpc_messages)
_HELLO_TIMEOUT = 10.0
_EXIT_STATUS_TIMEOUT = 5.0
_GPU_STEP_TIMEOUT = 60.0
_CPU_STEP_TIMEOUT = 1800.0


@dataclass(eq=False)
class Member:
    """The front process's record of one worker process. A restarted worker is a new member."""

    id: int
    role: Role
    launched: bool
    state: WorkerState = "starting"
    host: str | None = None
    pid: int | None = None
    ready: Ready | None = None
    free_pages: int = 0
    free_window_pages: int = 0
    token_budget: int | None = None
    steps: int = 0
    received: int = 0
    compiling_s: float = 0.0
    heard_at: float = field(default_factory=time.monotonic)
    stepped_at: float = field(default_factory=time.monotonic)
    read_at: float = field(default_factory=time.monotonic)  # when `received` last rose
    unread_s: float = 0.0  # from then to its latest heartbeat
    ready_at: float | None = None
    died_at: float | None = None
    cause_of_death: str = ""
    dead: asyncio.Event = field(default_factory=asyncio.Event)
    writer: asyncio.StreamWriter | None = None
    _outbox: list[object] = field(default_factory=list)
    _grammars: SentGrammars = field(default_factory=SentGrammars)

    def send(self, message: object) -> None:
        """Messages of one turn of the event loop go in one frame."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self.flush)
        self._outbox.append(message)

    def flush(self) -> None:
        outbox, self._outbox = self._outbox, []
        if self.writer is None or self.writer.is_closing():
            return
        try:
            outbox = [short for message in outbox for short in self._grammars.shorten(message)]
            for start in range(0, len(outbox), 32):  # so that the worker can begin on the first ones
                self.writer.write(CODEC.encode(outbox[start : start + 32]))
        except Exception:  # its requests would wait for ever for the commands that were lost
            logger.exception("Commands could not be sent to worker %d", self.id)
            self.writer.transport.abort()

    def as_peer_of(self, other: "Member") -> Peer:
        """A worker that listens on every address is given out under one that `other` can reach."""
        assert self.ready is not None and self.writer is not None and other.writer is not None
        host = self.ready.kv_host
        if is_wildcard(host):
            host = self.writer.get_extra_info("peername")[0]
            if is_loopback(host):  # it shares the server's host, and so its address
                host = other.writer.get_extra_info("sockname")[0]
        return Peer(self.id, host, self.ready.kv_ports)

    def describe(self) -> dict[str, object]:
        serving = self.ready is not None and self.state != "dead"
        sliding = self.ready.capacity.sliding if self.ready and serving else None
        return {
            "id": self.id,
            "role": self.role,
            "state": self.state,
            "host": self.host,
            "pid": self.pid,
            "pids": self.ready.pids if self.ready else [self.pid] if self.pid else [],
            "device": self.ready.device if self.ready else None,
            "free_pages": self.free_pages if serving else 0,
            "total_pages": self.ready.capacity.pages if self.ready and serving else 0,
            "free_window_pages": self.free_window_pages if sliding else 0,
            "total_window_pages": sliding.pages if sliding else 0,
            "token_budget": self.token_budget,
            "steps": self.steps,
        }


class Members:
    """Accepts workers' connections, reads their messages, and removes those that die or hang."""

    def __init__(
        self,
        token: str,
        welcome: Welcome,
        on_message: Callable[[Member, object], None],
        on_death: Callable[[Member], None],
        on_task_end: Callable[[asyncio.Task[None]], None],
    ) -> None:
        self.by_id: dict[int, Member] = {}
        self.welcome = welcome
        self.open_to_joins = False
        self._token = token
        self._on_message = on_message
        self._on_death = on_death
        self._on_task_end = on_task_end
        self._ids = itertools.count()
        self._server: asyncio.Server | None = None
        self._connections: dict[asyncio.Task[None], asyncio.StreamWriter] = {}

    async def listen(self, host: str, port: int) -> int:
        try:
            listener = listen(host, port)
        except (OSError, ValueError, TypeError) as error:
            raise ConfigError(
                f"cannot listen on --cluster-host {host} --cluster-port {port}: {error}"
            ) from None
        self._server = await asyncio.start_server(self._accept, sock=listener, limit=2**20)
        return int(listener.getsockname()[1])

    def add(self, role: Role, launched: bool) -> Member:
        member = Member(next(self._ids), role, launched)
        self.by_id[member.id] = member
        return member

    def remove(self, member: Member, cause: str) -> None:
        """Declare a member dead. Whatever it says from now on is ignored."""
        if member.state == "dead":
            return
        member.state, member.cause_of_death, member.died_at = "dead", cause, time.monotonic()
        member.dead.set()
        if member.writer is not None:
            member.flush()
            member.writer.transport.abort()
        self._on_death(member)

    def remove_unresponsive(self, worker_timeout: float, step_timeout: float | None) -> None:
        now = time.monotonic()
        for member in list(self.by_id.values()):
            if member.writer is None:
                continue
            silence = worker_timeout if member.ready else max(worker_timeout, LOADING_SILENCE_S)
            on_cpu = member.ready is None or member.ready.device == "cpu"
            longest_step = step_timeout or (_CPU_STEP_TIMEOUT if on_cpu else _GPU_STEP_TIMEOUT)
            if now - member.heard_at > silence:
                self.remove(member, f"sent no heartbeat for {silence:g} s")
            elif member.ready is None:
                continue
            elif member.unread_s > worker_timeout:
                self.remove(member, f"read no commands for {worker_timeout:g} s")
            elif member.heard_at - member.stepped_at > longest_step:
                self.remove(member, f"was stuck in one step for {longest_step:g} s")
            elif member.compiling_s > longest_step + worker_timeout:
                self.remove(member, f"was stuck in one grammar for {longest_step + worker_timeout:g} s")
            else:
                member.send(Ping())

    def excuse_silence(self) -> None:
        """Restart every worker's timeouts, after a stall of this process."""
        for member in self.by_id.values():
            member.heard_at = member.stepped_at = member.read_at = time.monotonic()
            member.unread_s = 0.0

    async def close(self) -> None:
        if self._server is not None:
            self._server.close()
        for member in self.by_id.values():
            member.dead.set()
        for writer in self._connections.values():
            writer.transport.abort()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve(reader, writer))
        self._connections[task] = writer
        task.add_done_callback(self._connections.pop)
        task.add_done_callback(self._on_task_end)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        member = None
        cause = "closed its connection"
        try:
            first = await asyncio.wait_for(read_frame(reader, CODEC, MAX_FIRST_FRAME), _HELLO_TIMEOUT)
            member = self._handshake(first[0] if first else None, writer)
            while member is not None and member.state != "dead":
                frame = await read_frame(reader, CODEC)
                member.heard_at = time.monotonic()
                for message in frame:
                    self._receive(member, message)
        except OSError:
            if member is not None and member.launched and member.ready is None:
                # It holds no requests, so there is time for its exit status, which says more.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(member.dead.wait(), _EXIT_STATUS_TIMEOUT)
        except Exception as error:
            logger.exception("A worker's message could not be handled")
            cause = f"sent a message that could not be handled ({error!r})"
        finally:
            writer.close()
            if member is not None:
                self.remove(member, cause)

    def _handshake(self, hello: object, writer: asyncio.StreamWriter) -> Member | None:
        if not isinstance(hello, Hello):
            return None
        if reason := self._why_refused(hello):
            logger.warning("Refused a worker from %s: %s.", writer.get_extra_info("peername")[0], reason)
            writer.write(CODEC.encode([Refused(reason)]))
            return None
        member = self.add(hello.role, launched=False) if hello.launch is None else self.by_id[hello.launch]
        member.host, member.pid, member.writer = hello.host, hello.pid, writer
        member.heard_at = time.monotonic()
        member.send(self.welcome)
        return member

    def _why_refused(self, hello: Hello) -> str | None:
        if not hmac.compare_digest(hello.token.encode(), self._token.encode()):
            return "its cluster token is wrong, or the server has no --cluster-token"
        if hello.protocol != PROTOCOL:
            return f"it speaks protocol version {hello.protocol}, and the server {PROTOCOL}"
        if hello.launch is None:
            return None if self.open_to_joins else "the server is still starting"
        expected = self.by_id.get(hello.launch)
        if expected is None or expected.state == "dead" or expected.writer is not None:
            return "the server no longer expects it"
        return None

    def _receive(self, member: Member, message: object) -> None:
        if member.state == "dead":
            return
        match message:
            case routing_messages.Passed():  # first, since nearly all are
                self._on_message(member, message)
            case Heartbeat(steps, busy, free_pages, received, compiling_s):
                if steps != member.steps or not busy:
                    member.stepped_at = member.heard_at
                if received > member.received:
                    member.received, member.read_at = received, member.heard_at
                member.unread_s = member.heard_at - member.read_at if member.ready else 0.0
                member.steps, member.free_pages, member.compiling_s = steps, free_pages, compiling_s
                member.free_window_pages = message.free_window_pages
                self._on_message(member, message)
            case Loading(progress):
                logger.info("Worker %d: %s", member.id, progress)
            case Failed(reason):
                self.remove(member, f"{'failed' if member.ready else 'could not start'}: {reason}")
            case _:
                self._on_message(member, message)
