"""A mixture of experts in plain PyTorch."""

import math
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from sangam.kernels.blocked.matrix import BlockedMatrix
from sangam.kernels.exact.reference import sigmoid
from sangam.kernels.experts.tables import Experts, ExpertScratch, Matrix, expert_of
from sangam.kernels.fp8 import FP8, FP8Matrix
from sangam.kernels.matmul.reference import activate
from sangam.kernels.packed.reference import product


def choose_experts(x: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    """Each row's experts and their shares, both [rows, per_row]. A tie goes to the lower number."""
    return rank_experts(x.float() @ experts.scorer.float().T, experts)


def rank_experts(logits: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    gating = experts.gating
    scores = (sigmoid(logits) if gating.sigmoid else logits.softmax(1)).nan_to_num()
    merits = scores if experts.bias is None else scores + experts.bias
    if gating.capacity:
        blocks = functional.pad(merits, (0, 0, 0, -len(logits) % gating.block), value=-math.inf)
        left_out = _best_first(blocks.unflatten(0, (-1, gating.block)).amax(1))[:, gating.capacity :]
        merits = merits.scatter(1, left_out.repeat_interleave(gating.block, 0)[: len(logits)], -math.inf)
    if gating.kept_groups < gating.groups:
        grouped = merits.unflatten(1, (gating.groups, -1))
        dropped = _best_first(grouped.topk(2).values.sum(2))[:, gating.kept_groups :]
        merits = grouped.scatter(1, dropped[..., None].expand(-1, -1, grouped.shape[2]), -math.inf).flatten(1)
    picks = _best_first(merits)[:, : gating.chosen]
    shares = scores.gather(1, picks)
    if gating.normalized:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    if experts.factors is not None:
        shares = shares * experts.factors[picks]
    shared = torch.arange(gating.experts, gating.all_experts, device=picks.device).expand(len(picks), -1)
    return torch.cat((picks, shared), 1), functional.pad(shares * gating.scale, (0, gating.shared), value=1)


def mix_experts(
    x: Tensor | FP8Matrix,
    scored: Tensor,
    experts: Experts,
    scratch: ExpertScratch,
    gated: Tensor,
    products: Tensor,
    out: Tensor,
    epilogue: Literal["store", "add"],
) -> None:
    """The mixture's output for the rows `x`, whose experts the router picks by the rows `scored`.

    `gated` and `products` have room for a row of every pair. FP8 experts also take `x` already rounded.
    """
    picks, shares = choose_experts(scored, experts)
    x = x.dequantize() if isinstance(x, FP8Matrix) else x  # which rounds again to the same values
    total = out.to(torch.float32, copy=True) if epilogue == "add" else torch.zeros_like(out).float()
    for expert in picks.unique().tolist():
        rows, ranks = torch.where(picks == expert)
        inner = activate(_product(x[rows], expert_of(experts.gate_up, expert)), experts.activation)
        output = _product(inner, expert_of(experts.down, expert))
        total[rows] += output * shares[rows, ranks, None]
    out.copy_(total)


def rounded(x: Tensor, weight: Matrix) -> Tensor:
    """The inputs as a product with `weight` takes them."""
    if not isinstance(weight, FP8Matrix):
        return x
    in_fp8 = FP8Matrix(torch.empty_like(x, dtype=FP8), x.new_empty(len(x), dtype=torch.float32))
    in_fp8.store(x)
    return in_fp8.dequantize()


def _product(x: Tensor, weight: Matrix) -> Tensor:
    if isinstance(weight, BlockedMatrix):
        return weight.multiply(x)
    if not isinstance(weight, FP8Matrix):
        return product(x, weight)
    return (rounded(x, weight) @ weight.dequantize().T).to(x.dtype)


def _best_first(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)
