"""The front process's side of pausing, sleeping and new weights.

Weights change only while no request runs, so no reply mixes two versions. Nothing is served while the ledger
has a tensor as missing.
"""

import asyncio
import functools
import logging
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Coroutine, Mapping
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, get_args

from sangam.cluster.members import Member, Members
from sangam.cluster.weights.folders import check_folder
from sangam.cluster.weights.gate import Gate
from sangam.cluster.weights.ledger import Ledger
from sangam.cluster.weights.messages import (
    Discard,
    FromFolder,
    FromGroup,
    JoinTrainer,
    Sleep,
    Tag,
    TensorInfo,
    Update,
    Wake,
    Write,
)
from sangam.cluster.weights.rpc import CollectiveRpc
from sangam.core.errors import ConfigError, RequestError, SangamError
from sangam.core.settings import Settings
from sangam.models.spec import ModelSpec
from sangam.text.checks import quote
from sangam.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
PauseMode = Literal["abort", "wait", "keep"]
_TAGS: tuple[Tag, ...] = get_args(Tag)
_ALL_STALE = "no worker has the current weights, since each was restarted: update them again"


class Served(Protocol):
    """The cluster, as far as these operations need it."""

    @property
    def is_idle(self) -> bool: ...

    def end_all(self, reason: str) -> None: ...

    def route_to(self, member: Member) -> None: ...


def _in_turn(
    operation: Callable[Concatenate["Admin", P], Awaitable[T]],
) -> Callable[Concatenate["Admin", P], Coroutine[Any, Any, T]]:
    """Operations run one at a time, and to their end even if the caller goes away."""

    @functools.wraps(operation)
    async def call(self: "Admin", /, *arguments: P.args, **options: P.kwargs) -> T:
        async def run() -> T:
            async with self._turn:
                try:
                    return await operation(self, *arguments, **options)
                finally:
                    self.gate.notify()

        return await asyncio.shield(self._spawn(run()))

    return call


class Admin:
    def __init__(
        self,
        settings: Settings,
        spec: ModelSpec,
        tokenizer: Tokenizer | None,
        members: Members,
        served: Served,
    ) -> None:
        self.ledger = Ledger()
        self.prefix_salt = ""  # is put before every `cache_salt`, so a new one drops the cached prefixes
        self.asleep: set[Tag] = set()
        self.gate = Gate(settings, self._refusal, lambda: self._changing or self._pause == "keep")
        self.rpc = CollectiveRpc(members)
        self._settings, self._spec, self._members, self._served = settings, spec, members, served
        self._tokenizer = None if settings.tokenizer else tokenizer  # the flag overrules any folder's
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._pause: PauseMode | None = None
        self._changing = self._sleeping = self._closed = False
        self._group: list[Member] = []  # those that have joined the trainer's
        self._broadcast: set[str] | None = None  # the tensors so far of an update over that group

    @property
    def is_sleeping(self) -> bool:
        return self._sleeping or bool(self.asleep)

    @property
    def why_paused(self) -> str | None:
        if self._broadcast is not None:
            return "a weight update has been started, and is not finished"
        if self.ledger.missing:
            count, example = len(self.ledger.missing), min(self.ledger.missing)
            return f"{self.ledger.cause}; an update must bring {count} tensors, such as {example}"
        if self.is_sleeping:
            return "it is asleep"
        return "it was told to pause" if self._pause else None

    @_in_turn
    async def pause(self, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        self._pause = _checked_mode(mode)
        async with self._idle(abort=mode == "abort"):
            if clear_cache:
                self.reset_prefix_cache()

    @_in_turn
    async def resume(self) -> None:
        if self.ledger.missing:
            raise RequestError(f"the server stays paused: {self.why_paused}", code="incomplete_weights")
        self._pause = self._broadcast = None

    def reset_prefix_cache(self) -> None:
        self.prefix_salt = secrets.token_hex(8)

    @_in_turn
    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        if type(level) is not int or level not in (0, 1, 2):
            raise RequestError(f"`level` must be 0, 1 or 2, not {quote(level)}", "level")
        on_gpu = any(worker.ready and worker.ready.device != "cpu" for worker in self._workers())
        if level and on_gpu and not self._settings.enable_sleep_mode:
            raise RequestError("to sleep on a GPU, the model must be started with enable_sleep_mode=True")
        if self._broadcast is not None:
            raise RequestError(f"the server cannot sleep: {self.why_paused}")
        async with self._idle(abort=_checked_mode(mode) == "abort"):
            self._sleeping = True
            if level:
                self.asleep = set(_TAGS)
                self.reset_prefix_cache()
                if level == 2 and on_gpu:
                    self.ledger.lose(self.ledger.names, "sleep at level 2 has dropped the weights")
                await self.rpc.do(self._workers(), Sleep(keep_weights=level == 1))

    @_in_turn
    async def wake_up(self, tags: Tag | list[Tag] | tuple[Tag, ...] | None = None) -> None:
        wanted = tags if isinstance(tags, list | tuple) else [] if tags is None else [tags]
        if unknown := [tag for tag in wanted if tag not in _TAGS]:
            raise RequestError(f"`tags` are weights and kv_cache, not {quote(unknown[0])}", "tags")
        async with self.rpc.lock:
            await self._wake(wanted or _TAGS)
            self._sleeping = False

    @_in_turn
    async def update_from_folder(
        self,
        path: str | os.PathLike[str],
        version: str | int | None,
        abort: bool = False,
        pause: bool = False,
    ) -> str:
        name = self.ledger.next_version(version)
        source = await asyncio.to_thread(check_folder, path, self._spec, self._tokenizer)
        async with self._idle(abort):
            workers = self._workers()
            names = await self._write(workers, source)
            self._pause = self._pause or ("wait" if pause else None)
            return self._commit(workers, names, name, source)

    @_in_turn
    async def update_from_tensors(self, tensors: Mapping[str, "Tensor"], version: str | int | None) -> str:
        from sangam.cluster.weights.sharing import SharedTensors  # a server's front process has no torch

        name = self.ledger.next_version(version)
        try:
            shared = await asyncio.to_thread(SharedTensors, tensors)
        except (ConfigError, OSError) as error:
            raise RequestError(str(error), "weights") from None
        with closing(shared):
            async with self._idle():
                workers = self._workers()
                return self._commit(workers, await self._write(workers, shared.message), name)

    @_in_turn
    async def join_trainer(self, join: JoinTrainer) -> None:
        """Every rank of every worker joins the trainer's group, from `join.rank` on."""
        async with self._idle():
            workers, each = self._workers(), self._settings.tensor_parallel_size
            if join.rank + len(workers) * each > join.size:
                raise RequestError(
                    f"`world_size` must be at least {join.rank + len(workers) * each}: `rank_offset`, and "
                    f"this server's {len(workers) * each} ranks",
                    "init_info.world_size",
                )
            self._group, self._broadcast = [], None
            joins = {one: replace(join, rank=join.rank + n * each) for n, one in enumerate(workers)}
            await self.rpc.do_each(joins)
            self._group = workers

    @_in_turn
    async def start_broadcast(self) -> None:
        async with self._idle():
            self._require_group()
            self._broadcast = set()

    @_in_turn
    async def receive_broadcast(self, tensors: list[TensorInfo]) -> None:
        async with self.rpc.lock:
            written = self._require_broadcast()
            try:
                self._require_group()
                written |= await self._write(self._group, FromGroup(tensors, first=not written))
            except SangamError:
                self._group, self._broadcast = [], None
                raise

    @_in_turn
    async def refuse_broadcast(self) -> None:
        """The trainer announced tensors in a way that could not be read, so its update cannot be whole."""
        self._group, self._broadcast = [], None

    @_in_turn
    async def finish_broadcast(self, version: str | int | None) -> str:
        async with self.rpc.lock:
            written = self._require_broadcast()
            if not written:
                raise RequestError("no tensor has been sent since /start_weight_update; /resume gives it up")
            return self._commit(self._group, written, self.ledger.next_version(version))

    def admit(self, member: Member) -> None:
        """Let a worker that has loaded the model's own weights serve, once it has the current ones."""
        assert member.ready is not None
        self.ledger.names = set(member.ready.tensors)
        if self.rpc.lock.locked() or self.ledger.folder or self.ledger.unsaved or self.asleep:
            self._spawn(self._catch_up(member))
        else:
            self._served.route_to(member)

    def stop_keeping(self) -> None:
        """Fail the requests that wait for a resume, which a server that is stopping will never get."""
        if self._pause == "keep":
            self._pause = "wait"
            self.gate.notify()

    async def close(self) -> None:
        """Call it once the workers are gone, which ends every operation."""
        self._closed = True
        self.gate.notify()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _refusal(self) -> str | None:
        if self._closed:
            return "the server is shutting down"
        broken_off = self.ledger.missing and self._broadcast is None and not self.is_sleeping
        if self._pause == "keep" and (self._changing or not broken_off):
            return None
        if self._changing and not (self._pause or self.is_sleeping):
            return None
        if reason := self.why_paused:
            return f"the server is paused: {reason}"
        return _ALL_STALE if self._all_stale() else None

    def _all_stale(self) -> bool:
        if not self.ledger.stale:
            return False
        alive = [one for one in self._members.by_id.values() if one.state != "dead"]
        return bool(alive) and all(one in self.ledger.stale for one in alive)

    def _workers(self) -> list[Member]:
        """Those that take RPCs."""
        everyone = self._members.by_id.values()
        return [
            one
            for one in everyone
            if one.state in ("ready", "draining") or (one.state == "stale" and one in self.ledger.stale)
        ]

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    @asynccontextmanager
    async def _idle(self, abort: bool = False) -> AsyncIterator[None]:
        """New requests wait meanwhile. Those that are running are aborted, or finish first."""
        self._changing, self.gate.aborting = True, abort
        try:
            if abort:
                self._served.end_all("the request was aborted, because the server was paused")
            await self.gate.until(
                lambda: self._closed or (self._served.is_idle and not self.gate.is_held_open)
            )
            async with self.rpc.lock:  # only now, since those requests may need a worker to catch up
                yield
        finally:
            self._changing = self.gate.aborting = False

    async def _wake(self, tags: Collection[Tag]) -> None:
        if asleep := self.asleep.intersection(tags):
            await self.rpc.do(self._workers(), Wake(sorted(asleep)))
            self.asleep -= asleep

    async def _write(self, workers: list[Member], source: Update) -> set[str]:
        """Returns the names of the tensors, which stay missing until `_commit`."""
        await self._wake(["weights"])
        try:
            if not (names := await self.rpc.do(workers, source)):
                raise RequestError("the update has none of the model's tensors")
        except SangamError:
            with suppress(SangamError):
                await self.rpc.do(workers, Discard())
            raise
        self.ledger.lose(
            names, self.ledger.cause if self.ledger.missing else "a weight update was not finished"
        )
        try:
            await self.rpc.do(workers, Write())
        except SangamError as error:
            self.ledger.cause = f"a weight update broke off ({error})"
            logger.error("The server is paused: %s", self.ledger.cause)
            raise RequestError(
                f"{self.ledger.cause}, so the server is paused", code="incomplete_weights"
            ) from None
        return names

    def _commit(
        self, workers: list[Member], names: set[str], version: str, folder: FromFolder | None = None
    ) -> str:
        self._broadcast = None
        self.reset_prefix_cache()
        logger.info("The weights are now version %s", quote(version))
        for worker in self.ledger.commit(workers, names, version, folder):
            self._served.route_to(worker)
        return version

    def _require_group(self) -> None:
        if not self._group:
            raise RequestError("the workers are in no trainer's group: call /init_weight_transfer_engine")
        serving = {worker for worker in self._workers() if worker.state != "stale"}
        if not serving <= set(self._group) or any(worker.state == "dead" for worker in self._group):
            raise RequestError("the workers have changed: call /init_weight_transfer_engine again")

    def _require_broadcast(self) -> set[str]:
        if self._broadcast is None:
            paused = f" The server is paused: {self.why_paused}" if self.ledger.missing else ""
            raise RequestError(f"No update is under way: call /start_weight_update.{paused}")
        return self._broadcast

    async def _catch_up(self, member: Member) -> None:
        async with self.rpc.lock:
            try:
                if self.ledger.folder:
                    await self.rpc.do([member], self.ledger.folder)
                    await self.rpc.do([member], Write())
                lacking = set(self.ledger.unsaved)
            except SangamError as error:
                logger.warning("Worker %d cannot load the current weights: %s", member.id, error)
                lacking = set(self.ledger.names)
            try:
                if self.asleep:
                    await self.rpc.do([member], Sleep(keep_weights=True))
                    await self.rpc.do([member], Wake([tag for tag in _TAGS if tag not in self.asleep]))
            except SangamError as error:
                self._members.remove(member, f"could not sleep: {error}")
            if not lacking:
                self._served.route_to(member)
            elif member.state == "stale":
                logger.warning(
                    "Worker %d lacks the current weights, and waits for the next update", member.id
                )
                self.ledger.stale[member] = lacking
                if self._all_stale():
                    self._served.end_all(_ALL_STALE)
        self.gate.notify()


def _checked_mode(mode: PauseMode) -> PauseMode:
    if mode not in get_args(PauseMode):
        raise RequestError(f"`mode` must be abort, wait or keep, not {quote(mode)}", "mode")
    return mode
