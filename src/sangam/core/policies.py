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


POLICIES: Mapping[Cache, Policy] = {
    "dual": Policy(dual_cache),
    "prefix": Policy(prefix_cache),
    "none": Policy(no_cache, decodes=False),
}


def policy_of(state: RequestState) -> Policy:
    return POLICIES[state.decoding.cache]


def is_resident(state: RequestState) -> bool:
    """Whether it keeps its worker and its pages from one turn to the next."""
    return state.decoding.reuse_prompt or not policy_of(state).decodes


def keys_in_block(state: RequestState, block: int) -> int:
    """How many KV rows a block's passes attend to: all, or with `suffix_window` the first so many.

    The last of them always stands for the canvas's last position, which tells the model the length.
    """
    decoding = state.decoding
    if decoding.suffix_window is None:
        return state.length
    return min(
        len(state.prompt) + (block + 1) * decoding.block_length + decoding.suffix_window + 1, state.length
    )


def rows_of_pass(state: RequestState, number: int, shifted: bool = False) -> Rows:
    """The policy's rows for a pass of the current block, less what the lossy options drop."""
    prefill, rows = policy_of(state).rows(state, number - state.block_first_pass)
    first = len(state.prompt) - shifted if state.decoding.reuse_prompt and number > 0 else 0
    return Rows(prefill, range(max(rows.start, first), min(rows.stop, keys_in_block(state, state.block))))


def widest_decode(state: RequestState) -> int:
    """No later decode has more rows than the first of the current block."""
    prefill, rows = rows_of_pass(state, state.block_first_pass + 1)
    return 0 if prefill else len(rows)
