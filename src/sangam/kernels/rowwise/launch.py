"""Launches the row-wise kernels."""

import math

import triton
from torch import Tensor

from sangam.kernels.attention.tables import PagedKV
from sangam.kernels.fp8 import FP8Matrix
from sangam.kernels.gpu import GPU
from sangam.kernels.rowwise import kernel
from sangam.kernels.rowwise.reference import RMSNorm

_COPY_BLOCK = 8192


def embed(tokens: Tensor, index: Tensor, embedding: Tensor, mask_id: int, out: Tensor) -> None:
    rows, width = out.shape
    kernel.embed[rows,](tokens, index, embedding, out, mask_id, width, triton.next_power_of_2(width))


def gather(source: Tensor, rows: Tensor, out: Tensor) -> None:
    count, width = out.shape
    kernel.gather[count,](source, source.stride(0), rows, out, width, triton.next_power_of_2(width))


def rms_norm(gpu: GPU, x: Tensor, norm: RMSNorm | None, out: Tensor, scales: Tensor | None = None) -> None:
    (rows, width), (weight, eps) = x.shape, norm or (None, 0.0)
    block = triton.next_power_of_2(width)
    kernel.scale_rows[rows,](
        x, weight, out, scales, eps, width, block, gpu.native_hopper,
        num_warps=16 if block > 8192 else 8, launch_pdl=gpu.native_hopper,
    )  # fmt: skip


def quantize(gpu: GPU, x: Tensor, norm: RMSNorm | None, out: FP8Matrix) -> None:
    rms_norm(gpu, x, norm, *out)


def rope_and_store(
    gpu: GPU,
    qkv: Tensor,
    positions: Tensor,
    kv_rows: Tensor,
    cos_sin: Tensor,
    kv: PagedKV,
    layer: int,
    norm: RMSNorm | None = None,
    query_scales: Tensor | None = None,
) -> None:
    kv_heads, page_size, head_size = kv.pool.shape[3:]
    heads = qkv.shape[1] // head_size - 2 * kv_heads
    keys, values = kv.pool[layer]
    gains, eps = norm or (None, 0.0)
    kernel.rope_and_store[len(qkv), triton.cdiv(heads + kv_heads, 16)](
        qkv, positions, kv_rows, cos_sin, keys, values, gains, query_scales, eps,
        heads, kv_heads, head_size, cos_sin.shape[1], page_size, 16, gpu.native_hopper,
        launch_pdl=gpu.native_hopper,
    )  # fmt: skip


def copy_pages(source: Tensor, source_pages: Tensor, target: Tensor, target_pages: Tensor) -> None:
    copy_pages_at(source.data_ptr(), source.shape[2], source_pages, target, target_pages)


def copy_pages_at(
    address: int, source_size: int, source_pages: Tensor, target: Tensor, target_pages: Tensor
) -> None:
    """`copy_pages` from a pool of `source_size` pages that is known only by its address."""
    elements = math.prod(target.shape[3:])
    kernel.copy_pages[len(target_pages), 2 * len(target), triton.cdiv(elements, _COPY_BLOCK)](
        address, source_size, source_pages, target, target.shape[2], target_pages, elements, _COPY_BLOCK
    )
