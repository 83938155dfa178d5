"""A least-recently-used cache that is bounded by its entries' total size."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

_LEAST_GRAMMAR_CHARS = 2**15  # what a shorter grammar counts as, which bounds their number


def grammar_size(grammar: str, _: object) -> int:
    """The `size_of` of a cache whose keys are grammars."""
    return max(len(grammar), _LEAST_GRAMMAR_CHARS)


class LRUCache(Generic[K, V]):
    """Keeps the most recently used entries whose sizes total at most `capacity`, and always the newest."""

    def __init__(self, capacity: int, size_of: Callable[[K, V], int] = lambda *_: 1) -> None:
        self._free, self._size_of = capacity, size_of
        self._values: OrderedDict[K, V] = OrderedDict()

    def get(self, key: K) -> V | None:
        if key in self._values:
            self._values.move_to_end(key)
        return self._values.get(key)

    def add(self, key: K, value: V) -> list[V]:
        """Returns the values that were evicted to make room."""
        if key in self._values:
            self._free += self._size_of(key, self._values.pop(key))
        self._values[key] = value
        self._free -= self._size_of(key, value)
        evicted = []
        while self._free < 0 and len(self._values) > 1:
            oldest, its_value = self._values.popitem(last=False)
            self._free += self._size_of(oldest, its_value)
            evicted.append(its_value)
        return evicted
