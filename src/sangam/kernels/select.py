"""Picks the Triton backend where the device and the model allow it, and otherwise the reference."""

import importlib.util
import logging

import torch

from sangam.kernels.backend import Kernels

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
    elif head_size not in (32, 64, 128, 256, 512):
        obstacle = f"the fused kernels do not take heads of size {head_size}"
    else:
        from sangam.kernels.gpu import GPU
        from sangam.kernels.triton_backend import TritonKernels

        return TritonKernels(
            heads, kv_heads, head_size, dtype, GPU(gpu.major == 9, gpu.multi_processor_count), device
        )
    logger.warning("Using plain PyTorch operations, which are slower: %s.", obstacle)
    return Kernels()
