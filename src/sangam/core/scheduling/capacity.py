"""How many requests, KV pages and rows a worker can hold. The Router and the Scheduler both count these."""

from dataclasses import dataclass
from typing import NamedTuple

from sangam.core.request.policies import keys_in_block, widest_decode
from sangam.core.request.state import RequestState

USUAL_BLOCK = 32  # the default block length


class Footprint(NamedTuple):
    """What a request takes of a worker's capacity, besides one slot."""

    tokens: int  # of KV, up to the end of its last block
    decode_rows: int  # of its widest decode

    @classmethod
    def of(cls, state: RequestState) -> "Footprint":
        last = state.block + state.blocks_left - 1 + state.decoding.floating
        return cls(keys_in_block(state, last), widest_decode(state))


@dataclass(frozen=True)
class Capacity:
    """A worker's limits, fixed at start-up by `sizing.fit_capacity`."""

    pages: int
    page_size: int
    slots: int  # requests at once
    token_budget: int
    max_length: int  # of a prompt plus its canvas

    @property
    def decode_rows(self) -> int:
        """The most rows of one step's decodes. It is at least `max_length`, as a decode can span a canvas."""
        return max(self.token_budget, self.max_length, USUAL_BLOCK * self.slots)

    @property
    def step_rows(self) -> int:
        """The most rows of a step: the longest prefill always fits beside the decodes."""
        return min(self.decode_rows + self.max_length, self.slots * self.max_length)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


class FreeCapacity:
    """The unused part of a Capacity. At the Router it goes negative when requests queue on a full worker."""

    __slots__ = ("capacity", "decode_rows", "slots", "tokens")

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.tokens = capacity.pages * capacity.page_size  # always whole pages
        self.slots = capacity.slots
        self.decode_rows = capacity.decode_rows

    def fits(self, footprint: Footprint) -> bool:
        return (
            footprint.tokens <= self.tokens and self.slots > 0 and footprint.decode_rows <= self.decode_rows
        )

    def take(self, footprint: Footprint) -> None:
        self._add(footprint, -1)

    def give_back(self, footprint: Footprint) -> None:
        self._add(footprint, 1)

    def _add(self, footprint: Footprint, sign: int) -> None:
        self.tokens += sign * self.capacity.pages_for(footprint.tokens) * self.capacity.page_size
        self.slots += sign
        self.decode_rows += sign * footprint.decode_rows
