"""The Router's record of one request."""

from dataclasses import dataclass

from sangam.core.request.state import RequestState
from sangam.core.routing.placement import WorkerView
from sangam.core.scheduling.capacity import Footprint


@dataclass(slots=True, eq=False)
class RoutedRequest:
    """A request's tokens, where it is, and what has gone wrong for it so far."""

    id: int
    state: RequestState
    footprint: Footprint
    round: int  # see `rounds.py`
    begun: bool = False  # some pass of it has ended
    attempt: int = 0
    worker: WorkerView | None = None
    outstanding: int = 0  # its part of its worker's `outstanding`
    waiting: bool = False  # for a worker, or for pages on one
    deaths: int = 0  # of workers that it was assigned to during this block
    faults: int = 0  # those deaths at which it was not just waiting for pages
    failed_transfers: int = 0
    next_transfer: int = 0  # the first block in which its KV may move again
    rows: int = 0  # of this attempt's prefill
    sticky: bool = False  # in this attempt it is resident, or must do without a KV transfer
    # While its KV is on the way from `worker` to `receiver`:
    hand_off: bool = False
    receiver: WorkerView | None = None
    prefilled: bool = False
    fetched: bool = False

    @property
    def awaits_pages(self) -> bool:
        return self.footprint.grows and self.receiver is not None and self.receiver.free.overdrawn
