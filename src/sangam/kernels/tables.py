"""The descriptions of a step that kernels read. All index tensors are int32."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Matrix(NamedTuple):
    """Activations or weights for a product. In FP8, a row stands for its values times its scale."""

    values: Tensor
    scales: Tensor | None = None  # [rows], float32

    def rows(self, which: slice) -> "Matrix":
        return Matrix(self.values[which], None if self.scales is None else self.scales[which])


class HeadNorm(NamedTuple):
    """An RMSNorm of each query head and each key head."""

    gains: Tensor  # [2, head_size]: the queries', then the keys'
    eps: float


@dataclass(frozen=True)
class PagedKV:
    pool: Tensor  # [layers, 2, pages, kv_heads, page_size, head_size]; values are always finite
    page_table: Tensor  # [slots, pages of the longest sequence]

    @property
    def page_size(self) -> int:
        return self.pool.shape[4]


class Span(NamedTuple):
    """Consecutive query rows that attend to the first `keys` positions of one sequence."""

    first_row: int
    rows: int
    slot: int
    keys: int
    block: int = 0  # if set, the rows are the last of those positions, and see no later block of this size


@dataclass(frozen=True)
class AttentionWork:
    spans: list[Span]  # on the host, for the reference
    tiles: Tensor  # the same on the device, as `Kernels.plan_attention` laid it out
    limits: Tensor | None = None  # for a block-causal model, how many of its span's keys each row sees


@dataclass(frozen=True)
class Candidates:
    """The positions that a step may commit, grouped by pass."""

    token_index: Tensor  # [candidates], into the flat token table
    position: Tensor  # [candidates]
    pass_index: Tensor  # [candidates]
    counts: Tensor  # [passes, 8]: PassCounts
    rules: Tensor  # [passes, 5], float32: PassRule

    def rows(self, start: int, stop: int) -> "Candidates":
        rows = slice(start, stop)
        return Candidates(
            self.token_index[rows], self.position[rows], self.pass_index[rows], self.counts, self.rules
        )


class PassCounts(NamedTuple):
    first: int
    candidates: int  # 0 in the unused rows of a table
    fewest: int
    most: int
    key_low: int  # the key of its random draws, as two signed 32-bit words
    key_high: int
    by_entropy: int
    top_k: int = 0  # 0 keeps every token


class PassRule(NamedTuple):
    threshold: float
    factor: float
    temperature: float
    top_p: float = 1.0
    reach: float = math.inf  # min-p: how far below the best logit a drawn one may lie
