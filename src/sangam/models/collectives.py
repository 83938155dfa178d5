"""The collective operations between the ranks of one tensor-parallel worker."""

import time
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import AllreduceOptions, BroadcastOptions, ReduceOp

_PATIENCE_S = 2
_TERM_BYTES = 2**25  # of the buffer in which an ordered sum has each rank's term


class RankGroup:
    """Every rank must make the same calls in the same order, with tensors of the same size."""

    def __init__(self, rank: int, size: int, gloo: Any, nccl: Any = None) -> None:
        """Without an NCCL group, tensors on a GPU go through the host."""
        self.rank, self.size = rank, size
        self.capturable = nccl is not None  # in a CUDA graph
        self._gloo, self._nccl = gloo, nccl
        self._terms: Tensor | None = None

    def keep_order(self, device: torch.device) -> None:
        """From now on, sum in the order of the ranks. A ring's order depends on an element's place."""
        if self.size > 2:
            self._terms = torch.empty(_TERM_BYTES, dtype=torch.uint8, device=device)

    def all_reduce(self, tensor: Tensor) -> None:
        """Replace `tensor` with its sum over the ranks."""
        if self._terms is None:
            self._run("allreduce", tensor, AllreduceOptions())
            return
        room = self._terms.view(tensor.dtype)
        for part in tensor.view(-1).split(len(room) // self.size):
            terms = room[: self.size * len(part)].view(self.size, -1).zero_()
            terms[self.rank] = part
            self._run("allreduce", terms, AllreduceOptions())  # which only adds zeros
            torch.add(terms[0], terms[1], out=part)
            for term in terms[2:]:
                part.add_(term)

    def broadcast(self, tensor: Tensor) -> None:
        """Replace `tensor` with rank 0's."""
        self._run("broadcast", tensor, BroadcastOptions())

    def minimum(self, number: int) -> int:
        numbers, options = torch.tensor([number]), AllreduceOptions()
        options.reduceOp = ReduceOp(ReduceOp.MIN)
        self._on_host("allreduce", numbers, options)
        return int(numbers)

    def _run(self, operation: str, tensor: Tensor, options: Any) -> None:
        if self._nccl is None:
            on_host = tensor.to("cpu", torch.float32 if tensor.itemsize == 2 else tensor.dtype)
            self._on_host(operation, on_host, options)
            tensor.copy_(on_host)
            return
        options.asyncOp = False  # on the current stream, with no events to and from another
        if (work := getattr(self._nccl, operation)([tensor], options)) is not None:
            work.wait()

    def _on_host(self, operation: str, tensor: Tensor, options: Any) -> None:
        try:
            getattr(self._gloo, operation)([tensor], options).wait()
        except RuntimeError:
            time.sleep(_PATIENCE_S)  # if a rank has died, rank 0 is about to end us all, and says why
            raise
