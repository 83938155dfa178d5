"""Scaled RoPE, which stretches a model's context by turning its slow dimensions more slowly still.

The formulas are those of transformers. Needs no torch.
"""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class QueryScaling:
    """Llama 4's attention temperature: a query is multiplied by 1 + beta * ln(1 + position // period)."""

    beta: float
    period: int


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """A pair of dimensions is *fast* or *slow* by how many turns it makes within `original_positions`."""

    kind: Literal["linear", "llama3", "yarn"]
    factor: float  # divides the frequencies of slow pairs; with "linear", every pair is slow
    original_positions: int = 0
    slow_turns: float = 0.0  # up to this many, a pair is slow
    fast_turns: float = 0.0  # from this many on, a pair keeps its frequency
    truncate: bool = False  # YaRN rounds both bounds outwards, to whole pairs
    magnitude: float = 1.0  # multiplies cos and sin: YaRN's attention factor

    def multipliers(self, theta: float, rotated: int) -> list[float]:
        """What each pair's frequency is multiplied by, when `rotated` dimensions have the base `theta`."""
        slowness = (self._slowness(pair, theta, rotated) for pair in range(rotated // 2))
        return [1 + min(max(share, 0), 1) * (1 / self.factor - 1) for share in slowness]

    def _slowness(self, pair: int, theta: float, rotated: int) -> float:
        """At most 0 for a fast pair, and at least 1 for a slow one."""
        if self.kind == "linear":
            return 1
        most_turns = self.original_positions / math.tau
        if self.kind == "llama3":
            turns = most_turns / math.pow(theta, 2 * pair / rotated)
            return (self.fast_turns - turns) / (self.fast_turns - self.slow_turns)
        first, last = (
            rotated / 2 * (math.log(most_turns, theta) - math.log(turns, theta))
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rotated - 1)
        return (pair - first) / (last - first or 0.001)
