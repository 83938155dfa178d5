"""Runs simulations on several cores."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Self, TypeVar

from sangam.core.errors import ConfigError, SangamError

Task = TypeVar("Task")
Result = TypeVar("Result")

_MOST_JOBS = 256
_MOST_DEFAULT_JOBS = 8


class Pool:
    """With one job, all runs in this process."""

    def __init__(self, jobs: int | None = None) -> None:
        if jobs is not None and not 1 <= jobs <= _MOST_JOBS:
            raise ConfigError(f"--jobs must be between 1 and {_MOST_JOBS}, not {jobs}")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.jobs = jobs or min(cores or 1, _MOST_DEFAULT_JOBS)
        self._executor: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        if self.jobs > 1:
            self._executor = ProcessPoolExecutor(self.jobs, multiprocessing.get_context("spawn"), _be_a_child)
        return self

    def __exit__(self, *_: object) -> None:
        if self._executor is not None:
            self._executor.shutdown(cancel_futures=True)

    def map(self, run: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        try:
            yield from self._executor.map(run, tasks) if self._executor else map(run, tasks)
        except BrokenExecutor:
            raise SangamError("a simulating process was killed; if memory ran out, lower --jobs") from None


def _be_a_child() -> None:
    """End without a traceback on Ctrl-C, and with the parent however that ends."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
