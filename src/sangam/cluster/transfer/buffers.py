"""The memory in which KV is packed for NCCL and Gloo. Its size does not grow with requests or links."""

import contextlib
import queue
from collections.abc import Iterator, Sequence

from torch import Tensor

# Three for sending and three for receiving take 384 MiB of the GPU reserve in `engine/memory.py`.
BUFFER_BYTES = 64 * 2**20
_BUFFERS = 3  # a peer that has stopped holds one until its link times out


class Buffers:
    """The buffers of one direction, each allocated when it is first needed."""

    def __init__(self, pools: Sequence[Tensor]) -> None:
        self._pool = pools[0]
        page_sizes = [pool[0, :, 0].numel() for pool in pools]
        self._size = max(BUFFER_BYTES // self._pool.itemsize, *page_sizes)
        self.pages = [self._size // size for size in page_sizes]  # of each pool, counting each layer's apart
        self._free: queue.LifoQueue[Tensor | None] = queue.LifoQueue()
        for _ in range(_BUFFERS):
            self._free.put(None)

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Tensor]:
        """The borrower's work on the buffer must have finished when it gives it back."""
        buffer, reusable = self._free.get(), None
        try:
            buffer = self._pool.new_empty(self._size) if buffer is None else buffer
            yield buffer
            reusable = buffer  # after an error, the failed operation might still write to it
        finally:
            self._free.put(reusable)
