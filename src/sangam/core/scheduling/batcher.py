"""Admits prefills to steps under a token budget: the paper's Algorithm 1.

A prefill under full attention cannot be chunked. So the budget that a step leaves unused is carried over as
a *deficit*, as in deficit round-robin, until it covers the first waiting prefill.
"""

from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from sangam.core.scheduling.queue import Order, RequestQueue

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)

# After so many steps a prefill is admitted over budget, since decodes that fill the budget leave no deficit.
MAX_WAIT_STEPS = 64


class Allocator(Protocol[T_contra]):
    """Gives requests their slots and KV pages."""

    def can_allocate(self, request: T_contra, /) -> bool: ...

    def allocate(self, request: T_contra, /) -> None: ...

    def cut(self, request: T_contra, tokens: int, budget: int, /) -> int:
        """How many tokens the prefill would run now: all of them, or a chunk if it is block-causal."""


class Batcher(Generic[T]):
    """Chooses the waiting prefills that join a step. Its decodes use the budget first."""

    def __init__(self, token_budget: int, step_rows: int, allocator: Allocator[T]) -> None:
        self.token_budget = token_budget
        self.deficit = 0
        self.backlogged = False  # whether the last step left a prefill waiting for budget
        self._step_rows = step_rows
        self._allocator = allocator
        self._steps_waited = 0
        self._waiting: dict[T, tuple[int, bool]] = {}  # each prefill's tokens, and whether it has its pages
        self._queue: RequestQueue[T] = RequestQueue(allocator.can_allocate)

    def __len__(self) -> int:
        return len(self._waiting)

    def add(
        self, request: T, tokens: int, order: Order, allocated: bool = False, priority: int = 0, size: int = 0
    ) -> None:
        self._waiting[request] = tokens, allocated
        self._queue.add(request, order, priority, size, needs_pages=not allocated)

    def remove(self, request: T) -> None:
        self._waiting.pop(request, None)
        self._queue.remove(request)

    @property
    def overdue(self) -> bool:
        """Whether the first prefill could not join even the step that would have let it in over budget."""
        return self._steps_waited > MAX_WAIT_STEPS

    def can_admit(self) -> bool:
        """Whether some prefill waits for nothing but its turn."""
        return bool(self._waiting) and self._queue.first() is not None

    def admit(
        self, decode_tokens: int, kept_share: float = 0.0, begin: Callable[[T], None] | None = None
    ) -> list[T]:
        """Remove and return the prefills of the next step, whose decodes have `decode_tokens` rows.

        Decodes cannot use up `kept_share` of the budget. `begin` is told of each before the next is chosen.
        """
        charged = (
            min(decode_tokens, int(self.token_budget * (1 - kept_share))) if kept_share else decode_tokens
        )
        budget = self.token_budget - charged + self.deficit
        rows = decode_tokens
        admitted: list[T] = []
        head = None
        while self._waiting and (head := self._queue.first()) is not None:
            tokens, allocated = self._waiting[head]
            tokens = self._allocator.cut(head, tokens, min(budget, self._step_rows - rows))
            idle = rows == 0
            overdue = not admitted and self._steps_waited >= MAX_WAIT_STEPS
            if not (tokens <= budget or idle or overdue) or rows + tokens > self._step_rows:
                break
            del self._waiting[head]
            self._queue.take(head)
            if not allocated:
                self._allocator.allocate(head)
            if begin is not None:
                begin(head)
            admitted.append(head)
            budget -= tokens
            rows += tokens

        if not self._waiting:
            self.deficit = 0  # or a trickle of small prefills would build up a large one
        elif head is None:
            self.deficit = max(min(budget, self.deficit), 0)  # it does not grow while pages are lacking
        else:
            self.deficit = max(budget, 0)
        self.backlogged = bool(self._waiting) and head is not None
        self._steps_waited = self._steps_waited + 1 if self.backlogged and not admitted else 0
        return admitted
