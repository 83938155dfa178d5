"""The row-wise operations in plain PyTorch."""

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
    out.copy_(source[rows])


def rms_norm(x: Tensor, norm: RMSNorm, out: Tensor) -> None:
    out.copy_(_normed(x, *norm))


def quantize(x: Tensor, norm: RMSNorm | None, out: FP8Matrix) -> None:
    out.store(x if norm is None else _normed(x, *norm))


def _normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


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
    """Rotate the queries in place, and write rotated keys and values to the pool's rows `kv_rows`.

    A negative row is padding. `cos_sin` is [positions, rotated dimensions], in the precision to
    rotate in; a head's remaining dimensions are not rotated. `norm` is applied to each query and key head
    first, and its weight is [2, head_size]: the queries', then the keys'. `query_scales` is
    [positions], and multiplies the rotated queries.
    """
    kv_heads, _, head_size = kv.pool.shape[3:]
    heads = qkv.unflatten(1, (-1, head_size))
    cos, sin = cos_sin[positions][:, None].chunk(2, -1)
    if norm is not None:
        queries, keys = heads[:, : -2 * kv_heads], heads[:, -2 * kv_heads : -kv_heads]
        for part, gain in zip((queries, keys), norm.weight, strict=True):
            part.copy_(_normed(part, gain, norm.eps))
    half = cos.shape[-1]
    low, high, rest = heads[:, :-kv_heads].to(cos.dtype).tensor_split((half, 2 * half), -1)
    rotated = torch.cat((low * cos - high * sin, high * cos + low * sin, rest), -1).to(qkv.dtype)
    heads[:, : -2 * kv_heads] = rotated[:, :-kv_heads]
    if query_scales is not None:
        heads[:, : -2 * kv_heads] *= query_scales[positions, None, None]
    store_kv(rotated[:, -kv_heads:], heads[:, -kv_heads:], kv_rows, kv, layer)


def store_kv(keys: Tensor, values: Tensor, kv_rows: Tensor, kv: PagedKV, layer: int) -> None:
    real = kv_rows >= 0
    pages, offsets = kv_rows[real] // kv.page_size, kv_rows[real] % kv.page_size
    keys, values = keys[real], values[real]
    # Tiles read past a sequence's end with weight 0, and 0 * NaN would pass a fault to the next owner.
    # So a value that is not finite spoils its key instead, which only the rows that attend to it notice.
    kv.pool[layer, 0][pages, :, offsets] = keys + 0 * values
    kv.pool[layer, 1][pages, :, offsets] = values.nan_to_num(0, 0, 0)


def copy_pages(source: Tensor, source_pages: Tensor, target: Tensor, target_pages: Tensor) -> None:
    """Copy pages between two pools of [layers, 2, pages, ...] with the same number of layers."""
    for layer in range(len(target)):
        target[layer][:, target_pages] = source[layer][:, source_pages]
