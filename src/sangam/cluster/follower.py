"""The process of a rank other than 0. It runs rank 0's steps on its own part of the model."""

import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from sangam.cluster.launch import die_with
from sangam.cluster.logs import log_as
from sangam.cluster.messages import Failed, heartbeat_interval
from sangam.cluster.process import cause_of_failure, exit_now, guard_process, tune_for_steps
from sangam.cluster.rank import Rank, RankSetup, import_torch
from sangam.cluster.weights.messages import Rpc
from sangam.core.step import Step

_LOADING_BEAT_S = 0.5


class _Follower:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._sending = threading.Lock()
        self._work: queue.SimpleQueue[tuple[Step, Callable[[int], None] | None] | Rpc] = queue.SimpleQueue()

    def run(self) -> None:
        loaded = threading.Event()
        threading.Thread(target=self._beat_until, args=(loaded,), daemon=True).start()
        import_torch()
        setup: RankSetup = self._pipe.recv()
        log_as(f"Rank {setup.rank}", setup.options.log_level)
        rank = Rank(setup, self._send, self.fail)
        tune_for_steps()
        self._send(rank.ready())
        loaded.set()
        interval = heartbeat_interval(setup.settings.worker_timeout)
        threading.Thread(target=self._read_calls, args=(rank, interval), daemon=True).start()
        while True:
            if isinstance(work := self._work.get(), tuple):
                rank.runner.launch(*work)
            else:
                self._send(rank.rpc_handler.do(work))

    def fail(self, reason: str) -> None:
        """Rank 0 then ends the whole worker. Exiting first would give it a second, vaguer cause."""
        self._send(Failed(reason))
        threading.Event().wait()

    def _beat_until(self, loaded: threading.Event) -> None:
        """A large model takes longer to download or to load than rank 0 waits for a silent rank."""
        while not loaded.wait(_LOADING_BEAT_S):
            self._send(None)

    def _read_calls(self, rank: Rank, interval: float) -> None:
        """Takes rank 0's calls in order. The heartbeat comes from here, to prove that they are being read."""
        after_kv, due = None, 0.0
        while True:
            if (now := time.monotonic()) >= due:
                self._send(None)
                due = now + interval
            if not self._pipe.poll(due - now):
                continue
            try:
                name, *arguments = self._pipe.recv()
            except (EOFError, OSError):
                exit_now(1)
            if name == "launch":
                self._work.put((arguments[0], after_kv))
                after_kv = None
            elif name == "do":
                self._work.put(arguments[0])
            elif name == "offer":
                after_kv = rank.transfers.offer(*arguments)
                self._send("offered")
            else:
                getattr(rank.transfers, name)(*arguments)

    def _send(self, message: object) -> None:
        with self._sending:
            try:
                self._pipe.send(message)
            except OSError:
                exit_now(1)


def _main() -> None:
    pipe, parent = map(int, sys.argv[1:])
    die_with(parent)
    guard_process()
    # systemd and Slurm signal every process. The worker drains as one, and its ranks work until then.
    # SIGINT is passed on as SIGTERM, since rank 0 would take a second one as the order to end at once.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os.kill(parent, signal.SIGTERM))
    follower = _Follower(Connection(pipe))
    try:
        follower.run()
    except Exception as error:
        follower.fail(cause_of_failure(error))


if __name__ == "__main__":
    _main()
