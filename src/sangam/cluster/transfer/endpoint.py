"""A worker's whole part in KV transfer: one sender, and a receiver for each peer that it fetches from."""

import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sangam.cluster.messages import Linked
from sangam.cluster.transfer.buffers import Buffers
from sangam.cluster.transfer.lane import gpu_id
from sangam.cluster.transfer.link import Link
from sangam.cluster.transfer.receiver import KVReceiver, Source
from sangam.cluster.transfer.sender import KVSender
from sangam.cluster.wire import listen
from sangam.core.errors import ConfigError
from sangam.core.messages import Fetched
from sangam.core.settings import TransportChoice
from sangam.core.step import KVTransfer
from sangam.kernels.backend import Kernels


class TransferEndpoint:
    def __init__(
        self,
        pool: Tensor,
        kernels: Kernels,
        address: tuple[str, int],
        token: str,
        timeout: float,
        report: Callable[[Fetched | Linked], None],
        transport: TransportChoice = "auto",
        sliding: tuple[Tensor, Sequence[int]] | None = None,
    ) -> None:
        """`sliding` is the pool of the layers that have a window, with their numbers in the model."""
        pools, windowed = ([pool, sliding[0]], sliding[1]) if sliding else ([pool], ())
        full = [layer for layer in range(sum(map(len, pools))) if layer not in windowed]
        if transport in ("ipc", "nccl") and not gpu_id(pool):
            raise ConfigError(f"--kv-transport {transport} needs a GPU, and this worker is on the CPU")
        if transport == "ipc" and not kernels.capturable:
            raise ConfigError("--kv-transport ipc needs the Triton kernels, which this worker cannot use")
        try:
            listener = listen(*address)
        except (OSError, OverflowError) as error:  # a rank's port can be past the last one
            raise ConfigError(
                f"cannot listen on --kv-host {address[0]} --kv-port {address[1]}: {error}"
            ) from None
        self.address: tuple[str, int] = listener.getsockname()[:2]
        self.receivers: dict[int, KVReceiver] = {}
        self._sender = KVSender(pools, [full, windowed][: len(pools)], kernels, listener, token, timeout)
        connect = functools.partial(Link, pool, kernels, token=token, timeout=timeout)
        self._new_receiver = functools.partial(
            KVReceiver, pools, Buffers(pools), connect, transport, timeout, report
        )
        self._report = report
        self._peers: dict[int, Source] = {}
        self._lock = threading.Lock()  # peers come and go in the control plane's thread
        # Includes closed ones whose threads have not ended, and so may still have a copy queued.
        self._writers: weakref.WeakSet[KVReceiver] = weakref.WeakSet()
        first_page = torch.zeros(1, dtype=torch.int32, device=pool.device)
        for one in pools:
            kernels.copy_pages(one[:1], first_page, one[:1], first_page)  # compiles the copy

    def add_peer(self, worker: int, address: tuple[str, int]) -> None:
        with self._lock:
            self._peers[worker] = Source(worker, address)

    def remove_peer(self, worker: int) -> None:
        with self._lock:
            self._peers.pop(worker, None)
            receiver = self.receivers.pop(worker, None)
        if receiver is not None:
            receiver.close()

    def offer(self, hand_offs: Sequence[KVTransfer]) -> Callable[[int], None]:
        return self._sender.offer(hand_offs)

    def fetch(self, transfer: KVTransfer) -> None:
        key, sender = (transfer.request, transfer.attempt), transfer.sender
        with self._lock:
            if sender is not None and sender in self._peers:
                source, last = self._peers[sender], self.receivers.get(sender)
                if last is None or (last.closed and time.monotonic() >= source.retry_at):
                    self.receivers[sender] = self._new_receiver(source, on_trial=last is not None)
                    self._writers.add(self.receivers[sender])
                if self.receivers[sender].fetch(key, (transfer.pages, transfer.window_pages)):
                    return
        self._report(Fetched(*key, succeeded=False))

    def release(self, request: int, attempt: int) -> None:
        self._sender.withdraw((request, attempt))
        for receiver in list(self._writers):
            receiver.abandon((request, attempt))
