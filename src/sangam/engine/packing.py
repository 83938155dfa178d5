"""Copies from the host to the device that never wait for it, through pinned memory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Array = npt.NDArray[np.int32]

_ALIGNMENT = 4  # 16 bytes; Triton would compile a kernel again for another alignment


@contextmanager
def staged(target: Tensor) -> Iterator[Array]:
    """Yield a zeroed host array to fill, and then queue its copy to `target`."""
    host = torch.empty(target.shape, dtype=target.dtype, pin_memory=target.is_cuda)
    array = host.numpy()
    array.fill(0)
    yield array
    target.copy_(host, non_blocking=True)


class PackedTables:
    """Several small int32 tables in one device buffer, so that one copy fills them all."""

    def __init__(self, sizes: Mapping[str, int], device: torch.device) -> None:
        self._slices = {}
        end = 0
        for name, size in sizes.items():
            self._slices[name] = slice(end, end + size)
            end += -(-size // _ALIGNMENT) * _ALIGNMENT
        self.buffer = torch.empty(end, dtype=torch.int32, device=device)

    def __getitem__(self, name: str) -> Tensor:
        return self.buffer[self._slices[name]]

    @contextmanager
    def fill(self) -> Iterator[dict[str, Array]]:
        with staged(self.buffer) as array:
            yield {name: array[part] for name, part in self._slices.items()}


def to_device(values: npt.ArrayLike, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A new tensor, filled without waiting for the device."""
    host = torch.as_tensor(np.array(values)).to(dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def to_host(tensor: Tensor) -> Tensor:
    """A copy, which is valid once the device has run all that is queued."""
    return tensor.to("cpu", non_blocking=True, copy=True)
