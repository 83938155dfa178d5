"""Decides when workers that were asked to terminate may begin to drain.

systemd and Slurm signal the server and all its workers at once. If they all drained, the requests in
flight would be left with nowhere to run their next blocks.
"""

from collections.abc import Collection
from typing import NamedTuple

_TOGETHER = 0.25  # seconds within which signals count as one


class _Notice(NamedTuple):
    time: float
    newest_request: int


class PendingDrains:
    def __init__(self) -> None:
        self._notices: dict[int, _Notice] = {}

    def add(self, worker: int, now: float, requests: Collection[int]) -> None:
        self._notices[worker] = _Notice(now, max(requests, default=-1))

    def due(self, now: float, serving: Collection[int], requests: Collection[int]) -> list[int]:
        """The workers to drain now. The last ones first finish what was accepted before their notice."""
        self._notices = {worker: notice for worker, notice in self._notices.items() if worker in serving}
        others_stay = len(serving) > len(self._notices)
        return [
            worker
            for worker, notice in self._notices.items()
            if now - notice.time > _TOGETHER
            and (others_stay or all(request > notice.newest_request for request in requests))
        ]
