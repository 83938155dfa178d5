"""DiffusionGemma's row-wise Triton kernels against their references."""

import pytest
import torch
from fused_kernels import DEVICE, HALF, TOLERANCE, fused, poisoned, randn

from sangam.kernels.attention.tables import PagedKV
from sangam.kernels.backend import Kernels
from sangam.kernels.fp8 import FP8, FP8Matrix
from sangam.kernels.gemma.tables import Branch, NormedCopy
from sangam.kernels.rowwise.reference import RMSNorm

ROWS, WIDTH, EPS = 3, 2816, 0.01


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_same(run, dtype):
    """`run(kernels)` draws its inputs, and returns its outputs."""
    results = []
    for kernels in (fused(dtype=dtype), Kernels()):
        torch.manual_seed(0)
        results.append(run(kernels))
    for actual, expected in zip(*results, strict=True):
        if isinstance(actual, FP8Matrix):
            # The interpreter rounds a few values into the wrong binade.
            close = torch.isclose(actual.dequantize(), expected.dequantize(), rtol=0.13, atol=0.01)
            assert close.float().mean() > 0.95
            actual, expected = actual.scales, expected.scales
        tolerance = 2 * TOLERANCE[dtype]
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize(("dtype", "fp8", "is_open"), [(torch.float32, False, [1, 0, 1]), (HALF, True, None)])
def test_branches(dtype, fp8, is_open):
    def branch():
        return Branch(3 * randn(ROWS, WIDTH, dtype=dtype), randn(WIDTH, dtype=dtype))

    def copy(rounded):
        out = poisoned(ROWS, WIDTH, dtype=FP8 if rounded else dtype)
        scales = poisoned(ROWS, dtype=torch.float32)
        return NormedCopy(randn(WIDTH, dtype=dtype), FP8Matrix(out, scales) if rounded else out)

    def run(kernels):
        first, second, third = randn(3, ROWS, WIDTH, dtype=dtype)
        copies = copy(fp8), copy(fp8), copy(False), copy(fp8)
        kernels.add_signal(first, 53.0, 50 * branch().rows, ints([0, 1, 1]), EPS)
        kernels.add_attention(second, branch(), *copies[:3], EPS)
        scalars, modes = first.new_tensor([0.25, 1.5]), is_open and ints(is_open)
        kernels.add_mlps(third, branch(), branch(), branch().gain, scalars, modes, copies[3], EPS)
        return first, second, third, *(one.out for one in copies)

    assert_same(run, dtype)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "stored", "head_size", "turning", "dtype"),
    [(16, 8, 32, 256, 128, HALF), (16, 2, 18, 512, 64, torch.float32), (3, 3, 9, 32, 5, torch.float32)],
)
def test_norm_heads_and_store(heads, kv_heads, stored, head_size, turning, dtype):
    def run(kernels):
        qkv, norm = randn(4, stored * head_size, dtype=dtype), RMSNorm(randn(2, head_size, dtype=dtype), EPS)
        qkv[3, -1] = torch.nan
        kv = PagedKV(randn(2, 2, 3, kv_heads, 16, head_size, dtype=dtype), ints([[0]]))
        cos_sin = randn(9, 2 * turning, dtype=dtype).sin()
        kernels.norm_heads_and_store(
            qkv, heads, ints([8, 0, 3, 1]), ints([47, -1, 16, 2]), cos_sin, kv, 1, norm
        )
        assert kv.pool[:, 1].isfinite().all() and kv.pool[1, 0, 0, -1, 2].isnan().all()
        return qkv[:, : heads * head_size], kv.pool

    assert_same(run, dtype)


def test_scatter_skips_padding():
    def run(kernels):
        out = randn(6, WIDTH, dtype=HALF)
        kernels.scatter(randn(3, WIDTH, dtype=HALF), ints([4, -1, 0]), out[1:])
        return [out]

    assert_same(run, HALF)
