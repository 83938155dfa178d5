"""Placement under `--layout auto`: prefills wait at the Router, oldest first, until a worker can start.

A prefill that is assigned early may wait behind a long one while another worker falls idle, and a newer
request may pass it there. Held back, it goes to whichever worker it will disturb least.
"""

import math

from sangam.core.placement import Placement, Turn, Worker
from sangam.core.step_times import StepTimes

FULL_STEP = 4  # times the free rows: a step this large wastes little
# With this many prefills waiting for each prefill worker, it is sent its next while it still runs one.
_QUEUE_TO_PREFETCH = 1.5
# For each of those, a prefill may stall this share of the free rows in decodes, and at most all of them.
_STALLED_FOR_EACH_WAITING = 0.4


def weight_of_prefill(rows: float, times: StepTimes) -> float:
    """From 0 to 1. A short prefill hardly delays the decodes beside it."""
    return min(1.0, rows / (2 * FULL_STEP * times.free_rows))


class LatePlacement(Placement):
    oldest_first = True

    def __init__(self, times: StepTimes) -> None:
        super().__init__(math.inf)
        self._times = times

    def for_prefill(self, turn: Turn) -> Worker | None:
        if turn.stays or len(self.serving) == 1:
            return self.for_whole_turn(turn.need, self.decode_side or self.serving)
        free_rows, weight = self._times.free_rows, weight_of_prefill(turn.rows, self._times)
        full_step = FULL_STEP * free_rows
        queue = turn.queued / len(self._prefill) if self.disaggregated else math.inf
        may_stall = free_rows * min(_STALLED_FOR_EACH_WAITING * queue, 1) if self.disaggregated else math.inf

        best, least = None, math.inf
        for worker in self.serving:
            # A request that stays may have a prefill outstanding at all times.
            if (worker.outstanding >= full_step and not worker.stayers) or not worker.has_room(turn.need):
                continue
            stalled = worker.decode_rows * weight
            if worker.role != "prefill" and (stalled > may_stall or turn.decodes_pending):
                continue
            harm = stalled + worker.outstanding / (8 * FULL_STEP) + (worker.role != "prefill")
            if harm < least:
                best, least = worker, harm
        if best is None and queue > _QUEUE_TO_PREFETCH:
            busy = [one for one in self._prefill if len(one.requests) < 2 and one.has_room(turn.need)]
            return min(busy, key=lambda worker: worker.outstanding, default=None)
        return best

    def _decode_load(self, worker: Worker) -> tuple[float, int]:
        # Its prefills will stall about half of a block's decodes.
        return worker.decode_rows + worker.outstanding / (8 * FULL_STEP), worker.held
