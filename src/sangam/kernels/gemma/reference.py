"""DiffusionGemma's row-wise operations in plain PyTorch. Each computes in float32, and rounds once.

`is_open` has a 1 for each row that is being denoised, and a 0 for each that is being encoded.
"""

import torch
from torch import Tensor

from sangam.kernels.attention.tables import PagedKV
from sangam.kernels.fp8 import FP8Matrix
from sangam.kernels.gemma.tables import Branch, NormedCopy
from sangam.kernels.rowwise.reference import RMSNorm, store_kv


def add_signal(hidden: Tensor, scale: float, signal: Tensor, is_open: Tensor, eps: float) -> None:
    """Scale the embeddings in `hidden`. To an open row's, add its `signal`, and norm the sum."""
    scaled = hidden.float() * scale
    hidden.copy_(torch.where(is_open[:, None] > 0, _unit(scaled + signal, eps), scaled))


def add_attention(
    hidden: Tensor, attention: Branch, dense: NormedCopy, experts: NormedCopy, router: NormedCopy, eps: float
) -> None:
    """Add the normed branch, and write the inputs of both MLPs. The router's is divided by sqrt(width)."""
    unit = _unit(hidden.copy_(hidden + _normed(attention, eps)), eps)
    _write(unit, dense)
    _write(unit, experts)
    _write(unit * hidden.shape[1] ** -0.5, router)


def add_mlps(
    hidden: Tensor,
    dense: Branch,
    experts: Branch,
    gain: Tensor,
    scalars: Tensor,
    is_open: Tensor | None,
    copy: NormedCopy,
    eps: float,
) -> None:
    """Add the normed sum of both branches, and multiply by `scalars[is_open]`. None is all rows open."""
    both = Branch(_normed(dense, eps) + _normed(experts, eps), gain)
    hidden.copy_((hidden + _normed(both, eps)) * scalars[1 if is_open is None else is_open[:, None]])
    _write(_unit(hidden, eps), copy)


def norm_heads_and_store(
    qkv: Tensor,
    heads: int,
    positions: Tensor,
    kv_rows: Tensor,
    cos_sin: Tensor,
    kv: PagedKV,
    layer: int,
    norm: RMSNorm,
) -> None:
    """As `rope_and_store`, with three differences.

    Values are normed too, with no weight. They are a row's last heads, which are its keys if it has no
    more. And dimension i always pairs with i + head_size / 2, however few of the pairs turn.
    """
    kv_heads, _, head_size = kv.pool.shape[3:]
    unit = _unit(qkv.unflatten(1, (-1, head_size)), norm.eps)
    normed = torch.cat((unit[:, :heads] * norm.weight[0], unit[:, heads:][:, :kv_heads] * norm.weight[1]), 1)
    cos, sin = cos_sin[positions][:, None].chunk(2, -1)
    low, high = (half[..., : cos.shape[-1]] for half in normed.chunk(2, -1))
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin
    qkv[:, : heads * head_size] = normed[:, :heads].flatten(1)
    keys_values = torch.stack((normed[:, heads:], unit[:, -kv_heads:])).to(qkv.dtype)
    store_kv(keys_values.transpose(1, 2), kv_rows, kv, layer)


def scatter(source: Tensor, rows: Tensor, out: Tensor) -> None:
    """Copy each row of `source` to `out[row]`, unless its row is negative."""
    out[rows[rows >= 0]] = source[rows >= 0]


def _unit(x: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)


def _normed(branch: Branch, eps: float) -> Tensor:
    return _unit(branch.rows, eps) * branch.gain


def _write(unit: Tensor, copy: NormedCopy) -> None:
    (copy.out.store if isinstance(copy.out, FP8Matrix) else copy.out.copy_)(unit * copy.gain)
