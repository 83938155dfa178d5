"""Sizes the KV pool from the memory that is really free."""

from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.models.spec import ModelSpec

_GIB = 2**30
_CUDA_CONTEXT = _GIB // 2
_GPU_RESERVE = _GIB  # for graphs, cuBLAS, kernels loaded late and transfer buffers
_CPU_POOL_SHARE = 0.5  # the reference kernels and the rest of the machine need the remainder
_MAX_POOL_ROWS = 2**31 - 1  # the attention kernel numbers the pool's rows in 32 bits


@dataclass(frozen=True)
class MemoryBudget:
    """What one worker may still allocate on its device."""

    device: torch.device
    available: int

    @classmethod
    def measure(cls, device: torch.device, utilization: float, share: float) -> "MemoryBudget":
        """`share` is this worker's part of a device that several use."""
        if device.type != "cuda":
            return cls(device, int(_free_host_memory() * share))
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * utilization * share) - _CUDA_CONTEXT - torch.cuda.memory_reserved(device)
        return cls(device, max(min(allowed, free) - _GPU_RESERVE, 0))

    def take(self, size: int, what: str, remedy: str) -> "MemoryBudget":
        """What is left after `size` bytes."""
        if size > self.available:
            if self.device.type == "cuda":
                remedy += ", raise --gpu-memory-utilization, or free the GPU"
            raise ConfigError(
                f"too little memory on {self.device}: {size / _GIB:.2f} GiB are needed for {what}, and "
                f"{self.available / _GIB:.2f} GiB are available; {remedy}"
            )
        return MemoryBudget(self.device, self.available - size)


def pool_pages(
    budget: MemoryBudget, spec: ModelSpec, dtype: torch.dtype, settings: Settings, max_length: int
) -> int:
    page_bytes = spec.layers * 2 * spec.kv_size * settings.page_size * dtype.itemsize
    per_request = -(-max_length // settings.page_size)
    addressable = _MAX_POOL_ROWS // (spec.layers * 2 * spec.kv_heads * settings.page_size)
    if settings.kv_cache_tokens is not None:
        pages = -(-settings.kv_cache_tokens // settings.page_size)
        budget.take(pages * page_bytes, "the KV pool", "lower --kv-cache-tokens")
        return min(pages, addressable)
    budget.take(per_request * page_bytes, f"the KV of {max_length} tokens", "lower --max-model-len")
    usable = budget.available if budget.device.type == "cuda" else int(budget.available * _CPU_POOL_SHARE)
    return min(max(usable // page_bytes, per_request), settings.max_num_seqs * per_request, addressable)


def _free_host_memory() -> int:
    free = int(psutil.virtual_memory().available)
    try:  # a container's limit does not show in the machine's figures
        cgroup = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        return min(free, int((cgroup / "memory.max").read_text()) - int(usage["anon"]))
    except (OSError, ValueError, KeyError):
        return free
