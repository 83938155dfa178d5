"""Gives a worker's requests their slots and KV pages, and chooses who gives way when the pages run out.

A request under full attention takes all its pages at once. A block-causal one takes them as it grows, so a
pool can run out under requests that are running. The youngest is then preempted: the Router replays it later.
The oldest never is, and any request fits the empty pools, so some request always gets on.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from operator import attrgetter

from sangam.core.request.policies import keys_in_block
from sangam.core.scheduling.capacity import Capacity, FreeCapacity
from sangam.core.scheduling.page_table import PageTable
from sangam.core.scheduling.pages import PageAllocator
from sangam.core.scheduling.sequence import WorkerSequence
from sangam.core.step import NO_PAGE, KVTransfer

_AGE = attrgetter("request")


class KVManager:
    """Allocates slots and KV pages: first to growing requests, then to fetches, then to prefills."""

    def __init__(self, capacity: Capacity, next_rows: Callable[[WorkerSequence], range]) -> None:
        """`next_rows` gives those of a block-causal request's next pass, if all KV before it were there."""
        self.pool = PageAllocator(capacity.pages)
        self.window_pool = PageAllocator(capacity.sliding.pages if capacity.sliding else 0)
        self.fetches: OrderedDict[int, WorkerSequence] = OrderedDict()  # waiting for pages
        self.growing: dict[int, WorkerSequence] = {}  # they have a slot, and their next pass needs more pages
        self.victim: WorkerSequence | None = None  # preempted, and still holding its pages
        self._starved = False  # the oldest of `growing` could not have its pages
        self._capacity, self._next_rows = capacity, next_rows
        self._free_capacity = FreeCapacity(capacity)
        self._free_slots = list(reversed(range(capacity.slots)))

    @property
    def needs_victim(self) -> bool:
        return self._starved and self.victim is None and bool(self.growing)

    def new_table(self, copies: int) -> PageTable:
        return PageTable(self._capacity, self.pool, self.window_pool, copies)

    def lacks_pages(self, seq: WorkerSequence) -> bool:
        """Whether a block-causal request must grow before its next pass."""
        table, pages_for = seq.table, self._capacity.pages_for
        if pages_for(keys_in_block(seq.state, seq.state.block), seq.footprint.copies) > len(table.pages):
            return True
        return bool(self._capacity.sliding) and pages_for(self._needs(seq)[1].stop) > len(table.window_pages)

    def grow(self) -> list[WorkerSequence]:
        """Give the growing requests their pages, oldest first, and return those that got them."""
        grown = []
        for seq in sorted(self.growing.values(), key=_AGE):
            table, (tokens, rows) = seq.table, self._needs(seq)
            if not seq.in_flight:
                table.slide(rows.start)
            if not table.fits(tokens, rows):
                break
            seq.unsent = seq.unsent or (len(table.pages), len(table.window_pages))
            table.take(tokens, rows)
            grown.append(self.growing.pop(seq.request))
        self._starved = bool(self.growing)
        return grown

    def grow_early(self, seq: WorkerSequence, tokens: int) -> int:
        """Give a request pages for so many tokens, if plenty are free. Returns how many its pages hold."""
        table, capacity = seq.table, self._capacity
        lacking, requests = (
            capacity.pages_for(tokens) - len(table.pages),
            capacity.slots - len(self._free_slots),
        )
        if lacking > 0 and 2 * lacking * requests <= self.pool.free and not (self.growing or self.fetches):
            seq.unsent = seq.unsent or (len(table.pages), len(table.window_pages))
            table.take(tokens, range(tokens))
        return len(table.pages) * capacity.page_size

    def choose_victim(self, seqs: Iterable[WorkerSequence]) -> WorkerSequence:
        self.victim = max((seq for seq in seqs if seq.slot is not None), key=_AGE)
        return self.victim

    def allocate_fetches(self) -> list[KVTransfer]:
        transfers = []
        while (seq := next(iter(self.fetches.values()), None)) and self._fits(seq):
            del self.fetches[seq.request]
            self.allocate(seq)
            cached = seq.prefix.reused // self._capacity.page_size if seq.prefix else 0
            pages, window_pages = (
                [NO_PAGE] * len(held[:cached]) + held[cached:]
                for held in (seq.table.pages, seq.table.window_pages)
            )
            transfers.append(KVTransfer(seq.request, seq.attempt, pages, seq.sender, window_pages))
        return transfers

    def can_allocate(self, seq: WorkerSequence) -> bool:
        # A waiting fetch goes first, or smaller prefills could take the pages as fast as they are freed.
        return not self.fetches and self._fits(seq)

    def allocate(self, seq: WorkerSequence) -> None:
        self._free_capacity.take(seq.footprint)
        seq.table.take(*self._needs(seq))
        seq.slot = self._free_slots.pop()

    def cut(self, seq: WorkerSequence, tokens: int, budget: int) -> int:
        if seq.prefix is None:
            return tokens
        copies = seq.footprint.copies
        budget = min(budget // copies, len(self._needs(seq)[1]))
        return copies * seq.prefix.cut(seq.state.decoding.attention_block, self._next_rows(seq), budget)

    def free(self, seq: WorkerSequence) -> None:
        assert seq.slot is not None
        self._free_capacity.give_back(seq.footprint)
        seq.table.release()
        self._free_slots.append(seq.slot)
        seq.slot = None
        if seq is self.victim:
            self.victim = None

    def _fits(self, seq: WorkerSequence) -> bool:
        if self.growing or not self._free_capacity.fits_in_steps(seq.footprint):
            return False
        return seq.table.fits(*self._needs(seq))

    def _needs(self, seq: WorkerSequence) -> tuple[int, range]:
        """The tokens that its pages must hold, and the rows that it may run before it grows again."""
        prefix, sliding = seq.prefix, self._capacity.sliding
        if prefix is None:
            return seq.footprint.tokens, range(seq.footprint.tokens)
        tokens, first_row = keys_in_block(seq.state, seq.state.block), self._next_rows(seq).start
        if seq.slot is None:
            prefix.look_up(seq.state, first_row)
        if prefix.complete:
            return tokens, range(first_row, tokens)
        if sliding and prefix.filled + sliding.chunk < first_row:
            return tokens, range(prefix.filled, prefix.filled + sliding.chunk)
        return tokens, range(prefix.filled, tokens)
