"""A priority queue of requests, in which neither a low priority nor a large size can starve."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

# Once so many more urgent or smaller requests have overtaken the first in `order`, it goes next.
MAX_OVERTAKES = 16

Order = tuple[int, ...]
_Urgency = tuple[int, int]  # a priority and a size
_PLAIN = 0, 0


@dataclass(slots=True, eq=False)
class _Place(Generic[T]):
    item: T
    urgency: _Urgency
    needs_pages: bool
    overtaken: int = 0


_Entry = tuple[_Urgency, Order, int, _Place[T]]  # the third is a ticket that breaks ties
_Heap = list[_Entry[T]]


class RequestQueue(Generic[T]):
    """A queue of requests that wait for their prefills.

    The lowest `priority` goes first, among equals the lowest `size`, and then the lowest `order`.

    A request that waits for pages blocks others that need pages, but not those that already hold theirs.
    """

    def __init__(self, can_allocate: Callable[[T], bool] = lambda _: True) -> None:
        self._can_allocate = can_allocate
        self._places: dict[T, _Place[T]] = {}
        self._tickets = 0
        self._prioritized = 0  # items with a priority or a size; without any, nothing is overtaken
        # In each pair, the second heap has the items that need pages. Removed entries are dropped lazily.
        self._by_urgency: tuple[_Heap[T], _Heap[T]] = ([], [])
        self._by_order: tuple[_Heap[T], _Heap[T]] = ([], [])

    def __len__(self) -> int:
        return len(self._places)

    def add(self, item: T, order: Order, priority: int = 0, size: int = 0, needs_pages: bool = False) -> None:
        place = self._places[item] = _Place(item, (priority, size), needs_pages)
        self._tickets += 1
        self._prioritized += place.urgency != _PLAIN
        heapq.heappush(self._by_urgency[needs_pages], (place.urgency, order, self._tickets, place))
        heapq.heappush(self._by_order[needs_pages], (_PLAIN, order, self._tickets, place))

    def first(self) -> T | None:
        oldest = self._oldest_if_at_risk()
        overdue = oldest is not None and oldest.overtaken >= MAX_OVERTAKES
        place = self._first(self._by_order if overdue else self._by_urgency, check_pages=True)
        return None if place is None else place.item

    def take(self, item: T) -> None:
        """Remove an item in order to serve it, and count whether it overtook the oldest."""
        oldest = self._oldest_if_at_risk()
        if oldest is not None and (place := self._places[item]).urgency < oldest.urgency:
            # One that holds its pages takes none from the oldest, and will end by itself.
            oldest.overtaken += place.needs_pages or not oldest.needs_pages
        self.remove(item)

    def remove(self, item: T) -> None:
        if (place := self._places.pop(item, None)) is not None:
            self._prioritized -= place.urgency != _PLAIN
            for heap in (*self._by_urgency, *self._by_order):
                if len(heap) > 2 * len(self._places):
                    heap[:] = sorted(filter(self._is_waiting, heap))

    def _oldest_if_at_risk(self) -> _Place[T] | None:
        return self._first(self._by_order) if self._prioritized else None

    def _first(self, heaps: tuple[_Heap[T], _Heap[T]], check_pages: bool = False) -> _Place[T] | None:
        free, needy = self._top(heaps[0]), self._top(heaps[1]) if heaps[1] else None
        if needy is None or (check_pages and not self._can_allocate(needy[3].item)):
            return free and free[3]
        return (needy if free is None else min(free, needy))[3]

    def _top(self, heap: _Heap[T]) -> _Entry[T] | None:
        while heap and not self._is_waiting(heap[0]):
            heapq.heappop(heap)
        return heap[0] if heap else None

    def _is_waiting(self, entry: _Entry[T]) -> bool:
        return self._places.get(entry[3].item) is entry[3]
