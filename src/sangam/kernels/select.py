"""Picks the kernels for a device."""

import importlib.util
import logging

import torch

from sangam.kernels.reference import Kernels

logger = logging.getLogger(__name__)


def select_kernels(
    heads: int, kv_heads: int, head_size: int, dtype: torch.dtype, device: torch.device
) -> Kernels:
    if device.type != "cuda":
        return Kernels()
    gpu = torch.cuda.get_device_properties(device)
    if importlib.util.find_spec("triton") is None:
        obstacle = "Triton is not installed"
    elif gpu.major < 8:
        obstacle = f"Triton does not support the {gpu.name}"
    elif head_size not in (32, 64, 128):
        obstacle = f"the fused kernels do not take heads of size {head_size}"
    else:
        from sangam.kernels.fused.backend import FusedKernels, choose_tiling

        hopper = gpu.major == 9
        tiling = choose_tiling(heads, kv_heads, dtype, hopper, gpu.multi_processor_count)
        return FusedKernels(tiling, kv_heads, head_size, hopper and dtype != torch.float32, device)
    logger.warning("Using plain PyTorch operations, which are slower: %s.", obstacle)
    return Kernels()
