"""Cuts a step's attention into tiles of work. Runs on the host, once for all layers.

The query heads that share a KV head (a GQA group) are packed together: packed row p is row p // group of
head p % group. Long spans, such as prefills, get *wide* tiles if those fill the GPU. The others get *narrow*
ones. When those are too few as well, their keys are split into *parts*, as in FlashDecoding, which a *merge*
then joins.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import mul

import numpy as np
import numpy.typing as npt

from sangam.kernels.attention.tables import Span

# A list is a header, whose first integer is the count, and then a record for each item:
#   tile:  first row, first packed row, end of packed rows, slot, first key, end of keys, part or -1, reach
#   merge: first row, first packed row, end of packed rows, 0, 0, 0, first part, parts
# The second integer of the wide tiles' header is the number of multiprocessors that they get.
RECORD = 8
MAX_NARROW_ROWS = 64
USUAL_PARTS = 8  # a tile gets more only if each has `_LONG_PART` keys
_LONG_PART = 1024
_NARROW_COST = 0.85  # of a key in a narrow tile, against one in a wide tile


@dataclass(frozen=True)
class TileShape:
    rows: int
    keys: int
    warps: int
    stages: int
    slices: int = 1  # programs that share the columns of the values. Each computes all the scores


@dataclass(frozen=True)
class Tiling:
    group: int
    wide: TileShape
    narrow: TileShape
    parts: int  # tiles for each KV head that fill the GPU; also the most parts of a step
    wave: float = 0.0  # wide tiles for each KV head that run at once, if that is known
    window: int = 0
    few: int = 0  # so few wide tiles for each KV head leave half of the GPU idle
    many_keys: int = 0  # from which those are worth replacing with narrow tiles
    processors: int = 1
    kv_heads: int = 1
    in_order: bool = False  # each row takes its keys by position, in the same runs: none are split

    def most_wide(self, rows: int) -> int:
        spans = rows // (MAX_NARROW_ROWS + 1)
        tiles = rows * self.group // self.wide.rows + spans
        all_lag = tiles <= self.few and not self.many_keys
        return tiles if spans and not all_lag else 0

    def most_narrow(self, rows: int, spans: int) -> int:
        return rows * self.group // self.narrow.rows + spans + self.parts

    def offsets(self, rows: int) -> tuple[int, int, int]:
        """Where the lists of merges, wide tiles and narrow tiles begin."""
        wide = (1 + self.parts // 2) * RECORD
        return 0, wide, wide + (1 + self.most_wide(rows)) * RECORD

    def table_size(self, rows: int, spans: int) -> int:
        return self.offsets(rows)[2] + (1 + self.most_narrow(rows, spans)) * RECORD

    def fill_table(self, spans: Sequence[Span], rows: int, table: npt.NDArray[np.int32]) -> None:
        # Longest first, so that the last programs to start are the shortest.
        spans = sorted(spans, key=lambda span: -span.keys)
        long = [span for span in spans if span.rows > MAX_NARROW_ROWS]
        alone, laggards = len(long) == 1, self._laggards(long) if long else ()
        wide: list[int] = []
        rests: list[tuple[Span, range]] = []
        for span in spans:
            packed, end = span.rows * self.group, 0
            if span.rows > MAX_NARROW_ROWS and span not in laggards:
                end = self._end_of_full_waves(packed) if alone and not span.block else packed
                wide += self._wide_tiles(span, end)
            if end < packed:
                rests.append((span, range(end, packed, self.narrow.rows)))
        merges, narrow = self._narrow_tiles(rests)
        for offset, records in zip(self.offsets(rows), (merges, wide, narrow), strict=True):
            table[offset] = len(records) // RECORD
            table[offset + RECORD : offset + RECORD + len(records)] = records
        if wide:
            table[self.offsets(rows)[1] + 1] = self._wide_processors(wide, narrow)

    def _wide_processors(self, wide: list[int], narrow: list[int]) -> int:
        """Wide tiles are bound by arithmetic and narrow ones by memory, so they are best run side by side."""
        # With GQA, narrow tiles are bound by arithmetic too. Few cannot keep their share evenly busy.
        if self.group > 1 or len(narrow) // RECORD < 2 * self.parts:
            return self.processors
        own, other = (sum(records[5::RECORD]) - sum(records[4::RECORD]) for records in (wide, narrow))
        works = len(wide) // RECORD * self.kv_heads
        share = self.processors * own / (own + _NARROW_COST * other)
        rounds = max(int(works / share), math.ceil(works / self.processors))
        return math.ceil(works / rounds)

    def _first_key(self, span: Span, row: int = 0) -> int:
        """The first key that this row of the span sees."""
        if not self.window:
            return 0
        start = span.keys - span.rows
        if span.block:
            start = (start + row) // span.block * span.block
        return max(start - self.window + 1, 0)

    def _laggards(self, spans: Sequence[Span]) -> Sequence[Span]:
        """The first spans, whose wide tiles would run on long after the GPU had done all the others."""
        lengths = [span.keys - self._first_key(span) for span in spans]
        tiles = [-(-span.rows * self.group // self.wide.rows) for span in spans]
        work = sum(map(mul, lengths, tiles))
        for index, length in enumerate(lengths):
            if length < self.many_keys or length * self.few < work:
                return spans[:index]
            work -= length * tiles[index]
        return spans

    def _end_of_full_waves(self, packed: int) -> int:
        """How many packed rows get wide tiles.

        A last wave of a few wide tiles takes as long as a full one, so its rows get narrow tiles instead.
        """
        tiles = -(-packed // self.wide.rows)
        kept = int(tiles // self.wave * self.wave) if self.wave else 0
        return kept * self.wide.rows if kept and 0 < tiles - kept <= self.wave / 4 else packed

    def _wide_tiles(self, span: Span, end: int) -> list[int]:
        first_row, count, slot, keys, block = span
        begins, reach = range(0, end, self.wide.rows), span.reach(self.window)
        records: list[int] = []
        for begin in reversed(begins) if block else begins:
            # A block-causal tile needs no keys beyond the block of its last row.
            last = keys - count + (begin + self.wide.rows - 1) // self.group
            end_key = min((last // block + 1) * block, keys) if block else keys
            first_key = self._first_key(span, begin // self.group) if self.window else 0
            records += (first_row, begin, end, slot, first_key, end_key, -1, reach)
        return records

    def _narrow_tiles(self, rests: Sequence[tuple[Span, range]]) -> tuple[list[int], list[int]]:
        """The merge records and the tile records. Each span comes with its tiles' first packed rows."""
        merges: list[int] = []
        records: list[int] = []
        window, step = self.window, self.narrow.keys
        firsts = [self._first_key(span) for span, _ in rests] if window else [0] * len(rests)
        all_keys = sum(
            (span.keys - first) * len(begins) for (span, begins), first in zip(rests, firsts, strict=True)
        )
        next_part = 0
        for (span, begins), first in zip(rests, firsts, strict=True):
            first_row, _, slot, keys, _ = span
            length, reach = keys - first, span.reach(window)
            parts = 1 if self.in_order else length * self.parts // all_keys
            if parts > 1:
                parts = min(parts, length // (2 * step), max(USUAL_PARTS, length // _LONG_PART))
            if parts < 2:
                for begin in begins:
                    records += (first_row, begin, begins.stop, slot, first, keys, -1, reach)
                continue
            skipped = first // step
            blocks = -(-keys // step) - skipped
            edges = [first, *((skipped + part * blocks // parts) * step for part in range(1, parts)), keys]
            for begin in begins:
                merges += (first_row, begin, begins.stop, 0, 0, 0, next_part, parts)
                for first_key, end_key in pairwise(edges):
                    records += (first_row, begin, begins.stop, slot, first_key, end_key, next_part, reach)
                    next_part += 1
        return merges, records
