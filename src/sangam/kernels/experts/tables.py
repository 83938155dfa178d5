"""The weights of a mixture of experts, and the buffers that its kernels work in."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sangam.kernels.experts.gating import Gating
from sangam.kernels.matmul.epilogue import Activation
from sangam.kernels.packed.matrix import PackedMatrix

FEWEST_TILE_ROWS = 16
TILE_RECORD = 4  # expert, first place in `order`, end of its places, unused


@dataclass(frozen=True)
class Experts:
    gating: Gating
    scorer: Tensor  # [experts, hidden]: gives the routing logits
    bias: Tensor | None  # [experts], float32
    gate_up: Tensor | PackedMatrix  # [all experts, 2 * width, hidden]; gate and up rows alternate
    down: Tensor | PackedMatrix  # [all experts, hidden, width]
    activation: Activation = "silu"
    factors: Tensor | None = None  # [experts], float32: those of `Gating.rescaled`


@dataclass(frozen=True)
class ExpertScratch:
    """Flat buffers. A *pair* is a row with one of its experts, and is numbered `rank * rows + row`."""

    logits: Tensor  # [rows, experts], float32
    shares: Tensor  # [pairs], float32
    picks: Tensor  # [pairs]: the expert
    order: Tensor  # [pairs]: the pairs, sorted by expert
    tiles: Tensor  # a record for each run of `order` that one tile of a product takes
    packed: Tensor  # a count, and then the records that are not empty

    @classmethod
    def new(cls, gating: Gating, rows: int, device: torch.device) -> "ExpertScratch":
        pairs = rows * gating.per_row
        records = (pairs // FEWEST_TILE_ROWS + gating.all_experts) * TILE_RECORD
        floats = [torch.empty(n, dtype=torch.float32, device=device) for n in (rows * gating.experts, pairs)]
        sizes = pairs, pairs, records, records + TILE_RECORD
        return cls(*floats, *(torch.empty(n, dtype=torch.int32, device=device) for n in sizes))

    @classmethod
    def bytes_for(cls, gating: Gating, rows: int) -> int:
        return sum(buffer.nbytes for buffer in vars(cls.new(gating, rows, torch.device("meta"))).values())
