"""Measures the memory that is really free on a worker's device."""

from pathlib import Path

import psutil
import torch

from sangam.core.scheduling.sizing import MemoryBudget, usable_gpu_bytes

_CPU_POOL_SHARE = 0.5  # the reference kernels and the rest of the machine need the remainder


def measure_memory(device: torch.device, utilization: float, share: float = 1.0) -> MemoryBudget:
    """The memory that this worker may use. `share` is its part of a device that several use."""
    if device.type != "cuda":
        return MemoryBudget(str(device), int(_free_host_memory() * share), _CPU_POOL_SHARE)
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * utilization * share) - torch.cuda.memory_reserved(device)
    advice = ", raise --gpu-memory-utilization, or free the GPU"
    return MemoryBudget(str(device), usable_gpu_bytes(allowed, free), advice=advice)


def _free_host_memory() -> int:
    free = int(psutil.virtual_memory().available)
    try:  # a container's limit does not show in the machine's figures
        cgroup = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        return min(free, int((cgroup / "memory.max").read_text()) - int(usage["anon"]))
    except (OSError, ValueError, KeyError):
        return free
