"""The backend of --deterministic on a CPU, which an unquantized DiffusionGemma in float32 always has.

Self-conditioning feeds each pass's rounding into the next, where it can grow until it changes tokens. So a
seed gives the same reply only if every pass gives the same bits.
"""

from functools import partial
from typing import Literal

import torch
from torch import Tensor

from sangam.kernels.attention import reference as attention
from sangam.kernels.attention.tables import AttentionShape
from sangam.kernels.backend import Kernels
from sangam.kernels.blocked.matrix import BlockedMatrix
from sangam.kernels.exact.reference import activate, mix, product, terms
from sangam.kernels.experts.reference import rank_experts, rounded
from sangam.kernels.experts.tables import Experts, ExpertScratch, Matrix, expert_of
from sangam.kernels.fp8 import FP8Matrix
from sangam.kernels.lora import reference as lora
from sangam.kernels.matmul.epilogue import Epilogue, is_gated


class ExactKernels(Kernels):
    deterministic = True

    def __init__(self, shards: int = 0) -> None:
        """With `shards`, DiffusionGemma's results do not depend on the number of ranks either.

        This rank's part of the model could be split into so many more, and each product that ranks split is
        cut so. Its terms are float32, and are summed in float64, whose 29 spare bits keep that sum exact too.
        """
        super().__init__()
        self._shards, self.term_dtype = shards, torch.float64 if shards else None
        self.matmul_fp8 = self.matmul_packed = self._multiply
        self.mix_experts = self._mix_experts
        self.attention = partial(attention.attention, mix=mix)
        self.lora_shrink = partial(lora.shrink, product=product)
        self.lora_expand = partial(lora.expand, product=product, activate=activate)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, scratch: Tensor, out: Tensor, epilogue: Epilogue
    ) -> None:
        self._multiply(x, weight, bias, out, epilogue)

    def attention_for(self, shape: AttentionShape) -> attention.PlainAttention:
        return attention.PlainAttention(shape, mix)

    def _multiply(
        self, x: Tensor | FP8Matrix, weight: Matrix, bias: Tensor | None, out: Tensor, epilogue: Epilogue
    ) -> None:
        each = _terms(x, weight, self._shards if out.dtype == self.term_dtype else 1)
        total = each[0] if len(each) == 1 else each.sum(0, dtype=out.dtype)
        if bias is not None:
            total += bias
        if epilogue == "add":
            total += out
        out.copy_(activate(total, epilogue) if is_gated(epilogue) else total)

    def _mix_experts(
        self,
        x: Tensor | FP8Matrix,
        scored: Tensor,
        experts: Experts,
        scratch: ExpertScratch,
        gated: Tensor,
        products: Tensor,
        out: Tensor,
        epilogue: Literal["store", "add"],
    ) -> None:
        picks, shares = rank_experts(product(scored, experts.scorer), experts)
        x = x.dequantize() if isinstance(x, FP8Matrix) else x
        total = torch.zeros_like(out, dtype=self.term_dtype or torch.float32)
        for expert in picks.unique().tolist():
            rows, ranks = torch.where(picks == expert)
            gate_up, down = expert_of(experts.gate_up, expert), expert_of(experts.down, expert)
            inner = activate(_terms(rounded(x[rows], gate_up), gate_up, 1)[0], experts.activation)
            each = _terms(rounded(inner, down), down, self._shards or 1) * shares[rows, ranks, None]
            total[rows] += each.sum(0, dtype=total.dtype)
        out.copy_(total + out if epilogue == "add" else total)


def _terms(x: Tensor | FP8Matrix, weight: Matrix, pieces: int) -> Tensor:
    assert not isinstance(weight, BlockedMatrix)  # only oneDNN multiplies those
    return terms(x.dequantize() if isinstance(x, FP8Matrix) else x, weight, pieces)
