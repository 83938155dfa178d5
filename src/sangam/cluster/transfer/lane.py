"""A link's access to the KV pool: on a GPU, through a stream that no step waits for."""

import math

import torch
from torch import Tensor

from sangam.kernels.backend import Kernels


class Lane:
    """The CUDA stream on which one link copies pages. Use it only in the thread that made it."""

    def __init__(self, device: torch.device, kernels: Kernels) -> None:
        self.device = device
        self.kernels = kernels
        self.stream: torch.cuda.Stream | None = None
        if device.type == "cuda":
            torch.cuda.set_device(device)
            # A high priority lets its short copies in between the blocks of a long step.
            self.stream = torch.cuda.Stream(priority=-1)
        self.enter()

    def enter(self) -> None:
        """Send this thread's work on the GPU through the lane."""
        if self.stream is not None:
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(self.stream)
            self.stream.synchronize()  # makes the context current, which the IPC calls need

    def indices(self, pages: list[int]) -> Tensor:
        host = torch.tensor(pages, dtype=torch.int32, pin_memory=self.stream is not None)
        return host.to(self.device, non_blocking=True)

    def pack(self, layers: Tensor, pages: list[int], buffer: Tensor) -> Tensor:
        """Gather these pages of some layers of a pool at the start of `buffer`."""
        packed = packed_view(buffer, layers, len(pages))
        self.kernels.copy_pages(layers, self.indices(pages), packed, self.indices(list(range(len(pages)))))
        return packed

    def unpack(self, packed: Tensor, layers: Tensor, pages: list[int]) -> None:
        self.kernels.copy_pages(packed, self.indices(list(range(len(pages)))), layers, self.indices(pages))

    def wait(self) -> None:
        if self.stream is not None:
            self.stream.synchronize()


def packed_view(buffer: Tensor, layers: Tensor, pages: int) -> Tensor:
    """The start of `buffer` as a pool like `layers`, but of only so many pages."""
    shape = (len(layers), 2, pages, *layers.shape[3:])
    return buffer.view(-1)[: math.prod(shape)].view(shape)


def gpu_id(pool: Tensor) -> str | None:
    return str(torch.cuda.get_device_properties(pool.device).uuid) if pool.is_cuda else None
