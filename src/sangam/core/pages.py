"""Hands out the pages of a KV pool, and counts references so that pages can be shared."""

from collections.abc import Iterable


class PageAllocator:
    def __init__(self, pages: int) -> None:
        # A stack, so that a lightly loaded pool touches little memory.
        self._free = list(reversed(range(pages)))
        self._references = [0] * pages

    @property
    def free(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        if count > len(self._free):
            raise ValueError(f"{count} pages were asked for, but {len(self._free)} are free")
        pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            self._references[page] = 1
        return pages

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._count(page, 1)

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            if self._count(page, -1) == 0:
                self._free.append(page)

    def _count(self, page: int, change: int) -> int:
        if self._references[page] == 0:
            raise ValueError(f"page {page} is not in use")
        self._references[page] += change
        return self._references[page]
