"""Deficit token-budget batching: the paper's Algorithm 1."""

import heapq
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")
T_contra = TypeVar("T_contra", contravariant=True)

# Decodes that fill the budget earn no deficit, so without this bound a prefill could wait for ever.
MAX_WAIT_STEPS = 64


class Memory(Protocol[T_contra]):
    def has_room_for(self, request: T_contra, /) -> bool: ...

    def seat(self, request: T_contra, /) -> None: ...


@dataclass(order=True, slots=True)
class _Prefill(Generic[T]):
    order: tuple[int, ...]
    request: T = field(compare=False)
    tokens: int = field(compare=False)
    seated: bool = field(compare=False)


class Batcher(Generic[T]):
    """Chooses the prefills that join a step's decodes, which are never displaced."""

    def __init__(self, token_budget: int, step_rows: int, memory: Memory[T]) -> None:
        self.token_budget = token_budget
        self.deficit = 0
        self.backlogged = False  # whether the last step left a prefill waiting for budget
        self._step_rows = step_rows
        self._memory = memory
        self._steps_waited = 0
        self._waiting: dict[T, _Prefill[T]] = {}
        # Two heaps, so that requests which hold their pages can pass one that waits for pages.
        self._seated: list[_Prefill[T]] = []
        self._unseated: list[_Prefill[T]] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, request: T, tokens: int, order: tuple[int, ...], seated: bool = False) -> None:
        prefill = self._waiting[request] = _Prefill(order, request, tokens, seated)
        heapq.heappush(self._seated if seated else self._unseated, prefill)

    def remove(self, request: T) -> None:
        self._waiting.pop(request, None)
        for heap in (self._seated, self._unseated):
            if len(heap) > 2 * len(self._waiting):
                heap[:] = sorted(prefill for prefill in heap if self._is_waiting(prefill))

    def admit(self, decode_tokens: int) -> list[T]:
        """Take the prefills of one step."""
        budget = self.token_budget - decode_tokens + self.deficit
        rows = decode_tokens
        admitted: list[T] = []
        while (head := self._head()) is not None:
            idle = rows == 0
            overdue = not admitted and self._steps_waited >= MAX_WAIT_STEPS
            if not (head.tokens <= budget or idle or overdue) or rows + head.tokens > self._step_rows:
                break  # prefills cannot be split
            del self._waiting[head.request]
            if not head.seated:
                self._memory.seat(head.request)
            admitted.append(head.request)
            budget -= head.tokens
            rows += head.tokens

        if not self._waiting:
            self.deficit = 0  # as in deficit round-robin; otherwise small prefills would hoard it
        elif head is None:
            self.deficit = max(min(budget, self.deficit), 0)  # waiting for memory earns nothing
        else:
            self.deficit = max(budget, 0)
        self.backlogged = head is not None
        self._steps_waited = self._steps_waited + 1 if self.backlogged and not admitted else 0
        return admitted

    def _head(self) -> _Prefill[T] | None:
        """The first prefill in order that memory allows."""
        seated, unseated = self._first(self._seated), self._first(self._unseated)
        if unseated is None or not self._memory.has_room_for(unseated.request):
            return seated
        return unseated if seated is None else min(seated, unseated)

    def _first(self, heap: list[_Prefill[T]]) -> _Prefill[T] | None:
        while heap and not self._is_waiting(heap[0]):
            heapq.heappop(heap)
        return heap[0] if heap else None

    def _is_waiting(self, prefill: _Prefill[T]) -> bool:
        return self._waiting.get(prefill.request) is prefill
