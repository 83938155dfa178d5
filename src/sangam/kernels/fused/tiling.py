"""Cuts a step's attention into tiles of work. Runs on the host, once for all layers.

The query heads that share a KV head are packed together: packed row p is row p // group of head
p % group. Spans of many rows get *wide* tiles. The others get *narrow* ones, whose keys are split
when there are too few of them to fill the GPU; a *merge* then joins the parts.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from sangam.kernels.tables import Span

# A list is a header, whose first integer is the count, and then a record for each item:
#   tile:  first row, first packed row, end of packed rows, slot, first key, end of keys, part or -1, 0
#   merge: first row, first packed row, end of packed rows, 0, 0, 0, first part, parts
RECORD = 8
MAX_NARROW_ROWS = 64
MAX_PARTS = 8


@dataclass(frozen=True)
class TileShape:
    rows: int
    keys: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Tiling:
    group: int
    wide: TileShape
    narrow: TileShape
    parts: int  # tiles for each KV head that fill the GPU; also the most parts of a step

    def most_wide(self, rows: int) -> int:
        spans = rows // (MAX_NARROW_ROWS + 1)
        return rows * self.group // self.wide.rows + spans if spans else 0

    def most_narrow(self, rows: int, spans: int) -> int:
        return rows * self.group // self.narrow.rows + spans + self.parts

    def offsets(self, rows: int) -> tuple[int, int, int]:
        """Where the lists of merges, wide tiles and narrow tiles begin."""
        wide = (1 + self.parts // 2) * RECORD
        return 0, wide, wide + (1 + self.most_wide(rows)) * RECORD

    def table_size(self, rows: int, spans: int) -> int:
        return self.offsets(rows)[2] + (1 + self.most_narrow(rows, spans)) * RECORD

    def plan(self, spans: Sequence[Span], rows: int, table: npt.NDArray[np.int32]) -> None:
        merges: list[int] = []
        wide: list[int] = []
        narrow: list[int] = []
        narrow_keys = sum(
            span.keys * -(-span.rows * self.group // self.narrow.rows)
            for span in spans
            if span.rows <= MAX_NARROW_ROWS
        )
        keys_per_part = max(-(-narrow_keys // self.parts), 2 * self.narrow.keys)
        next_part = 0
        # Longest first, so that the last programs to start are the shortest.
        for first_row, count, slot, keys, block in sorted(spans, key=lambda span: -span.keys):
            packed = count * self.group
            if count > MAX_NARROW_ROWS:
                begins = range(0, packed, self.wide.rows)
                for begin in reversed(begins) if block else begins:
                    # A block-causal tile needs no keys beyond the block of its last row.
                    last = keys - count + (begin + self.wide.rows - 1) // self.group
                    end_key = min((last // block + 1) * block, keys) if block else keys
                    wide += (first_row, begin, packed, slot, 0, end_key, -1, 0)
                continue
            blocks = -(-keys // self.narrow.keys)
            parts = min(keys // keys_per_part, MAX_PARTS)
            for begin in range(0, packed, self.narrow.rows):
                if parts < 2:
                    narrow += (first_row, begin, packed, slot, 0, keys, -1, 0)
                    continue
                merges += (first_row, begin, packed, 0, 0, 0, next_part, parts)
                for part in range(parts):
                    first_key = part * blocks // parts * self.narrow.keys
                    end_key = min((part + 1) * blocks // parts * self.narrow.keys, keys)
                    narrow += (first_row, begin, packed, slot, first_key, end_key, next_part + part, 0)
                next_part += parts
        for offset, records in zip(self.offsets(rows), (merges, wide, narrow), strict=True):
            table[offset] = len(records) // RECORD
            table[offset + RECORD : offset + RECORD + len(records)] = records
