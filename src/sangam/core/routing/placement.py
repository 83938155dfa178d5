"""Chooses the worker that runs a prefill, and the one that decodes on its KV: the paper's Algorithm 2."""

import itertools
import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sangam.core.layout import Role
from sangam.core.messages import Keep
from sangam.core.request.state import RequestState
from sangam.core.scheduling.capacity import Footprint, FreeCapacity

Routing = Literal["least-loaded", "round-robin", "random"]


@dataclass(slots=True, eq=False)
class WorkerView:
    """The Router's view of a worker."""

    id: int
    role: Role
    host: str
    free: FreeCapacity
    token_budget: int
    outstanding: int = 0  # prefill tokens assigned and not yet processed: the paper's o_w
    prefills: int = 0  # the requests that make up `outstanding`, less the sticky ones
    sticky_requests: int = 0  # see `RoutedRequest.sticky`
    held: int = 0  # KV tokens of all its requests
    requests: set[int] = field(default_factory=set)
    draining: bool = False
    quarantined: int | None = None  # a suspect request that has this worker to itself
    doubted: bool = False  # not heard from since another worker died, perhaps along with it
    keep: Keep | None = None  # what it was last told
    last_chosen: int = 0

    def can_allocate(self, footprint: Footprint) -> bool:
        return self.free.fits(footprint)

    @property
    def decode_rows(self) -> int:
        """The rows of a step in which all its requests decode."""
        return self.free.capacity.decode_rows - self.free.decode_rows

    @property
    def fullness(self) -> float:
        """The used share of its pages, slots or decode rows, whichever is largest."""
        free, capacity = self.free, self.free.capacity
        pool = capacity.pages * capacity.page_size
        window = free.window_pages / capacity.sliding.pages if capacity.sliding else 1
        return 1 - min(
            free.tokens / pool, window, free.slots / capacity.slots, free.decode_rows / capacity.decode_rows
        )


class Turn(NamedTuple):
    """A turn that needs a worker for its prefill, with the state of the Router's queues."""

    footprint: Footprint
    rows: int
    sticky: bool
    queued: int  # prefills at the Router, this one among them
    decodes_pending: bool  # whether some hand-off is waiting for a receiver, whose pages no prefill may take


class Placement:
    def __init__(self, overflow_threshold: float, routing: Routing = "least-loaded", seed: int = 0) -> None:
        self._threshold = overflow_threshold
        self._routing = routing
        self._random = random.Random(seed)
        self._choices = itertools.count(1)
        self.set_workers([])

    def set_workers(self, workers: Iterable[WorkerView]) -> None:
        self.serving = [worker for worker in workers if not worker.draining]
        self._prefill = [worker for worker in self.serving if worker.role == "prefill"]
        self._colocated = [worker for worker in self.serving if worker.role == "colocated"]
        self.decode_side = [worker for worker in self.serving if worker.role != "prefill"]

    @property
    def disaggregated(self) -> bool:
        """Whether some workers only prefill and others decode. If not, every worker acts as colocated."""
        return bool(self._prefill and self.decode_side)

    def queue_order(self, request: int, state: RequestState) -> int:
        """A turn's rank within its round in the Router's queue, lowest first: its request's age."""
        return request

    def for_prefill(self, turn: Turn) -> WorkerView | None:
        """The worker for a turn's prefill, or None if the turn must wait at the Router."""
        footprint = turn.footprint
        if not self.disaggregated:
            return None if turn.decodes_pending else self.for_whole_turn(footprint, self.serving)
        worker = self._least_loaded(self._prefill, footprint)
        # Overflow to a colocated worker, unless a hand-off is already waiting for pages on one.
        if worker is None and self._threshold < math.inf and not turn.decodes_pending:
            worker = self._least_loaded(self._colocated, footprint)
        return worker

    def for_whole_turn(self, footprint: Footprint, pool: list[WorkerView]) -> WorkerView | None:
        """The worker for both a turn's prefill and its decodes. If all are full, it queues on one."""
        candidates = [worker for worker in pool if worker.can_allocate(footprint)]
        if candidates:
            return self._choose(candidates, lambda worker: (worker.outstanding, worker.held))
        return self._choose(pool, lambda worker: (-worker.free.tokens, worker.outstanding))

    def for_decode(self, footprint: Footprint, sender: WorkerView) -> WorkerView | None:
        """The receiver of a hand-off. KV is large, so one on the sender's host is preferred."""
        candidates = [worker for worker in self.decode_side if worker.can_allocate(footprint)]
        near = [worker for worker in candidates if worker.host == sender.host]
        return self._choose(near or candidates, self._decode_load)

    def _decode_load(self, worker: WorkerView) -> tuple[float, int]:
        return worker.held, worker.outstanding

    def _least_loaded(self, pool: list[WorkerView], footprint: Footprint) -> WorkerView | None:
        under = [
            worker
            for worker in pool
            if worker.outstanding < self._threshold and worker.can_allocate(footprint)
        ]
        return self._choose(under, lambda worker: (worker.outstanding, worker.held))

    def _choose(
        self, candidates: list[WorkerView], load: Callable[[WorkerView], tuple[float, int]]
    ) -> WorkerView | None:
        if not candidates:
            return None
        if self._routing == "least-loaded":
            return min(candidates, key=load)
        if self._routing == "random":
            return self._random.choice(candidates)
        chosen = min(candidates, key=lambda worker: worker.last_chosen)
        chosen.last_chosen = next(self._choices)
        return chosen
