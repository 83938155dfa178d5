"""The backend of an unquantized DiffusionGemma in float32 on a CPU.

Self-conditioning feeds each pass's rounding into the next, where it can grow until it changes tokens. So a
seed gives the same reply only if every pass gives the same bits.
"""

from typing import Literal

import torch
from torch import Tensor

from sangam.kernels.attention.reference import PlainAttention
from sangam.kernels.attention.tables import AttentionShape
from sangam.kernels.backend import Kernels
from sangam.kernels.exact.reference import activate, mix, product
from sangam.kernels.experts.reference import rank_experts
from sangam.kernels.experts.tables import Experts, ExpertScratch
from sangam.kernels.fp8 import FP8Matrix
from sangam.kernels.matmul.epilogue import Activation


class ExactKernels(Kernels):
    """A product that tensor parallelism splits is cut into the smallest shards, however many ranks there are.

    Their terms are float32, and are summed in float64, whose 29 spare bits keep that sum exact too.
    """

    term_dtype = torch.float64

    def __init__(self, shards: int) -> None:
        """This rank's part of the model could be split into so many more."""
        super().__init__()
        self._shards = shards
        self.matmul, self.matmul_gated, self.mix_experts = self._matmul, self._matmul_gated, self._mix_experts

    def attention_for(self, shape: AttentionShape) -> PlainAttention:
        return PlainAttention(shape, mix)

    def _matmul(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        pieces = self._shards if out.dtype == self.term_dtype else 1
        torch.sum(product(x, weight, pieces), 0, dtype=out.dtype, out=out)

    def _matmul_gated(
        self, x: Tensor, weight: Tensor, scratch: Tensor, out: Tensor, activation: Activation
    ) -> None:
        out.copy_(activate(product(x, weight)[0], activation))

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
        gate_up, down = experts.gate_up, experts.down
        assert isinstance(x, Tensor) and isinstance(gate_up, Tensor) and isinstance(down, Tensor)
        assert epilogue == "store"
        picks, shares = rank_experts(product(scored, experts.scorer)[0], experts)
        out.zero_()
        for expert in picks.unique().tolist():
            rows, ranks = torch.where(picks == expert)
            inner = activate(product(x[rows], gate_up[expert])[0], experts.activation)
            terms = product(inner, down[expert], self._shards) * shares[rows, ranks, None]
            out[rows] += terms.sum(0, dtype=out.dtype)
