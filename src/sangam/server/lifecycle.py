"""The life of a server process: bind, load, serve, drain, stop."""

import asyncio
import contextlib
import errno
import functools
import gc
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import uvicorn
from starlette.routing import Route
from starlette.types import ASGIApp

from sangam.async_llm import AsyncLLM
from sangam.cluster.limits import allow_many_sockets
from sangam.cluster.process import exit_now, guard_process
from sangam.cluster.spool import LineSpool, Spool
from sangam.cluster.timeline import Timeline
from sangam.cluster.wire import is_loopback
from sangam.core.errors import ConfigError
from sangam.server.admin import ADMIN_ROUTES, add_admin_routes
from sangam.server.app import create_app
from sangam.server.connections import ConnectionLimits, Listener
from sangam.server.cors import allow_origins
from sangam.server.fast_http import FastHttp
from sangam.server.metrics import Metrics
from sangam.server.root_path import UnderRootPath
from sangam.server.tokenizer_info import tokenizer_info
from sangam.server.tracking import TrackRequests

logger = logging.getLogger(__name__)

_BACKLOG = 4096
_TURNS_TO_CONNECT = 3  # of the event loop, from accepting a connection to telling its protocol
_WRITE_TIMEOUTS = 5  # how long a client may read nothing, in units of --read-timeout
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_LINGER_S = 5  # for clients to finish sending or reading, once a stopping server has no work left


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """The flags of `sangam serve` that `LLM` lacks."""

    host: str
    port: int
    model_name: str
    read_timeout: float
    keep_alive_timeout: float
    root_path: str = ""
    api_key: str | None = None
    allowed_origins: Sequence[str] = ()
    request_log: str | None = None
    timeline: str | None = None
    tokenizer_info: bool = False
    admin_routes: bool = False
    admin_key: str | None = None


def run_server(llm: AsyncLLM, options: ServerOptions) -> int:
    """Serve until a signal comes, and return the exit status."""
    guard_process()
    allow_many_sockets()
    limits = ConnectionLimits(options.read_timeout)
    # The port comes first: a second server, started by mistake, must not replace the first one's timeline.
    with _listen(options.host, options.port, limits) as listener, contextlib.ExitStack() as files:
        if options.admin_routes and not (options.admin_key or is_loopback(listener.getsockname()[0])):
            raise ConfigError(f"--enable-admin-routes needs an --admin-key on --host {options.host}")
        app, spools = _assemble(llm, options, limits, files)
        http = _HttpServer(app, limits, options.keep_alive_timeout)
        return asyncio.run(_serve(llm, http, listener, options.model_name, spools))


def _assemble(
    llm: AsyncLLM, options: ServerOptions, limits: ConnectionLimits, files: contextlib.ExitStack
) -> tuple[ASGIApp, list[Spool]]:
    log, spools = None, list[Spool]()
    if options.request_log is not None:
        log = files.enter_context(LineSpool(options.request_log, "--request-log"))
        spools.append(log)
    if options.timeline is not None:
        if log and os.path.exists(options.timeline) and os.path.samefile(options.timeline, log.path):
            raise ConfigError("--timeline and --request-log name the same file")
        llm.activity.timeline = Timeline(options.timeline)
        spools.append(files.enter_context(llm.activity.timeline.spool))
    metrics = Metrics(llm, spools, limits)
    app = create_app(llm, options.model_name, options.api_key, ADMIN_ROUTES if options.admin_key else ())
    if options.admin_routes:
        add_admin_routes(app, llm, options.admin_key)
    app.add_route("/metrics", metrics.serve, ["GET"])
    if options.tokenizer_info:
        app.add_route("/tokenizer_info", functools.partial(tokenizer_info, llm), ["GET"])
    routes = [route for route in app.routes if isinstance(route, Route)]
    paths = [route.path for route in routes]
    tracked = TrackRequests(allow_origins(app, options.allowed_origins), paths, metrics, log)
    return UnderRootPath(tracked, options.root_path, routes) if options.root_path else tracked, spools


class _HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, limits: ConnectionLimits, keep_alive_timeout: float) -> None:
        config = uvicorn.Config(
            app,
            http=cast(Any, functools.partial(FastHttp, limits)),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=cast(int, keep_alive_timeout),
        )
        super().__init__(config)
        self._limits = limits

    @property
    def answering(self) -> bool:
        """Whether some client is waiting for the server, rather than the server for its clients."""
        connections = cast(set[FastHttp], self.server_state.connections)
        return any(connection.answering and not connection.flow.write_paused for connection in connections)

    async def on_tick(self, counter: int) -> bool:
        self._limits.enforce()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Let accepted connections be set up first: uvicorn would miss them, and they would stay open."""
        for listener in sockets or []:
            asyncio.get_running_loop().remove_reader(listener)
        for _ in range(_TURNS_TO_CONNECT):
            await asyncio.sleep(0)
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to us: they must also stop the loading and the workers."""
        yield


async def _serve(
    llm: AsyncLLM, http: _HttpServer, listener: socket.socket, model_name: str, spools: list[Spool]
) -> int:
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, _reopen, spools)
    url = _url(listener)
    serving = asyncio.create_task(http.serve([listener]))  # answers 503 until the model is ready
    try:
        starting = asyncio.create_task(llm.start())
        if await _signal_before(signals, starting):
            starting.cancel()
            await _signal_before(signals, starting)
            logger.info("Stopped while loading")
            exit_now(0)  # a normal exit would wait for the threads of a download
        starting.result()
        collect_garbage_rarely()
        sys.setswitchinterval(0.0005)  # or each system call waits 5 ms for a thread that builds a grammar
        logger.info("Serving %s at %s", model_name, url)

        failure = asyncio.create_task(llm.wait_for_failure())
        if await _signal_before(signals, serving, failure):
            logger.info("Finishing the requests in flight; signal again to stop at once")
        http.should_exit = True
        llm.admin.stop_keeping()
        second = await _signal_before(signals, asyncio.create_task(_finish(llm, http, serving)))
        return 128 + second if second else int(failure.done())
    finally:
        http.should_exit = http.force_exit = True
        await llm.close()
        # Whatever is still connected now is a client that neither sends nor reads.
        await asyncio.wait([serving], timeout=0.5)
        for connection in list(http.server_state.connections):
            connection.transport.abort()
        await asyncio.gather(serving, *http.server_state.tasks)


def _reopen(spools: list[Spool]) -> None:
    logger.info("Reopening the logs")
    for spool in spools:
        spool.reopen()


async def _finish(llm: AsyncLLM, http: _HttpServer, serving: asyncio.Task[None]) -> None:
    """Wait for the requests in flight however long they take, but not for clients that have stalled."""
    worked_at = time.monotonic()
    while not (await asyncio.wait([serving], timeout=0.1))[0]:
        status = llm.status()
        if status["pending"] or status["active"] or http.answering:
            worked_at = time.monotonic()
        elif time.monotonic() - worked_at > _LINGER_S:
            logger.warning("Dropping %d stalled connections", len(http.server_state.connections))
            return


async def _signal_before(signals: asyncio.Queue[int], *tasks: asyncio.Task[None]) -> int | None:
    """Wait for one of the tasks to end, or for a signal, whose number is returned."""
    signalled = asyncio.create_task(signals.get())
    await asyncio.wait((*tasks, signalled), return_when=asyncio.FIRST_COMPLETED)
    return None if signalled.cancel() else signalled.result()


def _listen(host: str, port: int, limits: ConnectionLimits) -> socket.socket:
    """Take the port before the model loads, so that a busy one is known at once."""
    try:
        # IPv4 sorts first: more clients reach `localhost` there.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError):
        raise ConfigError(f"--host {host!r} is not an address or a known name") from None
    try:
        with contextlib.ExitStack() as on_failure:
            # asyncio turns off Nagle's delay only on sockets that name their protocol.
            listener = on_failure.enter_context(Listener(family, kind, protocol))
            listener.limits = limits
            if sys.platform == "linux":  # connections inherit this
                patience_ms = round(1000 * _WRITE_TIMEOUTS * limits.read_timeout)
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience_ms)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen(_BACKLOG)
            on_failure.pop_all()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"port {port} on {host} is already in use: choose another with --port"
            ) from None
        raise ConfigError(f"cannot listen on --host {host} --port {port}: {error.strerror}") from None
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def collect_garbage_rarely() -> None:
    """At the default pace, the collector walks the objects of every open request again and again."""
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
