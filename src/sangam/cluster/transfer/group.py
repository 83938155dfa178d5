"""A torch.distributed group of two: NCCL between GPUs, Gloo otherwise.

Each pair of workers has its own, because an error takes down a whole group. The NCCL branches have
never run, for want of a second GPU.
"""

import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from sangam.cluster.transfer.messages import StoreEntry
from sangam.cluster.wire import Channel, ProtocolError, is_loopback

SENDER, RECEIVER = 0, 1


class _LinkStore(Store):
    """The rendezvous runs over the link, which has shown the token; a TCPStore would open a port to all."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._entries: dict[str, bytes] = {}
        self.open = True

    def set(self, key: str, value: Any) -> None:
        self._entries[key] = value.encode() if isinstance(value, str) else bytes(value)
        if self.open:
            self._channel.send([StoreEntry(key, self._entries[key])])

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._entries for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        while not self.check(keys):
            if not self.open or not isinstance(entry := self._channel.receive(), StoreEntry):
                raise ProtocolError("the rendezvous ended early")
            self._entries[entry.key] = entry.value

    def finish(self) -> None:
        """Read past what the peer set and nobody here asked for."""
        self.set(f"done/{id(self)}/{os.urandom(4).hex()}", b"")
        while sum(key.startswith("done/") for key in self._entries) < 2:
            if not isinstance(entry := self._channel.receive(), StoreEntry):
                raise ProtocolError("the rendezvous ended early")
            self._entries[entry.key] = entry.value
        self.open = False


class PairGroup:
    """Both ends must construct theirs at the same time, and use the link for nothing else meanwhile."""

    def __init__(
        self,
        backend: Literal["nccl", "gloo"],
        rank: int,
        channel: Channel,
        device: torch.device,
        timeout: float,
    ) -> None:
        self.device = device if backend == "nccl" else torch.device("cpu")
        self._peer = 1 - rank
        self._timeout = timedelta(seconds=timeout)
        self._store = _LinkStore(channel)
        make = _nccl_group if backend == "nccl" else _gloo_group
        self._group = make(self._store, rank, channel.local_host, self._timeout)
        # NCCL connects at its first message, which must fall within the rendezvous.
        (self.send if rank == SENDER else self.receive)(torch.zeros(1, device=self.device))
        self._store.finish()

    def send(self, tensor: Tensor) -> None:
        self._group.send([tensor.to(self.device)], self._peer, 0).wait(self._timeout)

    def receive(self, tensor: Tensor) -> None:
        """`tensor` must be on `self.device`."""
        self._group.recv([tensor], self._peer, 0).wait(self._timeout)

    def close(self) -> None:
        if self.device.type == "cuda":
            self._group.abort()
        del self._group


def _gloo_group(store: Store, rank: int, host: str, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host)]  # by default it would look up the host's name
    options._timeout = timeout
    options._threads = 1
    return gloo(store, rank, 2, options)


def _nccl_group(store: Store, rank: int, host: str, timeout: timedelta) -> Any:
    # With this, `wait` aborts the communicator and raises, and torch starts no threads for the group. Its
    # watchdog would sleep for a minute after an error and then end the worker, and its monitor would
    # poll the store.
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    if is_loopback(host):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    nccl: Any = dist.ProcessGroupNCCL
    # torch hands out 32 streams of each priority in turn, so a normal one could be the steps' own.
    options = nccl.Options(is_high_priority_stream=True)
    options._timeout = timeout
    return nccl(store, rank, 2, options)
