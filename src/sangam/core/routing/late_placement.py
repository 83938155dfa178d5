"""Placement under `--layout auto`. While roles are split, a prefill waits until a worker can start it.

A prefill that is assigned early may wait behind a long one while another worker falls idle, and a newer
request may pass it there. Held back, it goes to whichever worker it will disturb least.
"""

import math

from sangam.core.request.state import RequestState
from sangam.core.routing.placement import Placement, Turn, WorkerView
from sangam.core.routing.step_times import StepTimes
from sangam.core.scheduling.capacity import USUAL_BLOCK

# Rows, in units of `StepTimes.free_rows`:
FULL_STEP = 4  # a step this large uses the device well
_HEAVY_PREFILL = 6  # a prefill this long has the full weight of 1
# How many decode rows a prefill on a colocated worker may delay, in units of `StepTimes.free_decode_rows`:
_STALLED_FOR_EACH_QUEUED = 0.75
_MOST_STALLED = 1.7

_YIELDED_FOR_EACH_WORKER = 6  # queue places that a prompt yields for each factor of e in its length


def weight_of_prefill(rows: float, times: StepTimes) -> float:
    """How much a prefill delays the decodes in its step: from 0 for a short one, to 1."""
    return min(1.0, rows / (_HEAVY_PREFILL * times.free_rows))


class LatePlacement(Placement):
    def __init__(self, times: StepTimes) -> None:
        super().__init__(math.inf)
        self._times = times

    def queue_order(self, request: int, state: RequestState) -> int:
        """Oldest request first, but a long prompt begins behind a few newer and shorter ones."""
        if state.passes:
            return request
        size = math.log1p(len(state.prompt) / self._times.free_rows)
        return request + round(_YIELDED_FOR_EACH_WORKER * len(self.serving) * size)

    def for_prefill(self, turn: Turn) -> WorkerView | None:
        if turn.sticky or not self.disaggregated:
            pool = [] if turn.decodes_pending else self.decode_side or self.serving
            return self.for_whole_turn(turn.footprint, pool)
        queue = turn.queued / len(self._prefill)
        may_stall = self._times.free_decode_rows * min(_STALLED_FOR_EACH_QUEUED * queue, _MOST_STALLED)
        return self._least_disturbed(turn, may_stall)

    def _least_disturbed(self, turn: Turn, may_stall: float) -> WorkerView | None:
        """The worker that can start the prefill now and delays the fewest decode rows, up to `may_stall`."""
        full_step, weight = FULL_STEP * self._times.free_rows, weight_of_prefill(turn.rows, self._times)
        best, least = None, math.inf
        for worker in self.serving:
            # A sticky request may always have a prefill outstanding, so its worker never counts as busy.
            if (worker.outstanding >= full_step and not worker.sticky_requests) or not worker.can_allocate(
                turn.footprint
            ):
                continue
            stalled, overflows = worker.decode_rows * weight, worker.role != "prefill"
            if overflows and (stalled > may_stall or turn.decodes_pending):
                continue
            harm = stalled + self._wait_in_rows(worker) + overflows
            if harm < least:
                best, least = worker, harm
        return best

    def _decode_load(self, worker: WorkerView) -> tuple[float, int]:
        return worker.decode_rows + self._wait_in_rows(worker), worker.held

    def _wait_in_rows(self, worker: WorkerView) -> float:
        """A worker's outstanding prefills as decode rows: a full step of them equals one request's decode."""
        return USUAL_BLOCK * worker.outstanding / (FULL_STEP * self._times.free_rows)
