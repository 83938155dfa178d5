"""A worker's end of the control plane. Threads do the I/O, so that no step waits for the server."""

import os
import queue
import socket
import threading
import time
from collections.abc import Callable, Sequence

from sangam.cluster.launch import WorkerOptions
from sangam.cluster.members import CODEC
from sangam.cluster.messages import PROTOCOL, Failed, Heartbeat, Hello, Refused, Welcome, heartbeat_interval
from sangam.cluster.process import exit_now
from sangam.cluster.wire import Channel
from sangam.core.errors import ConfigError

_CONNECT_TIMEOUT = 10.0
_READER_GRACE = 2.0


class Uplink:
    """A worker's connection to the front process: commands come in, and reports and heartbeats go out."""

    def __init__(self, options: WorkerOptions, token: str) -> None:
        """Join the server. From here on, losing it ends this process."""
        self.heartbeat: Callable[[], Heartbeat] = lambda: Heartbeat(0, False, 0)
        self.on_message: Callable[[object], None] = lambda _: None
        self.received = 0  # messages that `on_message` has returned from
        self._launched = options.launch is not None
        self._failed = False
        self._outbox: queue.SimpleQueue[Sequence[object] | threading.Event] = queue.SimpleQueue()
        address = f"{options.host}:{options.port}"
        try:
            connection = socket.create_connection((options.host, options.port), _CONNECT_TIMEOUT)
            self._channel = Channel(connection, CODEC)
            hello = Hello(PROTOCOL, token, options.role, socket.gethostname(), os.getpid(), options.launch)
            self._channel.send([hello])
            answer = self._channel.receive()
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot join {address}, which must be a --cluster-port: {error}") from None
        if not isinstance(answer, Welcome):
            reason = answer.reason if isinstance(answer, Refused) else "it gave no reason"
            raise ConfigError(f"the server at {address} refused this worker: {reason}")
        self.welcome = answer
        self.local_host = self._channel.local_host
        self._channel.fail_when_cut(2 * answer.settings.worker_timeout)
        threading.Thread(target=self._read, name="sangam-reader", daemon=True).start()
        threading.Thread(target=self._write, name="sangam-writer", daemon=True).start()

    def send(self, messages: Sequence[object]) -> None:
        """Safe in any thread, and in a signal handler."""
        self._outbox.put(messages)

    def fail(self, failed: Failed) -> None:
        """Say why this worker cannot start. The caller then ends the process."""
        self._failed = True
        self.send([failed])
        written = threading.Event()
        self._outbox.put(written)
        written.wait(_CONNECT_TIMEOUT)

    def _read(self) -> None:
        try:
            while not isinstance(message := self._channel.receive(), Refused):
                self.on_message(message)
                self.received += 1
        except OSError as error:
            self._lose_server(error)
        else:
            exit_now(1, f"sangam: error: the server refused this worker: {message.reason}\n")

    def _write(self) -> None:
        interval = heartbeat_interval(self.welcome.settings.worker_timeout)
        due = 0.0
        try:
            while True:
                if time.monotonic() >= due:
                    self._channel.send([self.heartbeat()])
                    due = time.monotonic() + interval
                try:
                    item = self._outbox.get(timeout=max(due - time.monotonic(), 0))
                except queue.Empty:
                    continue
                if isinstance(item, threading.Event):
                    item.set()
                else:
                    self._channel.send(item)
        except OSError as error:
            self._channel.interrupt()
            time.sleep(_READER_GRACE)  # unless it is stuck, the reader reports this, after any refusal
            self._lose_server(error)

    def _lose_server(self, error: OSError) -> None:
        if not self._failed:
            exit_now(1, "" if self._launched else f"sangam: error: lost the server: {error}\n")
