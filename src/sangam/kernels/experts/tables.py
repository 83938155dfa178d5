"""The weights of a mixture of experts, and the buffers that its kernels work in."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sangam.kernels.blocked.matrix import BlockedMatrix
from sangam.kernels.experts.gating import Gating
from sangam.kernels.fp8 import FP8Matrix
from sangam.kernels.matmul.epilogue import Activation
from sangam.kernels.packed.matrix import PackedMatrix

FEWEST_TILE_ROWS = 16
TILE_RECORD = 4  # expert, first place in `order`, end of its places, unused
SCORE_SPLITS, MOST_SPLIT_ROWS = 8, 1024  # the logits of up to so many rows are left as so many terms

Matrix = Tensor | FP8Matrix | PackedMatrix | BlockedMatrix  # with FP8Matrix, inputs are rounded too
Stack = Tensor | FP8Matrix | PackedMatrix | list[BlockedMatrix]  # a matrix for each expert


def expert_of(stack: Stack, expert: int) -> Matrix:
    return stack.at(expert) if isinstance(stack, FP8Matrix) else stack[expert]


def outputs_of(matrix: Matrix, rows: slice) -> Matrix:
    return matrix.at(rows) if isinstance(matrix, FP8Matrix) else matrix[rows]


@dataclass(frozen=True)
class Experts:
    gating: Gating
    scorer: Tensor  # [experts, hidden]: gives the routing logits
    bias: Tensor | None  # [experts], float32
    gate_up: Stack  # [all experts, 2 * width, hidden]; gate and up rows alternate
    down: Stack  # [all experts, hidden, width]
    activation: Activation = "silu"
    factors: Tensor | None = None  # [experts], float32: those of `Gating.rescaled`


@dataclass(frozen=True)
class ExpertScratch:
    """Flat buffers. A *pair* is a row with one of its experts, and is numbered `rank * rows + row`."""

    logits: Tensor  # [rows, terms, experts], float32
    shares: Tensor  # [pairs], float32
    scales: Tensor  # [pairs], float32: those of a product's inputs in FP8
    pools: Tensor  # [blocks, experts]: whether block routing lets the block use the expert
    picks: Tensor  # [pairs]: the expert
    order: Tensor  # [pairs]: the pairs, sorted by expert
    tiles: Tensor  # a record for each run of `order` that one tile of a product takes
    packed: Tensor  # a count, and then the records that are not empty

    @classmethod
    def new(cls, gating: Gating, rows: int, device: torch.device) -> "ExpertScratch":
        pairs = rows * gating.per_row
        records = (pairs // FEWEST_TILE_ROWS + gating.all_experts) * TILE_RECORD
        logits = max(rows, SCORE_SPLITS * min(rows, MOST_SPLIT_ROWS)) * gating.experts
        floats = [torch.empty(n, dtype=torch.float32, device=device) for n in (logits, pairs, pairs)]
        pools = -(-rows // gating.block) * gating.experts if gating.capacity else 0
        sizes = pools, pairs, pairs, records, records + TILE_RECORD
        return cls(*floats, *(torch.empty(n, dtype=torch.int32, device=device) for n in sizes))

    @classmethod
    def bytes_for(cls, gating: Gating, rows: int) -> int:
        return sum(buffer.nbytes for buffer in vars(cls.new(gating, rows, torch.device("meta"))).values())
