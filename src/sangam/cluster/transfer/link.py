"""The receiving end of one connection to a sender, which carries KV by one transport."""

import contextlib
import functools
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait

import torch
from torch import Tensor

from sangam.cluster.transfer import ipc
from sangam.cluster.transfer.group import RECEIVER, PairGroup
from sangam.cluster.transfer.lane import Lane, gpu_id, packed_view
from sangam.cluster.transfer.messages import Layers, Open, PoolInfo, SenderInfo, Use
from sangam.cluster.transfer.pattern import PATTERN_PAGES, make_pattern
from sangam.cluster.transfer.sender import CODEC
from sangam.cluster.wire import Channel, ProtocolError
from sangam.core.settings import Transport
from sangam.kernels.backend import Kernels


class Link:
    def __init__(
        self, pool: Tensor, kernels: Kernels, address: tuple[str, int], token: str, timeout: float
    ) -> None:
        """Connect, and learn where the sender's pool is. An error here is no transport's fault."""
        self.lane = Lane(pool.device, kernels)
        self.group: PairGroup | None = None  # None for IPC
        self._pool, self._timeout = pool, timeout
        self._mappings: dict[bytes | None, int] = {}  # by handle
        with contextlib.ExitStack() as on_error:
            self.channel = Channel(on_error.enter_context(socket.create_connection(address, timeout)), CODEC)
            self.channel.send([Open(token)])
            if not isinstance(sender := self.channel.receive(), SenderInfo):
                raise ProtocolError("the sender did not describe its pool")
            self.sender = sender
            self.channel.fail_when_cut(timeout)
            on_error.pop_all()

    def obstacle(self, transport: Transport) -> str | None:
        """Why the transport cannot join these two devices at all."""
        own_gpu = gpu_id(self._pool)
        if transport != "gloo" and not (own_gpu and self.sender.gpu):
            return "one of the workers has no GPU"
        if transport == "ipc" and self.sender.machine != ipc.machine_id():
            return "the workers are on different hosts"
        if transport == "nccl" and own_gpu == self.sender.gpu:
            return "the workers share a GPU"
        return None

    def open(self, transport: Transport, deadline: float) -> str | None:
        """Set up the transport and prove it. If that fails, the link closes itself and returns the cause.

        NCCL's set-up can neither time out nor be interrupted, so it runs in a thread that can be left behind.
        """
        outcome: Future[str | None] = Future()
        threading.Thread(target=self._open, args=(transport, outcome), daemon=True).start()
        wait([outcome], deadline)
        if outcome.cancel():
            self.channel.interrupt()
            return f"it did not open within {deadline:g} s"
        return outcome.result()

    def receive(
        self, layers: Layers, source: PoolInfo, pool: Tensor, buffer: Tensor | None
    ) -> Callable[[list[int]], None]:
        """Wait for the layers, and return a function that writes them to pages of `pool`.

        That function waits for no peer. IPC needs no `buffer`, and only queues its copy on the lane.
        """
        target = pool[layers.start : layers.stop]
        if self.group is None:
            layer_bytes = 2 * source.pages * pool.stride(2) * pool.itemsize
            address = self._mappings[source.ipc_handle] + source.ipc_offset + layers.start * layer_bytes
            return functools.partial(self._copy_from_mapping, address, source.pages, layers.pages, target)
        assert buffer is not None
        packed = packed_view(buffer, target, len(layers.pages))
        self.group.receive(packed)
        return functools.partial(self._unpack, packed, target)

    def close(self) -> None:
        self.channel.interrupt()
        self.channel.socket.close()
        if self.group is not None:
            self.group.close()
        self.lane.wait()
        for base in self._mappings.values():
            ipc.detach(base)  # a dead sender's memory is freed only now

    def _open(self, transport: Transport, outcome: Future[str | None]) -> None:
        self.lane.enter()
        try:
            cause = self.obstacle(transport) or self._set_up(transport) or self._prove()
        except Exception as error:  # whatever a driver or a library raises, another transport may work
            cause = " ".join(str(error).split())[:300] or repr(error)
        try:
            outcome.set_result(cause)
        except InvalidStateError:
            cause = "the deadline has passed"
        if cause is not None:
            self.close()

    def _set_up(self, transport: Transport) -> str | None:
        self.channel.send([Use(transport)])
        if transport != "ipc":
            self.group = PairGroup(transport, RECEIVER, self.channel, self._pool.device, self._timeout)
            return None
        if not self.lane.kernels.capturable:
            return "it needs the Triton kernels"
        for handle in {pool.ipc_handle for pool in (*self.sender.pools, self.sender.pattern)}:
            if handle is None:
                return "the sender's memory has no IPC handle, as with expandable segments"
            self._mappings[handle] = ipc.attach(handle)
        return None

    def _prove(self) -> str | None:
        expected = make_pattern(self.sender.seed, self._pool)
        # No memory is shared with other links, since this thread may hang with whatever it holds.
        arrived, buffer = (torch.zeros_like(expected, device=self._pool.device) for _ in range(2))
        self.receive(Layers(0, 0, 0, 1, PATTERN_PAGES), self.sender.pattern, arrived, buffer)(PATTERN_PAGES)
        return None if torch.equal(arrived.cpu(), expected) else "the test pattern arrived changed"

    def _copy_from_mapping(
        self, address: int, size: int, source_pages: list[int], target: Tensor, pages: list[int]
    ) -> None:
        from sangam.kernels.rowwise.launch import copy_pages_at

        copy_pages_at(address, size, self.lane.indices(source_pages), target, self.lane.indices(pages))

    def _unpack(self, packed: Tensor, target: Tensor, pages: list[int]) -> None:
        self.lane.unpack(packed, target, pages)
        self.lane.wait()  # frees the buffer, before the stream begins to wait for the sender again
