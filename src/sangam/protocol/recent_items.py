"""The latest output items of /v1/responses, for clients that send back only their ids, as Vercel's does."""

import sys
import threading

from sangam.protocol.translation import Json
from sangam.text.lru import LRUCache

MAX_BYTES = 64 * 2**20
_ENTRY_BYTES = 512  # beside the strings


class RecentItems:
    """Holds flat items in memory, and forgets the longest unused. Their ids cannot be guessed or listed."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._items: LRUCache[str, Json] = LRUCache(max_bytes, _size_of)
        self._lock = threading.Lock()  # a large request is translated in a thread

    def add(self, item_id: str, item: Json) -> None:
        with self._lock:
            self._items.add(item_id, item)

    def get(self, item_id: str) -> Json | None:
        with self._lock:
            return self._items.get(item_id)


def _size_of(_: str, item: Json) -> int:
    return _ENTRY_BYTES + sum(map(sys.getsizeof, item.values()))


RECENT_ITEMS = RecentItems()
