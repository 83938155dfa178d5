"""Products and attention that give the same bits whatever the batch, the chunks, the threads and the ranks.

The operands of a product are rounded to 26 bits below their rows' lengths, which is about as fine as float32.
Every partial sum then fits float64's 53 bits. So nothing is rounded, and BLAS may add in any order.
"""

import math

import torch
from torch import Tensor

from sangam.kernels.matmul.epilogue import Activation

_SHIFT = 1.5 * 2**26  # in float64, the last bit of a sum with this stands for 2**-26
_SLAB = 2**22  # about the most elements of a temporary


def product(x: Tensor, weight: Tensor, pieces: int = 1) -> Tensor:
    """`x @ weight.T` in float32, as [pieces, rows, outputs]: a term for each equal part of the inputs."""
    left = _on_grid(x.unflatten(1, (pieces, -1))).transpose(0, 1)
    slabs = weight.unflatten(1, (pieces, -1)).split(max(_SLAB // max(x.shape[1], pieces * len(x)), 1))
    return torch.cat([(left @ _on_grid(slab).permute(1, 2, 0)).float() for slab in slabs], 2)


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    """PyTorch's own GELU rounds the last few elements of a tensor differently from the others."""
    assert activation != "silu"
    gate, up = gate_up[:, 0::2], gate_up[:, 1::2]
    inner = math.sqrt(2 / math.pi) * (gate + 0.044715 * gate * gate * gate)
    return 0.5 * gate * (1 + inner.tanh_()) * up


def mix(queries: Tensor, key: Tensor, value: Tensor, seen: Tensor | None, scale: float | None) -> Tensor:
    """Attention, for values whose root mean square is at most 1. Their grid must not depend on the keys."""
    assert scale == 1
    _, kv_heads, keys, size = key.shape
    key, value = _on_grid(key[0]), _on_grid(value[0], math.sqrt(size))
    query = _on_grid(queries.unflatten(1, (kv_heads, -1, size))).transpose(0, 1)
    at_once, mixed = max(_SLAB // (keys * queries.shape[1] // size), 1), []
    for start in range(0, len(queries), at_once):
        rows = slice(start, start + at_once)
        scores = (query[:, rows].flatten(1, 2) @ key.mT).unflatten(1, (-1, query.shape[2]))
        if seen is not None:
            scores.masked_fill_(~seen[rows, None], -math.inf)
        weights = _on_grid((scores - scores.amax(-1, keepdim=True)).exp_(), 1)
        weights = _on_grid(weights / weights.sum(-1, keepdim=True), 1)
        mixed.append((weights.flatten(1, 2) @ value).unflatten(1, (-1, query.shape[2])))
    return torch.cat(mixed, 1).transpose(0, 1).flatten(1).float()


def _on_grid(x: Tensor, length: float | None = None) -> Tensor:
    """A copy in float64, rounded to 2**-26 of the power of two at or above `length`, or its rows' lengths."""
    wide = x.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
    if length is None:
        power = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).log2_().ceil_().exp2_()
    else:
        power = 2.0 ** math.ceil(math.log2(length))
    return wide.add_(power, alpha=_SHIFT).sub_(power, alpha=_SHIFT)
