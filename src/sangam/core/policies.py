"""Cache policies: which rows a request's next pass runs.

A pass overwrites the KV of the rows that it runs, and they attend to the KV of the whole sequence.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sangam.core.decoding import Cache
from sangam.core.state import RequestState


class Rows(NamedTuple):
    prefill: bool
    positions: range


def no_cache(state: RequestState, block_pass: int) -> Rows:
    return Rows(True, range(state.length))


def prefix_cache(state: RequestState, block_pass: int) -> Rows:
    if block_pass == 0:
        return no_cache(state, block_pass)
    return Rows(False, range(len(state.prompt) + state.block_offsets.start, state.length))


def dual_cache(state: RequestState, block_pass: int) -> Rows:
    if block_pass == 0:
        return no_cache(state, block_pass)
    block, start = state.block_offsets, len(state.prompt)
    return Rows(False, range(start + block.start, start + block.stop))


@dataclass(frozen=True)
class Policy:
    rows: Callable[[RequestState, int], Rows]  # from the state and the pass number within the block
    decodes: bool = True
    resident: bool = False  # keeps its worker and its pages from one turn to the next


POLICIES: Mapping[Cache, Policy] = {
    "dual": Policy(dual_cache),
    "prefix": Policy(prefix_cache),
    "none": Policy(no_cache, decodes=False, resident=True),
}


def policy_of(state: RequestState) -> Policy:
    return POLICIES[state.decoding.cache]


def widest_decode(state: RequestState) -> int:
    """No later decode has more rows than the first of the current block."""
    rows = policy_of(state).rows(state, 1)
    return 0 if rows.prefill else len(rows.positions)
