"""How many requests, KV pages and rows a worker can hold. The Router and the Scheduler both count these."""

from dataclasses import dataclass
from typing import NamedTuple

from sangam.core.request.policies import keys_in_block, widest_decode
from sangam.core.request.state import RequestState

USUAL_BLOCK = 32  # the default block length
# Whatever its context, a block-causal model's steps are sized for a pass of this many rows: two blocks.
WIDEST_CAUSAL_PASS = 8192
STAGE_TOKENS = 256


class Footprint(NamedTuple):
    """What a request takes of a worker's capacity, besides one slot."""

    tokens: int  # of KV, up to the end of its last block, or of its current one if it `grows`
    decode_rows: int  # of its widest decode
    grows: bool = False  # it is block-causal: it takes pages block by block, and its decodes can take turns
    copies: int = 1  # of each page. `decode_rows` counts a twin's rows already

    @classmethod
    def of(cls, state: RequestState) -> "Footprint":
        grows = state.decoding.causal
        block = state.block if grows else state.block + state.blocks_left - 1
        if takes_stages(state):
            blocks = -(-STAGE_TOKENS // state.decoding.block_length)
            block = min(block, (state.block // blocks + 1) * blocks - 1)
        copies = state.decoding.copies
        return cls(keys_in_block(state, block), widest_decode(state) * copies, grows, copies)

    def grown(self, state: RequestState) -> "Footprint":
        """A quicker `of`, for a request that `grows` and has begun another block."""
        return Footprint(keys_in_block(state, state.block), self.decode_rows, True, self.copies)


def takes_stages(state: RequestState) -> bool:
    """Whether a request takes pages for only STAGE_TOKENS more at a time, and is then routed afresh.

    A growing canvas may reach far, and none of its KV outlives a block unless it has `reuse_prompt`.
    """
    return state.decoding.grow_canvas and not state.decoding.reuse_prompt


@dataclass(frozen=True)
class WindowPool:
    """The second KV pool of a model with sliding layers. A request holds only its latest pages of it."""

    pages: int
    window: int  # a row sees this many keys, its own included
    share: int  # the most pages that one decoding request holds
    chunk: int  # the most rows of a prefill's chunk, for all of which it needs pages


@dataclass(frozen=True)
class Capacity:
    """A worker's limits, fixed at start-up by `sizing.fit_capacity`."""

    pages: int
    page_size: int
    slots: int  # requests at once
    token_budget: int
    max_length: int  # of a prompt plus its canvas
    chunked: bool = False  # the model is block-causal, so its prefills can be cut
    sliding: WindowPool | None = None

    @property
    def prefill_rows(self) -> int:
        """The rows that a step keeps for prefills: the whole context, unless they can be cut."""
        return min(self.max_length, WIDEST_CAUSAL_PASS // 2) if self.chunked else self.max_length

    @property
    def decode_rows(self) -> int:
        """The most rows of one step's decodes. A decode can be as long as a prefill, if it spans a canvas."""
        return max(self.token_budget, self.prefill_rows, USUAL_BLOCK * self.slots)

    @property
    def step_rows(self) -> int:
        return min(self.decode_rows + self.prefill_rows, self.slots * self.max_length)

    @property
    def guided_length(self) -> int:
        """`max_length` for a request with guidance, which needs twice the pages and twice the rows."""
        length = min(self.max_length, self.pages // 2 * self.page_size)
        return length if self.step_rows >= 2 * self.prefill_rows else min(length, self.step_rows // 2)

    def pages_for(self, tokens: int, copies: int = 1) -> int:
        return -(-tokens // self.page_size) * copies


@dataclass(frozen=True)
class GuessLimits:
    """How much a worker may guess. It is fixed at start-up."""

    rows: int  # the most of one forward, for which there is scratch KV
    guesses: int | None = None  # for each pass; None is as many as `free_rows` allow
    free_rows: int = 0  # a forward of so many takes little longer than the smallest
    keys_per_row: int = 2**30  # attending to so many keys costs a row as much as all its products
    acceptance: float | None = None  # from --dummy-acceptance
    only_ahead: bool = False  # with dummy weights: no guesses, but small blocks go on without the host
    ahead_rows: int = 0  # small blocks may take so many for that, even if they are not free

    @property
    def auto_rows(self) -> int:
        return max(self.free_rows, self.ahead_rows)


class FreeCapacity:
    """The unused part of a Capacity. At the Router it goes negative when requests queue on a full worker."""

    __slots__ = ("capacity", "decode_rows", "shared", "slots", "tokens", "window_pages")

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.tokens = capacity.pages * capacity.page_size  # always whole pages
        self.window_pages = capacity.sliding.pages if capacity.sliding else 0
        self.slots = capacity.slots
        self.decode_rows = capacity.decode_rows
        self.shared = 0, 0

    @property
    def overdrawn(self) -> bool:
        return self.tokens < 0 or self.window_pages < 0

    def fits(self, footprint: Footprint) -> bool:
        if self._tokens_of(footprint) > self.tokens or not self.fits_in_steps(footprint):
            return False
        return self.capacity.sliding is None or self._window_share(footprint) <= self.window_pages

    def fits_in_steps(self, footprint: Footprint) -> bool:
        """Whether there is a slot for it, and rows for its decodes."""
        return self.slots > 0 and (footprint.grows or self._rows_of(footprint) <= self.decode_rows)

    def take(self, footprint: Footprint) -> None:
        self._add(footprint, -1)

    def give_back(self, footprint: Footprint) -> None:
        self._add(footprint, 1)

    def exchange(self, old: Footprint, grown: Footprint) -> None:
        """Most blocks end within a page, and change nothing here."""
        if self.capacity.pages_for(old.tokens) != self.capacity.pages_for(grown.tokens):
            self.give_back(old)
            self.take(grown)

    def credit(self, shared: tuple[int, int]) -> None:
        """Set how many pages of each pool were taken twice over, since their holders share them."""
        self.tokens += (shared[0] - self.shared[0]) * self.capacity.page_size
        self.window_pages += shared[1] - self.shared[1]
        self.shared = shared

    def _add(self, footprint: Footprint, sign: int) -> None:
        self.tokens += sign * self._tokens_of(footprint)
        self.slots += sign
        self.decode_rows += sign * self._rows_of(footprint)
        if self.capacity.sliding:
            self.window_pages += sign * self._window_share(footprint)

    def _rows_of(self, footprint: Footprint) -> int:
        """With its twin, a decode may be wider than all decodes together should be. It then runs alone."""
        return min(footprint.decode_rows, self.capacity.decode_rows)

    def _tokens_of(self, footprint: Footprint) -> int:
        return self.capacity.pages_for(footprint.tokens, footprint.copies) * self.capacity.page_size

    def _window_share(self, footprint: Footprint) -> int:
        assert self.capacity.sliding is not None
        return min(self.capacity.pages_for(footprint.tokens), self.capacity.sliding.share)
