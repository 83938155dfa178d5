"""Products and attention that give the same bits whatever the batch, the chunks, the threads and the ranks.

The operands of a product are rounded to 26 bits below their rows' lengths, which is about as fine as float32.
Every partial sum then fits float64's 53 bits. So nothing is rounded, and BLAS may add in any order.
"""

import math

import torch
from torch import Tensor

from sangam.kernels.fp8 import FP8Matrix
from sangam.kernels.matmul.epilogue import Activation
from sangam.kernels.packed.matrix import PackedMatrix

_SHIFT = 1.5 * 2**26  # in float64, the last bit of a sum with this stands for 2**-26
_SLAB = 2**18  # about so many elements of a temporary stay in a CPU's cache
_FEWEST_SLAB_ROWS = 64  # with fewer, BLAS waits for memory


def product(x: Tensor, weight: Tensor | FP8Matrix | PackedMatrix) -> Tensor:
    """`x @ weight.T` in float32."""
    return terms(x, weight, 1)[0]


def terms(x: Tensor, weight: Tensor | FP8Matrix | PackedMatrix, pieces: int) -> Tensor:
    """The product as [pieces, rows, outputs]: a term for each equal part of the inputs."""
    left, outputs = _on_grid(x.unflatten(1, (pieces, -1))).transpose(0, 1), weight.shape[0]
    out = left.new_empty(pieces, len(x), outputs, dtype=torch.float32)
    at_once = max(_SLAB // x.shape[1], _FEWEST_SLAB_ROWS)
    for slab in (slice(start, start + at_once) for start in range(0, outputs, at_once)):
        part = weight.at(slab) if isinstance(weight, FP8Matrix) else weight[slab]
        plain = part if isinstance(part, Tensor) else part.dequantize()
        out[..., slab] = left @ _on_grid(plain.unflatten(1, (pieces, -1))).permute(1, 2, 0)
    return out


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    """In float32. PyTorch's own round the last few elements of a tensor differently from the others."""
    gate, up = gate_up[:, 0::2].float().contiguous(), gate_up[:, 1::2]
    if activation == "silu":
        return gate * sigmoid(gate) * up
    inner = math.sqrt(2 / math.pi) * (gate + 0.044715 * gate * gate * gate)
    return 0.5 * gate * (1 + inner.tanh_()) * up


def sigmoid(x: Tensor) -> Tensor:
    return (-x).exp_().add_(1).reciprocal_()


def entropy(probabilities: Tensor) -> Tensor:
    """Of each row. PyTorch shares out a sum among threads by the number of rows, so this one is exact."""
    summands: Tensor = torch.special.entr(probabilities)
    return _on_grid(summands, 2.0**-21).sum(-1).float()  # 53 bits then hold any entropy


def mix(queries: Tensor, key: Tensor, value: Tensor, seen: Tensor | None, scale: float | None) -> Tensor:
    """Attention. No grid depends on keys that the row does not see."""
    _, kv_heads, keys, size = key.shape
    # Each value's magnitude goes into its weight, which leaves all the values on one grid.
    magnitudes = _power_above(value[0].double()).clamp_(min=2.0**-126)
    key, value = _on_grid(key[0]), _on_grid(value[0] / magnitudes, 1)
    query = _on_grid(queries.unflatten(1, (kv_heads, -1, size))).transpose(0, 1)
    group, mixed = query.shape[2], []
    at_once = max(_SLAB // (keys * kv_heads * group), _FEWEST_SLAB_ROWS // group, 1)
    for start in range(0, len(queries), at_once):
        rows = slice(start, start + at_once)
        scores = (query[:, rows].flatten(1, 2) @ key.mT).mul_(size**-0.5 if scale is None else scale)
        if seen is not None:
            scores.unflatten(1, (-1, group)).masked_fill_(~seen[rows, None], -math.inf)
        weights = _round(scores.sub_(scores.amax(-1, keepdim=True)).exp_(), 2.0**-5)
        total = weights.sum(-1, keepdim=True)
        bound = weights.mul_(magnitudes.mT).amax(-1, keepdim=True)
        bound *= _round(weights / bound, 1).sum(-1, keepdim=True)
        weights = _round(weights, bound.log2_().ceil_().exp2_())
        mixed.append((weights @ value).div_(total).unflatten(1, (-1, group)))
    return torch.cat(mixed, 1).transpose(0, 1).flatten(1).float()


def _on_grid(x: Tensor, power: float | None = None) -> Tensor:
    """A copy in float64, rounded to 2**-26 of a power of two: by default the one above each row's length."""
    wide = x.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    return _round(wide, _power_above(wide) if power is None else power)


def _power_above(rows: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return lengths.log2_().ceil_().exp2_()


def _round(wide: Tensor, power: Tensor | float) -> Tensor:
    return wide.add_(power, alpha=_SHIFT).sub_(power, alpha=_SHIFT)
