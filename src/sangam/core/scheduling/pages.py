"""Hands out the pages of a KV pool, and counts references so that pages can be shared."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile

from sangam.core.step import NO_PAGE


class PageAllocator:
    """The pool's free and used pages. A free page stays in the prefix cache until no other is left."""

    def __init__(self, pages: int) -> None:
        self.shared = 0  # references beyond each page's first
        self._size = pages
        self._blank: list[int] = []  # a stack, so that a lightly loaded pool touches little memory
        self._idle: OrderedDict[int, None] = OrderedDict()  # free but cached; least recently used first
        self._references: list[int] = []  # of the pages that have ever been used; a pool can have millions
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self._size - len(self._references) + len(self._blank) + len(self._idle)

    def has_room(self, count: int, shared: Sequence[int]) -> bool:
        """Whether `count` pages can be allocated, after these cached ones have been shared."""
        return count + sum(map(self._idle.__contains__, shared)) <= self.free

    def allocate(self, count: int) -> list[int]:
        if count > self.free:
            raise ValueError(f"{count} pages were asked for, but {self.free} are free")
        pages = [self._blank.pop() if self._blank else self._new_page() for _ in range(count)]
        for page in pages:
            self._references[page] = 1
        return pages

    def cache(self, page: int, digest: bytes) -> None:
        """Enter a page in the prefix cache under the hash of its content, which must not change again."""
        if self._by_hash.setdefault(digest, page) == page:
            self._hashes[page] = digest

    def uncache(self, pages: Iterable[int]) -> None:
        """Take these pages, which are in use, out of the prefix cache."""
        for page in pages:
            if page in self._hashes:
                del self._by_hash[self._hashes.pop(page)]

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached pages with these hashes, up to the first that is missing."""
        return [self._by_hash[digest] for digest in takewhile(self._by_hash.__contains__, hashes)]

    def page_of(self, digest: bytes) -> int:
        return self._by_hash.get(digest, NO_PAGE)

    def share(self, pages: Iterable[int]) -> None:
        """Take one more reference to each of these cached pages."""
        for page in pages:
            if page in self._idle:
                del self._idle[page]
                self._references[page] = 1
            else:
                self._count(page, 1)
                self.shared += 1

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix is evicted from its end
            if self._count(page, -1) > 0:
                self.shared -= 1
            elif page in self._hashes:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def _new_page(self) -> int:
        """A page that has never been used, or else the cached one that has been free for longest."""
        if len(self._references) < self._size:
            self._references.append(0)
            return len(self._references) - 1
        page, _ = self._idle.popitem(last=False)
        del self._by_hash[self._hashes.pop(page)]
        return page

    def _count(self, page: int, change: int) -> int:
        if self._references[page] == 0:
            raise ValueError(f"page {page} is not in use")
        self._references[page] += change
        return self._references[page]
