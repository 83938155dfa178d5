"""Rank 0's side of tensor parallelism: it starts the worker's other ranks, and has them do as it does.

Rank 0 is the worker's own process. The others, its *followers*, are its children on the same host.
"""

import multiprocessing
import os
import pickle
import queue
import subprocess
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sangam.cluster.launch import how_it_ended, python_module
from sangam.cluster.messages import LOADING_SILENCE_S, Failed, Linked
from sangam.cluster.rank import Rank, RankReady
from sangam.cluster.weights.messages import Rpc, RpcResult
from sangam.core.messages import Fetched
from sangam.core.step import KVTransfer, NewSequence, Step

if TYPE_CHECKING:  # followers are started before torch is imported, so that all import it at once
    from sangam.engine.runner import PendingResult


class Follower:
    """The process of one rank, and the private pipe to it, over which pickles travel."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self._pipe, theirs = multiprocessing.Pipe()
        self._sending = threading.Lock()
        with theirs:
            command, environment = python_module("sangam.cluster.follower", theirs.fileno(), os.getpid())
            self.process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def send(self, pickled: bytes) -> None:
        with self._sending:
            try:
                self._pipe.send_bytes(pickled)
            except OSError:  # it has died, which `watch` is about to report
                threading.Event().wait()

    def watch(self, timeout: float, receive: Callable[[object], None]) -> str:
        """Pass its messages on until it dies, hangs or fails, and then say which."""
        silence = max(timeout, LOADING_SILENCE_S)
        try:
            # In two waits, since one of them may span a time in which the whole worker was stopped.
            while self._pipe.poll(silence / 2) or self._pipe.poll(silence / 2):
                message = self._pipe.recv()
                if isinstance(message, Failed):
                    return f"rank {self.rank}: {message.reason}"
                if isinstance(message, RankReady):
                    silence = timeout
                if message is not None:  # which is its heartbeat
                    receive(message)
        except (EOFError, OSError):
            return f"rank {self.rank} {how_it_ended(self.process.wait())}"
        return f"rank {self.rank} sent no heartbeat for {silence:g} s"


class Ranks:
    """All the ranks of a worker, as the one runner and the one transfer endpoint that its loop needs."""

    own: Rank  # set once rank 0 has loaded

    def __init__(
        self, size: int, timeout: float, report: Callable[[object], None], fail: Callable[[str], object]
    ) -> None:
        """Start the followers. `fail` is told of the first to die or hang, and must end this process."""
        self.followers = [Follower(rank) for rank in range(1, size)]
        self._report = report
        self._ready: dict[int, RankReady] = {}
        self._answers = threading.Semaphore(0)  # counts the followers' `RankReady` and "offered"
        self._fetching: dict[tuple[int, int], int] = {}  # by request and attempt: ranks still at it
        self._rpc_results: queue.SimpleQueue[RpcResult] = queue.SimpleQueue()
        self._lock = threading.Lock()

        def watch(follower: Follower) -> None:
            fail(follower.watch(timeout, lambda message: self.receive(message, follower.rank)))

        for follower in self.followers:
            threading.Thread(target=watch, args=(follower,), daemon=True).start()

    def wait_until_ready(self) -> list[RankReady]:
        """What each rank, from 0 on, says of itself."""
        self._wait_for_answers()
        return [self.own.ready(), *(self._ready[follower.rank] for follower in self.followers)]

    def launch(self, step: Step, after_kv: Callable[[int], None] | None = None) -> "PendingResult":
        if self.followers:
            self._tell("launch", step._replace(new_sequences=list(map(_for_followers, step.new_sequences))))
        return self.own.runner.launch(step, after_kv)

    def do(self, rpc: Rpc) -> RpcResult:
        """Rank 0's answer, unless another rank has failed."""
        self._tell("do", rpc)
        answers = [self.own.rpc_handler.do(rpc), *(self._rpc_results.get() for _ in self.followers)]
        return next((answer for answer in answers if answer.error), answers[0])

    def offer(self, hand_offs: Sequence[KVTransfer]) -> Callable[[int], None]:
        self._tell("offer", hand_offs)
        self._wait_for_answers()  # or a peer could ask a rank for KV that it has not heard of
        return self.own.transfers.offer(hand_offs)

    def fetch(self, transfer: KVTransfer) -> None:
        with self._lock:
            self._fetching[transfer.request, transfer.attempt] = 1 + len(self.followers)
        self._tell("fetch", transfer)
        self.own.transfers.fetch(transfer)

    def release(self, request: int, attempt: int) -> None:
        with self._lock:
            self._fetching.pop((request, attempt), None)
        self._tell("release", request, attempt)
        self.own.transfers.release(request, attempt)

    def add_peer(self, worker: int, host: str, ports: Sequence[int]) -> None:
        """Each rank fetches from the same rank of the peer."""
        for follower in self.followers:
            follower.send(pickle.dumps(("add_peer", worker, (host, ports[follower.rank]))))
        self.own.transfers.add_peer(worker, (host, ports[0]))

    def remove_peer(self, worker: int) -> None:
        self._tell("remove_peer", worker)
        self.own.transfers.remove_peer(worker)

    def receive(self, message: object, rank: int = 0) -> None:
        """Take a message of any rank's. A fetch succeeds once it has on all, and fails with the first."""
        if isinstance(message, RankReady):
            self._ready[rank] = message
        if isinstance(message, RankReady) or message == "offered":
            self._answers.release()
        elif isinstance(message, RpcResult):
            self._rpc_results.put(message)
        elif isinstance(message, Linked):
            self._report(replace(message, rank=rank))
        elif not isinstance(message, Fetched) or self._ends_fetch(message):
            self._report(message)

    def _ends_fetch(self, fetched: Fetched) -> bool:
        key = fetched.request, fetched.attempt
        with self._lock:
            left = self._fetching.pop(key, 0)
            if fetched.succeeded and left > 1:
                self._fetching[key] = left - 1
                return False
        return left > 0

    def _tell(self, *call: Any) -> None:
        pickled = pickle.dumps(call) if self.followers else b""
        for follower in self.followers:
            follower.send(pickled)

    def _wait_for_answers(self) -> None:
        for _ in self.followers:
            self._answers.acquire()


def _for_followers(seq: NewSequence) -> NewSequence:
    """They need to know only that it has a grammar. The text can be large, and would go with every turn."""
    return replace(seq, decoding=replace(seq.decoding, grammar="")) if seq.decoding.grammar else seq
