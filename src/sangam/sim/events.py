"""Simulated time."""

import heapq
import itertools
from collections.abc import Callable
from typing import Any

Event = list[Any]  # time, serial number, action


class Events:
    def __init__(self) -> None:
        self.now = 0.0
        self._heap: list[Event] = []
        self._serials = itertools.count()

    def at(self, time: float, action: Callable[[], object]) -> Event:
        """Events of one moment happen in the order in which they were made."""
        event = [time, next(self._serials), action]
        heapq.heappush(self._heap, event)
        return event

    def cancel(self, event: Event) -> None:
        event[2] = None

    def run(self, until: Callable[[], object]) -> None:
        heap = self._heap
        while not until():
            time, _, action = heapq.heappop(heap)
            if action is not None:
                self.now = time
                action()
