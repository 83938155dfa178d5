"""The queue in which new grammars wait to be built and checked, before any worker is sent one."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sangam.core.errors import OverloadedError, RequestError, UnavailableError
from sangam.text.grammar import Grammars
from sangam.text.lru import LRUCache, grammar_size
from sangam.text.trial import fault_of

T = TypeVar("T")

THREADS = 2
_KEPT_SOURCES = 4096
_KEPT_CHARS = 2**25  # of the grammars whose verdicts are kept


def source_key(*fields: object) -> int:
    """Stands for the request fields that a grammar is built from. A collision costs only time."""
    try:
        return hash(repr(fields))
    except (RecursionError, ValueError):  # building will refuse them
        return 0


class _Pool(ThreadPoolExecutor):
    """Threads with a bounded queue, which a caller that is cancelled leaves."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads, thread_name_prefix="sangam-grammar")
        self.requests = 0

    async def run(self, work: Callable[[], T], most_waiting: int | None) -> T:
        if most_waiting is not None and (waiting := self.requests - THREADS) >= most_waiting:
            raise OverloadedError(
                f"{waiting} requests are already waiting for their grammars to compile (--max-pending)"
            )
        self.requests += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self, work)
        finally:
            self.requests -= 1


class CompileQueue:
    """Builds grammars, and checks that they compile.

    It has threads of its own, so that new grammars hold up neither known ones nor long prompts.
    """

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._builder = _Pool(1)  # building is Python, so more threads would only starve the event loop
        self._compilers = _Pool(THREADS)
        self._sources: LRUCache[int, bool] = LRUCache(_KEPT_SOURCES)  # the keys of those that compiled
        self._faults: LRUCache[str, str] = LRUCache(_KEPT_CHARS, grammar_size)  # "" if it is sound
        self._lock = threading.Lock()
        self._closed = False

    @property
    def requests(self) -> int:
        """Those that are waiting, building or compiling."""
        return self._builder.requests + self._compilers.requests

    def close(self) -> None:
        self._closed = True
        for pool in (self._builder, self._compilers):
            pool.shutdown(wait=False)

    async def build(self, source: int, build: Callable[[], T], most_waiting: int | None) -> T:
        """Build a grammar, behind other new ones unless its `source_key` has been remembered."""
        if self._sources.get(source):
            return await asyncio.to_thread(build)
        self._require_open()
        return await self._builder.run(build, most_waiting)

    def remember(self, source: int) -> None:
        self._sources.add(source, True)

    async def check(self, grammar: str, most_waiting: int | None) -> None:
        """Raise unless the grammar can be enforced."""
        if (fault := self._known_fault(grammar)) is None:
            self._require_open()
            fault = await self._compilers.run(lambda: self._judge(grammar), most_waiting)
        if fault:
            raise RequestError(fault, "grammar")

    def _judge(self, grammar: str) -> str:
        self._require_open()
        if (fault := self._known_fault(grammar)) is None:  # an earlier request may have had the same
            fault = self._compile(grammar)
            with self._lock:
                self._faults.add(grammar, fault)
        return fault

    def _compile(self, grammar: str) -> str:
        try:
            if cause := fault_of(grammar):
                return f"`grammar` cannot be enforced: {cause}"
            self._grammars.check(grammar, "grammar")
        except RequestError as error:
            return str(error)
        except OSError as error:
            raise UnavailableError(f"the grammar could not be compiled just now: {error}") from None
        return ""

    def _known_fault(self, grammar: str) -> str | None:
        with self._lock:
            return self._faults.get(grammar)

    def _require_open(self) -> None:
        if self._closed:
            raise UnavailableError("the server is shutting down")
