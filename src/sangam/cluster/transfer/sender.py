"""Serves the KV of this worker's prefills to the receivers that ask for it."""

import contextlib
import hmac
import logging
import socket
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from sangam.cluster.transfer import ipc, messages
from sangam.cluster.transfer.buffers import Buffers
from sangam.cluster.transfer.group import SENDER, PairGroup
from sangam.cluster.transfer.lane import Lane, gpu_id
from sangam.cluster.transfer.messages import Layers, Open, PoolInfo, SenderInfo, Use, Want
from sangam.cluster.transfer.pattern import PATTERN_PAGES, make_pattern, new_seed
from sangam.cluster.wire import MAX_FIRST_FRAME, Channel, Codec, ProtocolError
from sangam.core.step import NO_PAGE, KVTransfer
from sangam.kernels.backend import Kernels

logger = logging.getLogger(__name__)

CODEC = Codec(messages)
Key = tuple[int, int]  # request and attempt


@dataclass(frozen=True)
class _Offer:
    pages: tuple[Sequence[int], ...]  # in each pool
    step: int
    # Shared by the step's offers, and growing as it is launched: (layers written, when they are).
    marks: list[tuple[int, torch.cuda.Event | None]]


@dataclass
class _Progress:
    skipped: list[int]  # as in `Want`
    layers: int = 0  # of the model, that have gone


class KVSender:
    def __init__(
        self,
        pools: Sequence[Tensor],
        layers: Sequence[Sequence[int]],
        kernels: Kernels,
        listener: socket.socket,
        token: str,
        timeout: float,
    ) -> None:
        """`layers` are the numbers, in the model, of each pool's layers."""
        self._pools, self._layers, self._pool = pools, layers, pools[0]
        self._kernels, self._token, self._timeout = kernels, token, timeout
        self._buffers = Buffers(pools)
        self._seed = new_seed()
        self._pattern = make_pattern(self._seed, self._pool).to(self._pool.device)
        self._failed: set[str] = set()  # transports whose failure at this end has been logged
        self._offers: dict[Key, _Offer] = {}
        self._steps = 0  # that have made offers
        self._changed = threading.Condition()
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def offer(self, hand_offs: Sequence[KVTransfer]) -> Callable[[int], None]:
        marks: list[tuple[int, torch.cuda.Event | None]] = []
        with self._changed:
            self._steps += 1
            for request, attempt, pages, _, window_pages in hand_offs:
                self._offers[request, attempt] = _Offer((pages, window_pages), self._steps, marks)

        def after_kv(layer: int) -> None:
            event = torch.cuda.current_stream().record_event() if self._pool.is_cuda else None
            with self._changed:
                marks.append((layer + 1, event))
                self._changed.notify_all()

        return after_kv

    def withdraw(self, key: Key) -> None:
        """A read that is under way may now see anything; the Router has dropped its attempt."""
        with self._changed:
            self._offers.pop(key, None)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                threading.Thread(target=self._serve, args=(listener.accept()[0],), daemon=True).start()
            except (OSError, RuntimeError) as error:  # such as too many open files, which may pass
                logger.warning("A KV link could not be accepted: %s", error)
                time.sleep(1)

    def _serve(self, connection: socket.socket) -> None:
        group = None
        try:
            connection.settimeout(self._timeout)
            channel = Channel(connection, CODEC)
            opening = channel.receive(MAX_FIRST_FRAME)
            if not isinstance(opening, Open) or not hmac.compare_digest(
                opening.token.encode(), self._token.encode()
            ):
                return
            lane = Lane(self._pool.device, self._kernels)
            pools, pattern = list(map(_describe, self._pools)), _describe(self._pattern)
            channel.send([SenderInfo(ipc.machine_id(), gpu_id(self._pool), pools, pattern, self._seed)])
            channel.fail_when_cut(self._timeout)  # the receiver keeps the deadline, and hangs up
            if not isinstance(use := channel.receive(), Use):
                raise ProtocolError("the receiver chose no transport")
            if use.transport != "ipc":
                group = self._join(use.transport, channel)
                group.send(lane.pack(self._pattern, PATTERN_PAGES, torch.empty_like(self._pattern)))
            self._stream(channel, lane, group)
        except (OSError, RuntimeError) as error:
            logger.debug("A KV link ended: %s", error)  # the receiver reports what that interrupts
        finally:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()
            if group is not None:
                group.close()

    def _join(self, transport: Literal["nccl", "gloo"], channel: Channel) -> PairGroup:
        try:
            return PairGroup(transport, SENDER, channel, self._pool.device, self._timeout)
        except OSError:
            raise
        except Exception as error:  # the receiver sees only that this end went away
            if transport not in self._failed:
                self._failed.add(transport)
                logger.warning("The sending end of a KV link could not set up %s: %s", transport, error)
            raise ProtocolError(f"{transport} could not be set up") from None

    def _stream(self, channel: Channel, lane: Lane, group: PairGroup | None) -> None:
        sent: dict[Key, _Progress] = {}  # of each wanted request
        closed = threading.Event()
        threading.Thread(target=self._read_wants, args=(channel, sent, closed), daemon=True).start()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: closed.is_set() or self._next(sent) is not None)
                if closed.is_set() or (due := self._next(sent)) is None:
                    return
                key, offer = due
                progress = sent[key]
                marks = [mark for mark in offer.marks if mark[0] > progress.layers]
            stop = _layers_written(marks)
            parts = self._parts(key, offer, progress, stop, buffered=group is not None)
            if last := stop == sum(map(len, self._layers)):
                parts = parts or [Layers(*key, 0, 0, [])]
                parts[-1].last = True
            for part in parts:
                if group is None or not part.pages:
                    channel.send([part])
                    continue
                # Announced only with a buffer in hand, or workers could wait for each other's in a ring.
                with self._buffers.borrow() as buffer:
                    channel.send([part])
                    group.send(lane.pack(self._pools[part.pool][part.start : part.stop], part.pages, buffer))
            with self._changed:
                progress.layers = stop
                if last:
                    del sent[key]

    def _parts(self, key: Key, offer: _Offer, progress: _Progress, stop: int, buffered: bool) -> list[Layers]:
        """What each pool has of the model's layers that are now due, which end at `stop`."""
        parts: list[Layers] = []
        for pool, (layers, skipped) in enumerate(zip(self._layers, progress.skipped, strict=False)):
            low, high = bisect_left(layers, progress.layers), bisect_left(layers, stop)
            if NO_PAGE in (pages := list(offer.pages[pool][skipped:])):
                raise ProtocolError("the receiver wants KV that the window has passed")
            if pages and low < high:
                whole = Layers(*key, low, high, pages, skipped, pool=pool)
                parts += _split(whole, self._buffers.pages[pool]) if buffered else [whole]
        return parts

    def _next(self, sent: dict[Key, _Progress]) -> tuple[Key, _Offer] | None:
        """The request to serve: of the oldest step, the one that is furthest behind."""
        for withdrawn in sent.keys() - self._offers.keys():
            del sent[withdrawn]
        offers = [(key, self._offers[key]) for key in sent]
        due = [(key, one) for key, one in offers if one.marks and one.marks[-1][0] > sent[key].layers]
        return min(due, key=lambda item: (item[1].step, sent[item[0]].layers), default=None)

    def _read_wants(self, channel: Channel, sent: dict[Key, _Progress], closed: threading.Event) -> None:
        with contextlib.suppress(OSError):
            while isinstance(want := channel.receive(), Want):
                with self._changed:
                    sent[want.request, want.attempt] = _Progress(want.skipped)
                    self._changed.notify_all()
        with self._changed:
            closed.set()
            self._changed.notify_all()


def _describe(pool: Tensor) -> PoolInfo:
    handle, offset = None, 0
    if gpu_id(pool):
        with contextlib.suppress(OSError):  # as with expandable segments, which have no handle
            handle, offset = ipc.export(pool)
    return PoolInfo(pool.shape[2], handle, offset)


def _split(whole: Layers, room: int) -> Iterator[Layers]:
    """As few parts as fit a buffer of `room` pages, since each costs a wait of up to a millisecond."""
    together = max(room // len(whole.pages), 1)
    for start in range(whole.start, whole.stop, together):
        stop = min(start + together, whole.stop)
        for first in range(0, len(whole.pages), room):
            pages, first_page = whole.pages[first:][:room], whole.first_page + first
            yield replace(whole, start=start, stop=stop, pages=pages, first_page=first_page)


def _layers_written(marks: list[tuple[int, torch.cuda.Event | None]]) -> int:
    """Wait for the first mark, and return the last that has been reached."""
    if marks[0][1] is not None:
        marks[0][1].synchronize()
    reached = marks[0][0]
    for layers, event in marks[1:]:
        if event is not None and not event.query():
            break
        reached = layers
    return reached
