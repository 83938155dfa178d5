"""A worker process: joins the server, loads the model, and runs the loop until it is told to stop."""

import logging
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn, cast

import msgspec

from sangam.cluster.compiling import CompileFirst
from sangam.cluster.grammars import ReceivedGrammars
from sangam.cluster.launch import WorkerOptions, die_with, place_ranks
from sangam.cluster.logs import log_as
from sangam.cluster.messages import (
    Accepted,
    Draining,
    Failed,
    Heartbeat,
    Loading,
    NewGrammar,
    Peer,
    PeerGone,
    Ready,
)
from sangam.cluster.process import cause_of_failure, exit_now, guard_process, tune_for_steps
from sangam.cluster.rank import Rank, RankSetup, import_torch
from sangam.cluster.ranks import Ranks
from sangam.cluster.served_model import check_samplers, open_served_checkpoint
from sangam.cluster.uplink import Uplink
from sangam.cluster.weights.messages import Rpc
from sangam.core.errors import ConfigError
from sangam.core.messages import Command, Report, Stepped
from sangam.core.request.methods.choice import Methods
from sangam.core.request.passes import PassBuilder
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.settings import TOKEN_VARIABLE, Dtype, Settings

logger = logging.getLogger(__name__)


class Worker:
    def __init__(self, options: WorkerOptions, token: str, uplink: Uplink) -> None:
        self._uplink = uplink
        self._joined_by_hand = options.launch is None
        if self._joined_by_hand:
            check_samplers(uplink.welcome, options.sampler_file)
        settings = _own_settings(uplink.welcome.settings, options)
        self._ranks = ranks = Ranks(
            settings.tensor_parallel_size, settings.worker_timeout, lambda one: uplink.send([one]), self._fail
        )
        import_torch()
        import torch

        from sangam.engine.loop import WorkerLoop
        from sangam.engine.samplers import load_samplers
        from sangam.engine.startup import describe_arithmetic

        source = uplink.welcome.sampler_source  # only this rank samples
        path = options.sampler_file or str(settings.sampler_file)
        samplers = {} if source is None else load_samplers(path, source)

        if not options.rank_devices:
            on_gpu = settings.device != "cpu" and torch.cuda.is_available()
            options = place_ranks(options, settings, torch.cuda.device_count() if on_gpu else 0)
        # The local launcher names the very folder that the server read. Any other worker may have a copy.
        own_copy = self._joined_by_hand or options.model is None
        checkpoint = open_served_checkpoint(uplink.welcome, options.model, own_copy, options.tokenizer)
        meeting_place = _new_file() if ranks.followers else ""
        own, *others = (
            RankSetup(
                rank,
                replace(settings, device=device),
                options,
                checkpoint,
                uplink.welcome.token_limit,
                token,
                options.kv_host or uplink.local_host,
                meeting_place,
            )
            for rank, device in enumerate(options.rank_devices)
        )
        for follower, setup in zip(ranks.followers, others, strict=True):
            follower.send(pickle.dumps(setup))
        ranks.own = Rank(own, ranks.receive, self._fail, self._progress)
        ranks.own.runner.samplers.update(samplers)
        loaded, pool = ranks.own.loaded, ranks.own.runner.slots.kv.pool

        builder = PassBuilder(checkpoint.spec.shifted, settings.forced_commits)
        methods = Methods(
            loaded.grammars.position_of,
            settings.forced_commits,
            checkpoint.draft_adapter,
            settings.deterministic,
        )
        shortest_first = settings.ordering == "fewest-blocks"
        self._scheduler = Scheduler(loaded.capacity, builder, shortest_first, methods, loaded.guess_limits)
        self._pages_told = self._pages()
        self._in_rpc = False
        self._loop = WorkerLoop(self._scheduler, ranks, ranks, self._report, pool.is_cuda, time.monotonic)
        loaded.grammars.prepare()
        self._grammars = ReceivedGrammars()
        self._commands = CompileFirst(loaded.grammars, self._loop.commands.put)
        each = ranks.wait_until_ready()
        self._ready = Ready(
            loaded.capacity,
            str(pool.device),
            cast(Dtype, str(pool.dtype).removeprefix("torch.")),
            "".join(rank.fingerprint for rank in each),
            ranks.own.transfers.address[0],
            [rank.kv_port for rank in each],
            [os.getpid(), *(follower.process.pid for follower in ranks.followers)],
            tuple(samplers),
            list(loaded.weights.by_checkpoint_name()),
            describe_arithmetic(pool.device),
        )

    def run(self) -> None:
        tune_for_steps()
        self._uplink.heartbeat, self._uplink.on_message = self._heartbeat, self._receive
        self._uplink.send([self._ready])
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._drain)
        self._loop.run()

    def _drain(self, number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C ends it at once
        self._uplink.send([Draining()])

    def _fail(self, reason: str) -> NoReturn:
        """Ends the worker from any thread. Its followers die with it."""
        if self._joined_by_hand:
            logger.error("%s", reason)
        self._uplink.fail(Failed(reason))
        exit_now(1)

    def _progress(self, text: str) -> None:
        self._uplink.send([Loading(text)])
        if self._joined_by_hand:
            logger.info("%s", text)

    def _pages(self) -> tuple[int, tuple[int, int], int]:
        scheduler = self._scheduler
        return scheduler.pages.free, scheduler.shared_pages, scheduler.kv.window_pool.free

    def _heartbeat(self) -> Heartbeat:
        loop, (free, shared, window) = self._loop, self._pages()
        # A loop that takes no commands is stuck, not idle. An RPC has a deadline of its own.
        busy = (loop.busy or not loop.commands.empty()) and not self._in_rpc
        return Heartbeat(
            loop.steps, busy, free, self._uplink.received, self._commands.seconds, shared, window
        )

    def _report(self, reports: Sequence[Report | Stepped]) -> None:
        if (pages := self._pages()) != self._pages_told:
            self._pages_told = pages
            self._uplink.send([self._heartbeat(), *reports])
        elif reports:
            self._uplink.send(reports)

    def _do(self, rpc: Rpc) -> None:
        self._in_rpc = True
        self._uplink.send([self._ranks.do(rpc)])
        self._in_rpc = False

    def _receive(self, message: object) -> None:
        if isinstance(message, Command):
            self._commands.put(self._grammars.restore(message))
        elif isinstance(message, NewGrammar):
            self._grammars.add(message)
        elif isinstance(message, Rpc):
            self._commands.after_held(partial(self._loop.commands.put, partial(self._do, message)))
        elif isinstance(message, Peer):
            self._ranks.add_peer(message.worker, message.host, message.ports)
        elif isinstance(message, PeerGone):
            self._ranks.remove_peer(message.worker)
        elif isinstance(message, Accepted) and self._joined_by_hand:
            logger.info("Joined the cluster")


def _new_file() -> str:
    with tempfile.NamedTemporaryFile(prefix="sangam-ranks-", delete=False) as file:
        return file.name


def _own_settings(shared: Settings, options: WorkerOptions) -> Settings:
    if options.deterministic and not shared.deterministic:
        raise ConfigError("--deterministic must be given to the server too")
    names = ("model", "device", "dtype", "kv_cache_tokens", "gpu_memory_utilization")
    own = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    return replace(shared, **own)


def run_worker(options: WorkerOptions, token: str) -> NoReturn:
    """Raises ConfigError if a worker that was started by hand cannot join or load."""
    guard_process()
    # Until it has loaded there is nothing to drain. A container's first process ignores a signal otherwise.
    signal.signal(signal.SIGTERM, lambda *_: exit_now(0))
    uplink = Uplink(options, token)
    try:
        worker = Worker(options, token, uplink)
    except Exception as error:
        reason = cause_of_failure(error)
        uplink.fail(Failed(reason))
        if options.launch is None:
            raise ConfigError(reason) from None
        exit_now(1)
    try:
        worker.run()
    except BaseException:
        exit_now(1, traceback.format_exc())
    exit_now(0)


def _main() -> None:
    options = msgspec.json.decode(sys.argv[1], type=WorkerOptions)
    log_as(f"Worker {options.launch}", options.log_level)
    if options.parent is not None:
        die_with(options.parent)
    try:
        run_worker(options, os.environ.pop(TOKEN_VARIABLE))
    except ConfigError as error:
        sys.exit(f"sangam: error: {error}")


if __name__ == "__main__":
    _main()
