"""Launches DiffusionGemma's row-wise kernels."""

import math

from torch import Tensor
from triton import JITFunction, next_power_of_2

from sangam.kernels.attention.tables import PagedKV
from sangam.kernels.fp8 import FP8Matrix
from sangam.kernels.gemma import kernel
from sangam.kernels.gemma.tables import Branch, NormedCopy
from sangam.kernels.gpu import GPU
from sangam.kernels.rowwise.reference import RMSNorm

_HEAD_BLOCK = 1024  # the most dimensions that one program rotates


def add_signal(gpu: GPU, hidden: Tensor, scale: float, signal: Tensor, is_open: Tensor, eps: float) -> None:
    _for_each_row(gpu, kernel.add_signal, hidden, signal, is_open, scale, eps)


def add_attention(
    gpu: GPU,
    hidden: Tensor,
    attention: Branch,
    dense: NormedCopy,
    experts: NormedCopy,
    router: NormedCopy,
    eps: float,
) -> None:
    copies = *_flat(dense), *_flat(experts), *router
    _for_each_row(gpu, kernel.add_attention, hidden, *attention, *copies, hidden.shape[1] ** -0.5, eps)


def add_mlps(
    gpu: GPU,
    hidden: Tensor,
    dense: Branch,
    experts: Branch,
    gain: Tensor,
    scalars: Tensor,
    is_open: Tensor | None,
    copy: NormedCopy,
    eps: float,
) -> None:
    _for_each_row(gpu, kernel.add_mlps, hidden, *dense, *experts, gain, scalars, is_open, *_flat(copy), eps)


def norm_heads_and_store(
    gpu: GPU,
    qkv: Tensor,
    heads: int,
    positions: Tensor,
    kv_rows: Tensor,
    cos_sin: Tensor,
    kv: PagedKV,
    layer: int,
    norm: RMSNorm,
) -> None:
    kv_heads, page_size, head_size = kv.pool.shape[3:]
    block = math.gcd(kv_heads, _HEAD_BLOCK // head_size)
    kernel.norm_heads_and_store[len(qkv), (heads + kv_heads) // block](
        qkv, positions, kv_rows, cos_sin, *kv.pool[layer], *norm,
        qkv.shape[1] // head_size, heads, kv_heads, head_size, cos_sin.shape[1] // 2, page_size, block,
        gpu.native_hopper, launch_pdl=gpu.native_hopper,
    )  # fmt: skip


def scatter(source: Tensor, rows: Tensor, out: Tensor) -> None:
    count, width = source.shape
    kernel.scatter[count,](source, rows, out, width, next_power_of_2(width))


def _for_each_row(gpu: GPU, program: JITFunction, hidden: Tensor, *arguments: object) -> None:
    (rows, width), early = hidden.shape, gpu.native_hopper
    program[rows,](hidden, *arguments, width, next_power_of_2(width), early, num_warps=8, launch_pdl=early)


def _flat(copy: NormedCopy) -> tuple[Tensor | None, ...]:
    """The gain, the values, and the scales of FP8 values."""
    return (copy.gain, *copy.out) if isinstance(copy.out, FP8Matrix) else (copy.gain, copy.out, None)
