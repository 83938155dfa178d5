"""The front process's handle on its workers: requests in, generations out."""

import asyncio
import functools
import itertools
import logging
import math
import secrets
import time
from dataclasses import replace
from typing import NamedTuple

from sangam.cluster.activity import Activity
from sangam.cluster.draining import PendingDrains
from sangam.cluster.generation import Generation
from sangam.cluster.launch import Launcher, LocalLauncher, check_transport
from sangam.cluster.links import Links
from sangam.cluster.members import Member, Members
from sangam.cluster.messages import (
    Accepted,
    Draining,
    Heartbeat,
    Linked,
    PeerGone,
    Ready,
    Refused,
    heartbeat_interval,
)
from sangam.cluster.pacer import Pacer
from sangam.cluster.requirements import Requirements
from sangam.cluster.served_model import digest_of, make_welcome
from sangam.cluster.stalls import TransferWatch
from sangam.cluster.supervisor import supervise
from sangam.cluster.weights.admin import Admin
from sangam.cluster.weights.messages import RpcResult
from sangam.cluster.wire import is_wildcard
from sangam.core.errors import (
    ConfigError,
    OverloadedError,
    RequestError,
    RequestFailedError,
    RequestTimeoutError,
    UnavailableError,
)
from sangam.core.messages import Assign, Command, Fetched, Passed, Preempted, Started, Stepped, Stop
from sangam.core.request.decoding import Decoding
from sangam.core.request.state import RequestState
from sangam.core.routing.controller import make_router
from sangam.core.routing.quarantine import MAX_FAULTS
from sangam.core.routing.rounds import Siblings
from sangam.core.settings import Settings
from sangam.models.checkpoint import Checkpoint
from sangam.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_NOT_FINITE = (
    "the model's logits are not finite (NaN or infinity): its weights are damaged, or its activations "
    "overflowed, as they can with --dtype float16"
)

_SHOW_DEAD_FOR = 60.0
_MIN_NO_WORKER_TIMEOUT = 30.0
_TRANSFER_TIMEOUTS = 2  # a transfer's deadline, in units of --worker-timeout


class Ticket(NamedTuple):
    """How a request joins the queue."""

    siblings: Siblings  # the choices with which it takes turns
    arrived: float | None = None  # when its timeout began, by the monotonic clock, if that is not now
    admitted: bool = False  # a full queue does not refuse it


class Cluster:
    """The Router and its workers. Every method must be called on the event loop that ran `start`."""

    def __init__(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        vocabulary: Vocabulary,
        activity: Activity | None = None,
    ) -> None:
        self.required = Requirements(settings, checkpoint.max_model_len)
        self._settings = settings
        self._checkpoint = checkpoint
        self._token = (settings.cluster_token or "").strip() or secrets.token_hex(16)
        welcome = make_welcome(settings, checkpoint, vocabulary)
        self.digest = digest_of(welcome, checkpoint)
        self._members = Members(self._token, welcome, self._receive, self._on_death, self._task_ended)
        self.admin = Admin(settings, checkpoint.spec, vocabulary.tokenizer, self._members, self)
        self.broken = asyncio.Event()  # one of its own tasks has died, so it serves no more
        self._router, self._controller = make_router(settings, self._send)
        self._activity = activity or Activity()
        self._activity.router = self._router
        self._generations: dict[int, Generation] = {}
        self._pacer = Pacer()
        self._drains = PendingDrains()
        self._links = Links(settings.kv_transport)
        self._request_ids = itertools.count()
        self._launcher: Launcher | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._starting: asyncio.Future[None] | None = None
        self._serving = False
        self._no_worker_timeout = math.inf
        self._start_up_s = 0.0
        self._last_served = time.monotonic()
        self._transfers = TransferWatch(_TRANSFER_TIMEOUTS * settings.worker_timeout)

    async def start(self) -> None:
        settings, began = self._settings, time.monotonic()
        try:
            port = await self._members.listen(settings.cluster_host, settings.cluster_port)
            self._launcher = launcher = self._make_launcher()
            workers = await launcher.assign_devices()
            check_transport(settings, workers)
            self._starting = asyncio.get_running_loop().create_future()
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.cluster_host, settings.cluster_host)
            # They join over loopback then, but workers on other hosts must still reach their KV.
            kv_host = settings.cluster_host if is_wildcard(settings.cluster_host) else None
            level = logger.getEffectiveLevel()
            for options in workers:
                addressed = replace(options, host=host, port=port, kv_host=kv_host, log_level=level)
                keeper = supervise(
                    launcher, addressed, self._token, self._members, self._longest_restart_delay
                )
                self._tasks.append(asyncio.create_task(keeper))
            self._tasks.append(asyncio.create_task(self._watch()))
            for task in self._tasks:
                task.add_done_callback(self._task_ended)
            await self._starting
        except BaseException:
            await self.close()
            raise
        self._start_up_s = time.monotonic() - began
        self._no_worker_timeout = max(_MIN_NO_WORKER_TIMEOUT, 2 * self._start_up_s)
        if settings.no_worker_timeout is not None:
            self._no_worker_timeout = settings.no_worker_timeout
        self._serving = self._members.open_to_joins = True
        if settings.cluster_token:
            logger.info("Workers can join at %s:%d", settings.cluster_host, port)
        elif settings.cluster_port:
            logger.warning("No worker can join on --cluster-port, because there is no --cluster-token")
        self.required.warn_if_shortened()
        # A later worker must hold this context, and may not choose its own by its memory.
        welcome = self._members.welcome
        welcome.settings = replace(welcome.settings, max_model_len=self.required.max_length)

    async def close(self) -> None:
        self._serving = False
        self.end_all("the server is shutting down")
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._members.close()
        await self.admin.close()
        if self._launcher is not None:
            self._launcher.close()
            self._launcher = None

    @property
    def healthy(self) -> bool:
        return self._serving and self._router.can_serve

    @property
    def is_idle(self) -> bool:
        return not self._generations

    def status(self) -> dict[str, object]:
        return {
            "pending": self._router.waiting + self.admin.gate.waiting,
            "active": len(self._router.requests) - self._router.waiting,
            "workers": [member.describe() for member in self._members.by_id.values()],
            "kv_links": self._links.describe(),
        }

    def submit(
        self, prompt: list[int], decoding: Decoding, ticket: Ticket, drafts: bool = False, paced: bool = False
    ) -> Generation:
        """With `drafts`, every pass gives an update, and not only one that makes tokens final.

        With `paced`, passes share an update while this process is short of time.
        """
        length = len(prompt) + decoding.gen_length
        if length > (most := self.required.guided_length if decoding.cfg_scale else self.required.max_length):
            raise RequestError(
                f"the prompt's {len(prompt)} tokens and a canvas of {decoding.gen_length} are more than "
                f"the {most} that this server takes" + " with `cfg_scale`" * bool(decoding.cfg_scale),
                code="context_length_exceeded",
            )
        if self.broken.is_set():
            raise UnavailableError("the front process has failed; its log has the cause")
        self.admin.gate.require_open()
        if not self._serving or self._out_of_workers():
            raise UnavailableError("no worker is running")
        if self._router.waiting >= self._settings.max_pending and not ticket.admitted:
            raise OverloadedError(f"{self._router.waiting} requests are already waiting (--max-pending)")
        if decoding.cache_salt is not None and (salt := self.admin.prefix_salt):
            decoding = replace(decoding, cache_salt=salt + decoding.cache_salt)
        request, state = next(self._request_ids), RequestState.begin(prompt, decoding)
        cancel = functools.partial(self._cancel, request)
        generation = Generation(state, cancel, drafts, self._pacer if paced else None, self._checkpoint.spec)
        self._generations[request] = generation
        if (timeout := self._settings.request_timeout) is not None:
            error = RequestTimeoutError(f"the request took more than {timeout:g} s (--request-timeout)")
            left = timeout if ticket.arrived is None else ticket.arrived + timeout - time.monotonic()
            generation.deadline = asyncio.get_running_loop().call_later(left, self._end, request, error)
        self._activity.timekeeper.begin(request, state, time.monotonic())
        self._router.submit(request, state, ticket.siblings)
        return generation

    def _make_launcher(self) -> Launcher:
        if self._settings.launcher == "local":
            return LocalLauncher(self._settings, self._checkpoint.folder)
        from sangam.cluster.ray_launcher import RayLauncher

        return RayLauncher(self._settings)

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        """Without that task, or with the Router left half changed by it, requests would hang."""
        if task.cancelled() or (error := task.exception()) is None:
            return
        logger.error("Serving stops, because a task of the front process died", exc_info=error)
        self._serving = False
        self.broken.set()
        failure = UnavailableError(f"the front process has failed: {error!r}")
        if self._starting and not self._starting.done():
            self._starting.set_exception(failure)
        for other in self._tasks:
            other.cancel()
        self._router, self._controller = make_router(self._settings, self._send)  # it may be what failed
        while self._generations:
            self._generations.popitem()[1].end(failure)
        self.admin.gate.notify()

    def _send(self, worker: int, command: Command) -> None:
        self._activity.timekeeper.sent(command, time.monotonic())
        member = self._members.by_id[worker]
        if isinstance(command, Assign):
            logger.debug(
                "Worker %d is now %s, with a budget of %d", worker, command.role, command.token_budget
            )
            member.role, member.token_budget = command.role, command.token_budget
        member.send(command)

    def _cancel(self, request: int) -> None:
        if request in self._generations:
            self._end(request, UnavailableError("the request was cancelled"))

    def _end(self, request: int, error: Exception | None) -> None:
        self._router.cancel(request)
        self._generations[request].timings = self._activity.timekeeper.end(request, time.monotonic())
        self._generations.pop(request).end(error)
        if self.is_idle:
            self.admin.gate.notify()

    def end_all(self, reason: str) -> None:
        for request in reversed(list(self._generations)):
            self._end(request, UnavailableError(reason))

    def _receive(self, member: Member, message: object) -> None:
        match message:
            case Passed():
                if not self._router.report(member.id, message):
                    return
                if message.not_finite:
                    logger.error("Worker %d failed a request: %s", member.id, _NOT_FINITE)
                    self._end(message.request, RequestFailedError(_NOT_FINITE))
                elif message.failure is not None:
                    self._end(message.request, RequestError(message.failure))
                elif self._generations[message.request].advance(message):
                    self._end(message.request, None)
            case Stepped():
                self._activity.stepped(member, message)
                self._controller.stepped(message, now := time.monotonic())
                self._pacer.observe(time.thread_time(), now)
            case Started() | Fetched() | Preempted():
                self._router.report(member.id, message)
            case Heartbeat():
                self._router.heard_from(member.id, message.shared_pages)
            case Linked() if message.sender in self._router.workers:
                self._links.record(member.id, message)
            case Ready():
                self._admit(member, message)
            case RpcResult():
                self.admin.rpc.answered(member, message)
            case Draining() if member.state == "stale":
                member.send(Stop())
            case Draining() if member.state == "ready":
                logger.info("Worker %d is draining", member.id)
                member.state = "draining"
                self._drains.add(member.id, time.monotonic(), self._generations)

    def _admit(self, member: Member, ready: Ready) -> None:
        if reason := self.required.unmet_by(ready, self._serving, not self.admin.ledger.folder):
            member.send(Refused(reason))
            self._members.remove(member, f"was refused: {reason}")
            return
        if self.required.first is None:
            welcome = self._members.welcome
            welcome.settings = welcome.settings.following(ready.dtype)
        self.required.include(ready)
        self._limit_guidance(self.required.guided_length)
        member.state, member.ready, member.ready_at = "stale", ready, time.monotonic()
        member.free_pages = ready.capacity.pages
        member.free_window_pages = ready.capacity.sliding.pages if ready.capacity.sliding else 0
        member.stepped_at = member.read_at = member.ready_at
        member.token_budget = ready.capacity.token_budget
        self.admin.admit(member)

    def route_to(self, member: Member) -> None:
        """Route requests to a worker that has the current weights, unless it has died meanwhile."""
        if member.state != "stale" or (ready := member.ready) is None:
            return
        member.state = "ready"
        member.send(Accepted())
        for id in self._router.workers:
            other = self._members.by_id[id]
            other.send(member.as_peer_of(other))
            member.send(other.as_peer_of(member))
        self._router.add_worker(member.id, member.role, member.host or "", ready.capacity)
        logger.info(
            "Worker %d is ready: %s on %s, %s, KV for %d tokens",
            *(member.id, member.role, ready.device, ready.dtype),
            ready.capacity.pages * ready.capacity.page_size,
        )
        everyone = self._members.by_id.values()
        if self._starting and not self._starting.done() and all(other.ready for other in everyone):
            self._starting.set_result(None)

    def _limit_guidance(self, length: int) -> None:
        """A worker with a smaller pool may join, but a request that it could never hold would block it."""
        for request, generation in list(self._generations.items()):
            if generation.state.decoding.cfg_scale and generation.state.length > length:
                reason = f"a worker has joined that holds only {length} tokens with `cfg_scale`"
                self._end(request, UnavailableError(reason))

    def _on_death(self, member: Member) -> None:
        if self._starting and not self._starting.done():
            cause = member.cause_of_death.removeprefix("could not start: ")
            named = (
                cause if cause != member.cause_of_death else f"during start-up, worker {member.id} {cause}"
            )
            self._starting.set_exception(ConfigError(named))
        worker = self._router.workers.get(member.id)
        if self._serving and worker is not None and worker.draining and not worker.requests:
            logger.info("Worker %d has left", member.id)
            self._activity.left(member, died=False)
        elif self._serving:
            logger.warning("Worker %d %s", member.id, member.cause_of_death)
            self._activity.left(member, died=True)
        if worker is None:
            return
        self._links.forget(member.id)
        self._last_served = time.monotonic()
        for request in self._router.lose_worker(member.id):
            error = RequestFailedError(f"the request was given up after {MAX_FAULTS} workers died running it")
            self._end(request, error)
        for other in self._router.workers:
            self._members.by_id[other].send(PeerGone(member.id))

    def _out_of_workers(self) -> bool:
        return not self._router.workers and time.monotonic() - self._last_served > self._no_worker_timeout

    def _longest_restart_delay(self, died: float) -> float:
        """With no worker left, half of the time that a start-up would leave before requests get a 503."""
        time_left = self._last_served + self._no_worker_timeout - died
        return math.inf if self._router.workers or time_left <= 0 else (time_left - self._start_up_s) / 2

    async def _watch(self) -> None:
        """Everything that depends on the clock."""
        timeout = self._settings.worker_timeout
        interval = heartbeat_interval(timeout)
        while True:
            before = time.monotonic()
            await asyncio.sleep(interval)
            now = time.monotonic()
            if now - before > 2 * interval:  # this process stalled, and heartbeats may lie unread
                self._members.excuse_silence()
                self._transfers.restart()
            self._check_deadlines(now, timeout)

    def _check_deadlines(self, now: float, timeout: float) -> None:
        self._members.remove_unresponsive(timeout, self._settings.step_timeout)
        for request, attempt, receiver in self._transfers.overdue(self._router.transfers.values(), now):
            self._router.report(receiver, Fetched(request, attempt, succeeded=False))
        serving = {id for id, worker in self._router.workers.items() if not worker.draining}
        for id in self._drains.due(now, serving, self._generations):
            self._router.drain_worker(id)
        if self._out_of_workers():
            self.end_all(f"no worker has been running for {self._no_worker_timeout:g} s")
        for member in list(self._members.by_id.values()):
            if not member.launched and member.died_at and now - member.died_at > _SHOW_DEAD_FOR:
                del self._members.by_id[member.id]
