"""The tensors that the LoRA operations read. Adapters are numbered from 1; 0 is the base model."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

CHUNK = 16  # ranks are padded to a multiple of this, the least depth of a tensor core's product
TILE_ROWS = 64
SPLITS = 8  # programs that share a tile's inputs in `shrink`, whose output is too narrow to fill a GPU
MAX_PARTS = 3


class AdapterStack(NamedTuple):
    """Every adapter's A and B for one linear layer, in chunks of CHUNK ranks, so that each pays for its own.

    A fused layer has *parts*: gate and up, or Q, K and V. Each has its own A, and its own columns of B.
    """

    a: Tensor  # [chunks, parts, CHUNK, inputs]
    b: Tensor  # [chunks, CHUNK, outputs], scaled
    starts: Tensor  # int32: adapter i has the chunks from starts[i] up to starts[i + 1]
    most_chunks: int  # of one adapter
    edges: tuple[int, int] | None = None  # of three parts: the outputs at which the later two begin

    def outputs_of(self, part: int) -> slice:
        if self.edges is None:
            return slice(part, None, self.a.shape[1])  # gate and up alternate, as `activate` reads them
        return slice(*(0, *self.edges, None)[part : part + 2])


class AdapterTiles(NamedTuple):
    """A step's rows, grouped by adapter into tiles of TILE_ROWS.

    `table` has the number of tiles, and then for each its adapter and its rows, padded with -1.
    """

    table: Tensor
    first_row: int = 0  # the row of the step at which an operation's own rows begin

    @staticmethod
    def table_size(rows: int, adapters: int) -> int:
        return 1 + _most_tiles(rows, adapters) * (1 + TILE_ROWS)

    @staticmethod
    def fill(adapters: npt.NDArray[np.int32], table: npt.NDArray[np.int32]) -> None:
        """`adapters` has each row's."""
        order = np.argsort(adapters, kind="stable")
        tiles, count = table[1:].reshape(-1, 1 + TILE_ROWS), 0
        for rows in np.split(order, np.flatnonzero(np.diff(adapters[order])) + 1):
            padded = np.full(-(-len(rows) // TILE_ROWS) * TILE_ROWS, -1)
            padded[: len(rows)] = rows
            start, count = count, count + len(padded) // TILE_ROWS
            tiles[start:count, 0], tiles[start:count, 1:] = adapters[rows[0]], padded.reshape(-1, TILE_ROWS)
        table[0] = count


class AdapterScratch(NamedTuple):
    low: Tensor  # [rows, chunks, MAX_PARTS, CHUNK]: what `shrink` leaves for `expand`
    partial: Tensor  # float32: SPLITS terms of that
    arrivals: Tensor  # int32 [tiles, chunks]: how many terms are written; 0 between launches

    @classmethod
    def new(cls, rows: int, chunks: int, adapters: int, like: Tensor) -> "AdapterScratch":
        shape = (rows, chunks, MAX_PARTS, CHUNK)
        return cls(
            like.new_empty(shape),
            like.new_empty(SPLITS, *shape, dtype=torch.float32),
            like.new_zeros(_most_tiles(rows, adapters), chunks, dtype=torch.int32),
        )


def _most_tiles(rows: int, adapters: int) -> int:
    return min(rows, -(-rows // TILE_ROWS) + adapters)
