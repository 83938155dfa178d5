"""Prefix caching and chunked prefill, for block-causal models.

In such a model a finished block's KV never changes, so requests can share it and a prefill can be split.
Under full attention a position's KV depends on every token after it too, so neither is possible.
"""

import math
from array import array
from dataclasses import replace
from hashlib import sha256

from sangam.core.request.passes import Pass
from sangam.core.request.rules import Commit
from sangam.core.request.state import RequestState
from sangam.core.scheduling.page_table import PageTable


class Prefix:
    """Tracks how many of the positions before one request's current block have their KV on this worker."""

    def __init__(self, table: PageTable, page_size: int, complete: bool) -> None:
        self.complete = complete  # all of them have it, or will once the passes in flight have run
        self.reused = 0  # positions that were found in the prefix cache
        self.filled = 0  # positions that have their KV, until it is complete
        self._chunk_end: int | None = None  # None if the next prefill runs all the rest
        self._table, self._page_size = table, page_size
        self._hashes: list[bytes] = []
        self._published = 0  # pages

    def look_up(self, state: RequestState, first_row: int) -> None:
        """Find the cached pages that hold its KV before `first_row`, for the page table to take."""
        size = self._page_size
        multiple = math.lcm(state.decoding.routing_block, size) // size
        self.filled = self.reused = self._table.look_up(self._hashes_until(state, first_row), multiple) * size

    def cut(self, block: int, rows: range, budget: int) -> int:
        """Choose how many rows the next prefill runs: all up to the end of `rows`, or some whole blocks."""
        self._chunk_end = None
        if rows.stop - self.filled > budget and self.filled < rows.start:
            least = self.filled // block + 1
            self._chunk_end = min(max((self.filled + budget) // block, least) * block, rows.start)
        return (self._chunk_end or rows.stop) - self.filled

    def begin_pass(self, state: RequestState, pass_: Pass) -> Pass:
        """The pass to run for `pass_`: a chunk of the missing KV, or `pass_` widened to compute the rest.

        The pages that will then hold only finished blocks enter the prefix cache.
        """
        if not self.complete:
            start, end = self.filled, self._chunk_end
            if end is None:
                self.complete, pass_ = True, replace(pass_, prefill=True, rows=range(start, pass_.keys))
            else:
                self.filled, pass_ = end, Pass(pass_.number, True, range(start, end), end, [], Commit())
        if pass_.keys // self._page_size <= self._published:
            return pass_
        final = min(pass_.open_from or pass_.keys, state.exact_end)
        if final // self._page_size > self._published:
            hashes = self._hashes_until(state, final)
            for index in range(self._published, len(hashes)):
                self._table.cache(index, hashes[index])
            self._published = len(hashes)
        return pass_

    def _hashes_until(self, state: RequestState, edge: int) -> list[bytes]:
        """For each whole page before the block boundary `edge`, a hash of all that its KV depends on."""
        decoding, hashes, size = state.decoding, self._hashes, self._page_size
        if decoding.cache_salt is None:
            return []
        if len(hashes) < edge // size:
            block, tokens = decoding.attention_block, state.prompt + state.canvas
            root = f"{block} {decoding.adapter} {decoding.cache_salt}"
            for start in range(len(hashes) * size, edge - size + 1, size):
                before = hashes[-1] if hashes else sha256(root.encode()).digest()
                seen = tokens[start : -(-(start + size) // block) * block]
                hashes.append(sha256(before + array("i", seen).tobytes()).digest())
        return hashes[: edge // size]
