"""GPU memory that a worker can give back while it sleeps, and take again at the same addresses.

The driver keeps addresses apart from the memory behind them, so tensors and CUDA graphs stay valid.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch

from sangam.engine.driver import call

_PINNED, _ON_DEVICE, _READ_WRITE = 1, 1, 3  # constants of cuda.h
_ZERO = c_uint64(0)
_Allocate = ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
_Free = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)


class _AllocationProperties(ctypes.Structure):
    _fields_ = [
        *((name, c_int) for name in ("type", "handle_types", "location_type", "device")),
        ("win32_metadata", c_void_p),
        ("flags", c_uint64),
    ]


class _Segment:
    """One allocation of torch's. Its size is a multiple of 2 MiB, as the driver requires."""

    def __init__(self, size: int, device: int) -> None:
        self.address, self._size, self._device = c_uint64(), c_size_t(size), device
        self._mapped = False
        self._copy = c_void_p()  # in the host's memory. Pinning that is slow, so it stays for the next sleep
        call("cuMemAddressReserve", byref(self.address), self._size, _ZERO, _ZERO, _ZERO)

    def take(self) -> None:
        """Put memory behind the addresses, holding what was saved or else zeros."""
        if self._mapped:
            return
        memory, properties = c_uint64(), _AllocationProperties(_PINNED, 0, _ON_DEVICE, self._device)
        call("cuMemCreate", byref(memory), self._size, byref(properties), _ZERO)
        try:
            call("cuMemMap", self.address, self._size, _ZERO, memory, _ZERO)
        finally:
            call("cuMemRelease", memory)  # the mapping keeps it alive
        access = (c_int * 3)(_ON_DEVICE, self._device, _READ_WRITE)
        call("cuMemSetAccess", self.address, self._size, access, c_size_t(1))
        if self._copy:
            call("cuMemcpyHtoD_v2", self.address, self._copy, self._size)
        else:
            call("cuMemsetD8_v2", self.address, ctypes.c_ubyte(0), self._size)
        call("cuCtxSynchronize")  # torch's streams do not wait for the driver's default one
        self._mapped = True

    def give_back(self, save: bool) -> None:
        if self._copy and not save:
            call("cuMemFreeHost", self._copy)
            self._copy = c_void_p()
        if not self._mapped:
            return
        call("cuCtxSynchronize")
        if save:
            if not self._copy:
                call("cuMemAllocHost_v2", byref(self._copy), self._size)
            call("cuMemcpyDtoH_v2", self._copy, self.address, self._size)
        call("cuMemUnmap", self.address, self._size)
        self._mapped = False

    def free(self) -> None:
        self.give_back(save=False)
        call("cuMemAddressFree", self.address, self._size)


class Region:
    """Tensors that sleep and wake together. Unless it is `enabled`, they are ordinary ones, and stay."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._segments: dict[int, _Segment] = {}  # by address
        if enabled:
            # A trainer's environment often asks for these, and torch would then bypass the callbacks.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
            self._callbacks = _Allocate(self._allocate), _Free(self._free)
            allocate, free = (ctypes.cast(one, c_void_p).value or 0 for one in self._callbacks)
            self._allocator = torch._C._cuda_customAllocator(allocate, free)
            self._pool = torch.cuda.MemPool(self._allocator)

    @contextmanager
    def allocating(self) -> Iterator[None]:
        """The GPU tensors that this thread makes meanwhile belong to the region."""
        if self._enabled:
            with torch.cuda.use_mem_pool(self._pool):
                yield
        else:
            yield

    def sleep(self, save: bool) -> None:
        """With `save`, the contents wait in the host's memory."""
        for segment in self._segments.values():
            segment.give_back(save)

    def wake(self) -> None:
        """After an OSError, as when the GPU is full, a later call goes on from there."""
        for segment in self._segments.values():
            segment.take()

    def _allocate(self, size: int, device: int, stream: int | None) -> int | None:
        try:
            segment = _Segment(size, device)
            segment.take()
        except OSError:
            return None  # torch then raises its OutOfMemoryError
        self._segments[segment.address.value] = segment
        return segment.address.value

    def _free(self, address: int, size: int, device: int, stream: int | None) -> None:
        self._segments.pop(address).free()


class Regions:
    """All that a rank can give back."""

    def __init__(self, enabled: bool) -> None:
        self.weights, self.kv = Region(enabled), Region(enabled)
        self.buffers = Region(enabled)  # activations, with constants such as RoPE's table and the adapters

    def sleep(self, keep_weights: bool) -> None:
        self.kv.sleep(save=False)
        self.buffers.sleep(save=True)
        self.weights.sleep(save=keep_weights)
