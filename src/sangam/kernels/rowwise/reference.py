"""The row-wise operations in plain PyTorch."""

import functools
import math
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from sangam.kernels.attention.tables import PagedKV
from sangam.kernels.fp8 import FP8Matrix


class RMSNorm(NamedTuple):
    weight: Tensor
    eps: float


def embed(tokens: Tensor, index: Tensor, embedding: Tensor, mask_id: int, out: Tensor) -> None:
    ids = tokens[index]
    torch.index_select(embedding, 0, torch.where(ids < 0, mask_id, ids), out=out)


def gather(source: Tensor, rows: Tensor, out: Tensor) -> None:
    torch.index_select(source, 0, rows, out=out)


def rms_norm(x: Tensor, norm: RMSNorm, out: Tensor) -> None:
    torch.mul(unit_rows(x, norm.eps), norm.weight, out=out)


def quantize(x: Tensor, norm: RMSNorm | None, out: FP8Matrix) -> None:
    out.store(x if norm is None else unit_rows(x, norm.eps) * norm.weight)


def unit_rows(x: Tensor, eps: float) -> Tensor:
    """`x` divided by its root mean square, computed in float32. PyTorch's `rms_norm` is slower."""
    wide = x.float()
    squares: Tensor = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_()
    return (wide * squares.div_(x.shape[-1]).add_(eps).rsqrt_()).to(x.dtype)


def rope_and_store(
    qkv: Tensor,
    positions: Tensor,
    kv_rows: Tensor,
    cos_sin: Tensor,
    kv: PagedKV,
    layer: int,
    norm: RMSNorm | None = None,
    query_scales: Tensor | None = None,
) -> None:
    """Rotate the queries and keys in place, and write the keys and values to the pool's rows `kv_rows`.

    A negative row is padding. `cos_sin` is [positions, rotated dimensions], in the precision to
    rotate in; a head's remaining dimensions are not rotated. `norm` is applied to each query and key head
    first, and its weight is [2, head_size]: the queries', then the keys'. `query_scales` is
    [positions], and multiplies the rotated queries.
    """
    kv_heads, _, head_size = kv.pool.shape[3:]
    heads = qkv.unflatten(1, (-1, head_size))
    count = heads.shape[1] - 2 * kv_heads
    if norm is not None:
        unit = unit_rows(heads[:, :-kv_heads], norm.eps)
        torch.mul(unit[:, :count], norm.weight[0], out=heads[:, :count])
        torch.mul(unit[:, count:], norm.weight[1], out=heads[:, count:-kv_heads])
    cos, sin = cos_sin.index_select(0, positions)[:, None].chunk(2, -1)
    rotated = heads[:, :-kv_heads, : cos_sin.shape[1]]
    low, high = (wide := rotated.to(cos.dtype)).chunk(2, -1)
    low_sin = low * sin
    low.mul_(cos).sub_(high * sin)  # `addcmul` may round a thread's last few elements differently
    high.mul_(cos).add_(low_sin)
    if wide is not rotated:
        rotated.copy_(wide)
    if query_scales is not None:
        heads[:, :count] *= query_scales[positions, None, None]
    store_kv(heads[:, count:].unflatten(1, (2, -1)).permute(1, 2, 0, 3), kv_rows, kv, layer)


def store_kv(keys_values: Tensor, kv_rows: Tensor, kv: PagedKV, layer: int) -> None:
    """`keys_values` is [2, kv_heads, rows, head_size]."""
    # Tiles read past a sequence's end with weight 0, and 0 * NaN would pass a fault to the next owner.
    # So a value that is not finite spoils its key instead, which only the rows that attend to it notice.
    if not math.isfinite(keys_values[1].sum()):
        keys, values = keys_values
        keys_values = torch.stack((keys + 0 * values, values.nan_to_num(0, 0, 0)))
    for rows, page, offsets in _runs(tuple(kv_rows.tolist()), kv.page_size):
        kv.pool[layer, :, page, :, offsets] = keys_values[:, :, rows]


@functools.lru_cache(2)  # every layer of a step asks the same, for one pool or two
def _runs(kv_rows: tuple[int, ...], page_size: int) -> list[tuple[slice, int, slice]]:
    """The runs of rows that go to consecutive places in one page, each with that page and those places."""
    runs = []
    for (page, shift), run in groupby(
        range(len(kv_rows)), lambda i: (kv_rows[i] // page_size, kv_rows[i] - i)
    ):
        rows, shift = list(run), shift - page * page_size
        if page >= 0:
            runs.append((slice(rows[0], rows[-1] + 1), page, slice(rows[0] + shift, rows[-1] + 1 + shift)))
    return runs


def copy_pages(source: Tensor, source_pages: Tensor, target: Tensor, target_pages: Tensor) -> None:
    """Copy pages between two pools of [layers, 2, pages, ...] with the same number of layers."""
    for layer in range(len(target)):
        target[layer][:, target_pages] = source[layer][:, source_pages]
