"""How long a step takes, from the work in it."""

import bisect
import math
from itertools import pairwise
from typing import Annotated, NamedTuple

import msgspec

from sangam.core.step import Step

Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e6)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**60)]
Curve = Annotated[tuple[tuple[Count, Seconds], ...], msgspec.Meta(min_length=2)]

_HEAT_MEMORY_S = 0.5


class Work(NamedTuple):
    """A step's passes, added up. A pass has rows times keys *pairs*, which is what attention costs."""

    prefills: Count
    prefill_rows: Count
    prefill_pairs: Count
    decodes: Count
    decode_rows: Count
    decode_pairs: Count
    candidates: Count

    @property
    def decode_keys(self) -> float:
        """The keys that the decodes read. It is exact if they all have as many rows."""
        return self.decode_pairs * self.decodes / max(self.decode_rows, 1)


def work_of(step: Step) -> Work:
    """That of its ordinary passes, and of their twins under guidance."""
    sums, candidates = [0] * 6, 0
    for pass_ in [*step.passes.values(), *map(step.passes.__getitem__, step.guided)]:
        first, rows = 0 if pass_.prefill else 3, len(pass_.rows)
        sums[first] += 1
        sums[first + 1] += rows
        sums[first + 2] += rows * pass_.keys
        candidates += len(pass_.candidates)
    return Work._make([*sums, candidates])


class StepCost(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A curve is a list of points, joined by lines, flat before the first and straight after the last."""

    graph_rows: tuple[Count, ...] = ()  # a step is padded to the next of these sizes
    rows_s: Curve  # products and norms: flat while reading the weights takes longer than the arithmetic
    candidates_s: Curve  # the head and the sampler, above their own floor
    prefill_pair_s: Seconds
    decode_pair_s: Seconds
    # Reading the KV takes as long for one block of rows as for two. Unset where no decodes showed that.
    decode_key_s: Seconds | msgspec.UnsetType = msgspec.UNSET
    prefill_row_s: Seconds = 0.0  # more for each prefill row; `sangam profile` leaves it at 0
    hot_row_s: Seconds = 0.0  # more for each prefill row at full `Heat`
    gap_s: Seconds = 0.0  # the device waits for the host, when a step was not scheduled ahead
    gap_pass_s: Seconds = 0.0  # more of that for each pass

    def __post_init__(self) -> None:
        if any(a >= b for a, b in pairwise(self.graph_rows)):
            raise ValueError("graph_rows must rise")
        for name in ("rows_s", "candidates_s"):
            if any(a[0] >= b[0] or a[1] > b[1] for a, b in pairwise(getattr(self, name))):
                raise ValueError(f"the counts of {name} must rise, and its seconds must not fall")
        if self.rows_s[0][1] < 1e-9:
            raise ValueError("rows_s must begin at a nanosecond or more, since no step is free")

    def gap(self, work: Work) -> float:
        return self.gap_s + self.gap_pass_s * (work.prefills + work.decodes)

    def seconds(self, work: Work, heat: float) -> float:
        _, prefill_rows, prefill_pairs, _, decode_rows, decode_pairs, candidates = work
        return (
            along(self.rows_s, padded(prefill_rows + decode_rows, self.graph_rows))
            + along(self.candidates_s, candidates)
            + self.prefill_pair_s * prefill_pairs
            + self.decode_pair_s * decode_pairs
            + (self.decode_key_s * work.decode_keys if self.decode_key_s else 0)
            + (self.prefill_row_s + self.hot_row_s * heat) * prefill_rows
        )


class Heat:
    """The share of recent time spent in steps with prefills. A card at its power limit clocks down."""

    def __init__(self) -> None:
        self._level = 0.0
        self._since = 0.0

    def at(self, time: float) -> float:
        return self._level * math.exp(min(self._since - time, 0) / _HEAT_MEMORY_S)

    def add(self, start: float, end: float) -> None:
        self._level = 1 - (1 - self.at(start)) * math.exp((start - end) / _HEAT_MEMORY_S)
        self._since = end


def padded(rows: int, sizes: tuple[int, ...]) -> int:
    index = bisect.bisect_left(sizes, rows)
    return sizes[index] if index < len(sizes) else rows


def along(curve: Curve, count: int) -> float:
    if count <= curve[0][0]:
        return curve[0][1]
    index = bisect.bisect_left(curve, (count,), 1, len(curve) - 1)
    (low, low_s), (high, high_s) = curve[index - 1], curve[index]
    return low_s + (high_s - low_s) * (count - low) / (high - low)
