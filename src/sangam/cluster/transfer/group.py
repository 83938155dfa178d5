"""A torch.distributed group of two: NCCL between GPUs, Gloo otherwise.

Each pair of workers has its own, because an error takes down a whole group. The NCCL branches have
never run, for want of a second GPU.
"""

import contextlib
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store

from sangam.cluster.transfer.messages import StoreEntry
from sangam.cluster.wire import Channel, ProtocolError
from sangam.engine.groups import gloo_group, nccl_group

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
    """The process group of one sender and one receiver.

    Both ends must construct theirs at the same time, and use the link for nothing else meanwhile.
    """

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
        if backend == "nccl":
            self._group = nccl_group(self._store, rank, 2, self._timeout, blocking_wait=True)
        else:
            self._group = gloo_group(self._store, rank, 2, channel.local_host, self._timeout)
        try:
            # NCCL connects at its first message, which must fall within the rendezvous.
            (self.send if rank == SENDER else self.receive)(torch.zeros(1, device=self.device))
            self._store.finish()
        except BaseException:
            self.close()
            raise

    def send(self, tensor: Tensor) -> None:
        self._group.send([tensor.to(self.device)], self._peer, 0).wait(self._timeout)

    def receive(self, tensor: Tensor) -> None:
        staged = tensor if tensor.device == self.device else torch.empty_like(tensor, device=self.device)
        self._group.recv([staged], self._peer, 0).wait(self._timeout)
        if staged is not tensor:
            tensor.copy_(staged)

    def close(self) -> None:
        if self.device.type == "cuda":
            with contextlib.suppress(RuntimeError):  # the link is given up either way
                self._group.abort()
        del self._group
