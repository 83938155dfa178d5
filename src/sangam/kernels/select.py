"""Picks the Triton backend where the device and the model allow it, and otherwise the reference."""

import importlib.util
import logging

import torch

from sangam.core.errors import ConfigError
from sangam.kernels.backend import Kernels
from sangam.kernels.exact.backend import ExactKernels

logger = logging.getLogger(__name__)


def select_kernels(
    heads: int,
    kv_heads: int,
    head_size: int,
    dtype: torch.dtype,
    device: torch.device,
    deterministic: bool = False,
) -> Kernels:
    if device.type != "cuda":
        return ExactKernels() if deterministic else Kernels()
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

        properties = GPU(gpu.major == 9, gpu.multi_processor_count, deterministic=deterministic)
        return TritonKernels(heads, kv_heads, head_size, dtype, properties, device)
    if deterministic:
        raise ConfigError(f"--deterministic needs the fused kernels or --device cpu, and {obstacle}")
    logger.warning("Using plain PyTorch operations, which are slower: %s.", obstacle)
    return Kernels()
