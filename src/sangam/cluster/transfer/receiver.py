"""Pulls one sender's KV into pages that this worker has reserved, over the best link that proves to work."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import get_args

from torch import Tensor

from sangam.cluster.messages import Linked
from sangam.cluster.transfer.buffers import Buffers
from sangam.cluster.transfer.link import Link
from sangam.cluster.transfer.messages import Layers, Want
from sangam.cluster.transfer.sender import Key
from sangam.core.messages import Fetched
from sangam.core.settings import Transport, TransportChoice
from sangam.core.step import NO_PAGE

logger = logging.getLogger(__name__)

_OPENING_TIMEOUTS = 3  # the deadline of each transport's opening, in units of --worker-timeout


@dataclass
class Source:
    """A worker whose KV can be fetched, and what this one has learned from its links so far."""

    worker: int
    address: tuple[str, int]
    failures: dict[Transport, str] = field(default_factory=dict)  # with their causes
    pause: float = 0.0  # it doubles each time that no transport works
    retry_at: float = 0.0


class KVReceiver:
    """Fetches KV from one sender. Once it has failed it stays so, and a later fetch makes a new one."""

    def __init__(
        self,
        pools: Sequence[Tensor],
        buffers: Buffers,
        connect: Callable[[tuple[str, int]], Link],
        choice: TransportChoice,
        timeout: float,
        report: Callable[[Fetched | Linked], None],
        source: Source,
        on_trial: bool,
    ) -> None:
        """A link `on_trial` follows one that failed, so no request is made to wait for it to open."""
        self.transport: Transport | None = None
        self.closed = False
        self._pools, self._buffers, self._connect, self._choice = pools, buffers, connect, choice
        self._timeout, self._report, self._source, self._on_trial = timeout, report, source, on_trial
        self._lock = threading.Lock()  # held while pages are written, so that a release is final
        self._wanted: dict[Key, Sequence[Sequence[int]]] = {}  # the pages to fill, in each pool
        self._link: Link | None = None  # set once it is ready for `Want`
        threading.Thread(target=self._run, daemon=True).start()

    def fetch(self, key: Key, pages: Sequence[Sequence[int]]) -> bool:
        """Returns False if the link cannot be used."""
        with self._lock:
            if self.closed or self._on_trial:
                return False
            self._wanted[key] = pages
            self._ask([key])
        return True

    def abandon(self, key: Key) -> None:
        with self._lock:
            if self._wanted.pop(key, None) and self._link is not None and self._link.group is None:
                # A copy from the mapping may still be running, and must not land on the pages' next
                # owner. It waits for no peer, since only layers that are written are ever queued.
                self._link.lane.wait()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            if self._link is not None:
                self._link.channel.interrupt()

    def _ask(self, keys: list[Key]) -> None:
        if self._link is not None and not self.closed:
            with contextlib.suppress(OSError):  # the link's thread sees the same failure
                wants = [Want(*key, [pages.count(NO_PAGE) for pages in self._wanted[key]]) for key in keys]
                self._link.channel.send(wants)

    def _run(self) -> None:
        link = None
        try:
            if link := self._open():
                with self._lock:
                    self._link, self._on_trial = link, False
                    self._ask(list(self._wanted))
                while not self.closed and isinstance(layers := link.channel.receive(), Layers):
                    self._receive(link, layers)
        except (OSError, RuntimeError) as error:
            # An idle link that was cut matters too, since later requests will do without it.
            if self._wanted or not (self._on_trial or isinstance(error, ConnectionError)):
                logger.warning("The KV link to %s:%d failed: %s", *self._source.address, error)
        finally:
            self._tear_down(link)

    def _open(self) -> Link | None:
        """Try the transports in turn. Each gets a new connection, so the sender needs no rule of its own."""
        source = self._source
        while not self.closed:
            link = self._connect(source.address)
            possible = [name for name in get_args(Transport) if link.obstacle(name) is None]
            *better, last = possible if self._choice == "auto" else [self._choice]
            # The last is never ruled out, since a network that was down fails them all.
            transport = next((name for name in better if name not in source.failures), last)
            if (cause := link.open(transport, _OPENING_TIMEOUTS * self._timeout)) is None:
                source.failures.pop(transport, None)
                self.transport, source.pause = transport, 0
                self._report(Linked(source.worker, transport, dict(source.failures)))
                return link
            source.failures[transport] = cause
            if transport == last:
                source.pause = 2 * source.pause or self._timeout
                source.retry_at = time.monotonic() + source.pause
                self._report(Linked(source.worker, None, dict(source.failures)))
                break
        return None

    def _receive(self, link: Link, layers: Layers) -> None:
        key = (layers.request, layers.attempt)
        if layers.pages:
            with self._buffers.borrow() if link.group else contextlib.nullcontext() as buffer:
                # Even if the request was abandoned, to keep in step with the sender.
                write = link.receive(layers, link.sender.pools[layers.pool], self._pools[layers.pool], buffer)
                with self._lock:
                    if pages := self._wanted.get(key):
                        write(list(pages[layers.pool][layers.first_page :][: len(layers.pages)]))
        if layers.last:
            link.lane.wait()
            with self._lock:
                if self._wanted.pop(key, None):
                    self._report(Fetched(*key, succeeded=True))

    def _tear_down(self, link: Link | None) -> None:
        if link is not None and link.group is None:
            link.lane.wait()
        with self._lock:
            self.closed, self._link = True, None
            failed, self._wanted = self._wanted, {}
        for key in failed:
            self._report(Fetched(*key, succeeded=False))
        if link is not None:
            link.close()  # last, because NCCL's abort can hang
