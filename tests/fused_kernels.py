"""What the tests of the Triton kernels share."""

import math

import pytest
import torch
from engines import FUSED_DEVICE as DEVICE

pytest.importorskip("triton")
from sangam.kernels.gpu import GPU
from sangam.kernels.triton_backend import TritonKernels

ON_GPU = DEVICE.type == "cuda"
HAS_HOPPER = not ON_GPU or torch.cuda.get_device_capability()[0] == 9
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter lacks bfloat16
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def fused(
    heads=4, kv_heads=4, head_size=64, dtype=torch.float32, hopper=False, processors=132, deterministic=False
):
    if hopper and not HAS_HOPPER:
        pytest.skip("needs a Hopper GPU")
    gpu = GPU(hopper, processors, not ON_GPU, deterministic)
    return TritonKernels(heads, kv_heads, head_size, dtype, gpu, DEVICE)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def poisoned(*shape, dtype):
    return torch.full(shape, math.nan, dtype=dtype, device=DEVICE)
