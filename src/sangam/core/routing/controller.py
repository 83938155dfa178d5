"""`--token-budget auto` and `--layout auto`: adapts workers' token budgets and roles to the load.

It goes by step times and by the requests now in the cluster, and never predicts how long a reply will be.
Budgets are *tight* (one full step) during a burst of prefills. The layout is *split* while some workers only
prefill. docs/auto.md explains the rules.
"""

import math
from collections import Counter
from collections.abc import Callable

from sangam.core.layout import Role
from sangam.core.messages import Command, Stepped
from sangam.core.routing.late_placement import FULL_STEP, LatePlacement, weight_of_prefill
from sangam.core.routing.placement import Placement, WorkerView
from sangam.core.routing.router import Router
from sangam.core.routing.step_times import StepTimes
from sangam.core.settings import Settings

# Times are in units of the smallest step, so that they suit any model and device.
_INTERVAL = 8  # between decisions
_MEMORY = 64  # of the moving averages
# Requests a worker above _OVERLOAD, summed over time. An overload that exceeds this will not pass by itself.
_LARGEST_BURST = 80 * 24 * _MEMORY

# Thresholds with hysteresis: the first of a pair makes a change, and the second undoes it.
_TIGHTEN, _LOOSEN = 1.3, 0.9  # prefills for each worker
_NARROW, _WIDE = 0.5, 0.75  # the decodes' share of a tight budget
_SPLIT, _MERGE = 1.8, 1.0  # requests for each worker
_OVERLOAD, _RELIEF = 16, 12  # likewise

_MARGIN = 1.15  # the factor by which another number of prefill workers must be better
_BUDGET_MARGIN = 1.25
# A worker's ideal decode batch, in free decode rows: usual * (prefills a prefill worker) ** exponent.
_USUAL_BATCH, _BATCH_EXPONENT, _LARGEST_BATCH = 0.9, 0.75, 2.0
_FULLEST = 0.8  # the share of its capacity that a decoding worker should use at most
# While more than this share of requests waits for KV, splitting costs more than it gains.
_MOST_IN_TRANSFER = 0.15
_TRANSFER_MEMORY = 8 * _MEMORY
_LONGEST_PAUSE = 32 * _TRANSFER_MEMORY


def make_router(
    settings: Settings, send: Callable[[int, Command], None], seed: int = 0
) -> tuple[Router, "Controller"]:
    times = StepTimes()
    if settings.auto_layout:
        placement: Placement = LatePlacement(times)
    else:
        placement = Placement(settings.overflow_threshold, settings.routing, seed)
    router = Router(placement, send)
    return router, Controller(router, times, settings)


class Controller:
    """Sets budgets and roles through `Router.assign`. Call `stepped` with all steps, or with a sample."""

    def __init__(self, router: Router, times: StepTimes, settings: Settings) -> None:
        self._router, self._times, self._settings = router, times, settings
        self._active = settings.auto_layout or not isinstance(settings.token_budget, int)
        self._looked_at = -math.inf
        # Moving averages:
        self._prefilling = 0.0  # requests that wait for a prefill or are in one, less the sticky ones
        self._decoding = 0.0
        self._decode_rows = 0.0
        self._filled = 0.0  # the capacity that the decoding requests take, in whole workers
        self._in_transfer = 0.0  # a share of all requests
        self._burst = 0.0  # of the present overload, so far
        self._tight = False
        self._full_step = 0
        self._split = False
        self._paused_until = -math.inf
        self._pause = _TRANSFER_MEMORY

    def stepped(self, step: Stepped, now: float) -> None:
        if not self._active:
            return
        self._times.add(step)
        floor_s = self._times.floor_s
        if not floor_s or now - self._looked_at < _INTERVAL * floor_s:
            return
        elapsed, self._looked_at = (now - self._looked_at) / floor_s, now
        workers = [worker for worker in self._router.workers.values() if not worker.draining]
        if not workers:
            return
        self._observe(workers, elapsed)
        saturated = self._is_saturated(len(workers), elapsed)
        self._choose_tightness(len(workers), saturated)
        roles = {worker: worker.role for worker in workers}
        if self._settings.auto_layout:
            self._watch_transfers(now, floor_s)
            roles.update({worker: "colocated" for worker in workers if worker.role == "decode"})
            _deal_roles(roles, 0 if saturated else self._prefill_workers(workers, now))
        for worker, role in roles.items():
            self._router.assign(worker.id, role, self._budget(worker, role, len(workers)))

    def _observe(self, workers: list[WorkerView], elapsed: float) -> None:
        router = self._router
        prefilling = router.queued + sum(worker.prefills for worker in workers)
        decoding = max(len(router.requests) - prefilling, 0)
        share = decoding / max(sum(len(worker.requests) for worker in workers), 1)
        weight = 1 - math.exp(-elapsed / _MEMORY)
        self._prefilling += weight * (prefilling - self._prefilling)
        self._decoding += weight * (decoding - self._decoding)
        self._decode_rows += weight * (share * sum(one.decode_rows for one in workers) - self._decode_rows)
        self._filled += weight * (share * sum(one.fullness for one in workers) - self._filled)
        in_transfer = len(router.transfers) / max(len(router.requests), 1)
        self._in_transfer += min(elapsed, _MEMORY) / _TRANSFER_MEMORY * (in_transfer - self._in_transfer)

    def _is_saturated(self, workers: int, elapsed: float) -> bool:
        """Whether overload is deep or has lasted. Then only throughput counts.

        Large colocated steps maximize that, but lengthen the tail of a peak that would soon have passed.
        """
        requests = (self._prefilling + self._decoding) / workers
        if requests < _RELIEF:
            self._burst = 0.0
        self._burst += max(requests - _OVERLOAD, 0) * min(elapsed, _MEMORY)
        return self._burst > _LARGEST_BURST

    def _choose_tightness(self, workers: int, saturated: bool) -> None:
        """Tighten budgets while a burst of prefills would stall decodes. A lone one is best run at once."""
        full_step = round(FULL_STEP * self._times.free_rows)
        if not self._full_step / _BUDGET_MARGIN <= full_step <= self._full_step * _BUDGET_MARGIN:
            self._full_step = full_step
        burst = self._prefilling / workers > (_LOOSEN if self._tight else _TIGHTEN)
        # Wide decodes would leave the prefills no budget at all.
        narrow = self._decode_rows / workers < full_step * (_WIDE if self._tight else _NARROW)
        self._tight = burst and narrow and not saturated

    def _budget(self, worker: WorkerView, role: Role, workers: int) -> int:
        settings, most = self._settings, worker.free.capacity.token_budget
        if role == "prefill" or isinstance(settings.token_budget, int):
            return settings.token_budget_of(role)
        adapts = settings.token_budget == "auto" or workers > 1
        return min(self._full_step, most) if self._tight and adapts else most

    def _watch_transfers(self, now: float, floor_s: float) -> None:
        """Pause splitting while KV transfers are slow. Only a split measures them, so retry with back-off."""
        if self._in_transfer > _MOST_IN_TRANSFER:
            if now > self._paused_until + _LONGEST_PAUSE * floor_s:
                self._pause = _TRANSFER_MEMORY
            self._paused_until = now + self._pause * floor_s
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._in_transfer = 0.0

    def _prefill_workers(self, workers: list[WorkerView], now: float) -> int:
        """How many prefill workers there should be."""
        total = len(workers)
        self._split = (self._prefilling + self._decoding) / total > (_MERGE if self._split else _SPLIT)
        if not self._split or now < self._paused_until:
            return 0  # with a worker for each request, none disturbs another
        count = min(sum(worker.role == "prefill" for worker in workers), total - 1)
        while count < total - 1 and self._crowding(count + 0.5, total) * _MARGIN < 1:
            count += 1
        while count > 0 and self._crowding(count - 0.5, total) > _MARGIN:
            count -= 1
        return count

    def _crowding(self, prefill_workers: float, total: int) -> float:
        """The decoding workers' load over its target, with so many prefill workers. Above 1, use fewer."""
        times = self._times
        pressure = self._prefilling * weight_of_prefill(times.prefill_rows, times) / prefill_workers
        batch = times.free_decode_rows * min(
            _USUAL_BATCH * math.pow(pressure, _BATCH_EXPONENT), _LARGEST_BATCH
        )
        if not batch:
            return math.inf
        return max(self._decode_rows / batch, self._filled / _FULLEST) / (total - prefill_workers)


def _deal_roles(roles: dict[WorkerView, Role], wanted: int) -> None:
    """Give `wanted` workers the prefill role: the least busy, evenly over hosts to keep KV local."""
    prefill = [worker for worker, role in roles.items() if role == "prefill"]
    if len(prefill) == wanted:
        return
    sizes = Counter(worker.host for worker in roles)
    counts = Counter(worker.host for worker in prefill)
    # A sticky request on a new prefill worker would be stalled by every prefill from then on.
    others = [worker for worker, role in roles.items() if role != "prefill" and not worker.sticky_requests]
    for _ in range(min(wanted - len(prefill), len(others))):
        worker = min(others, key=lambda one: ((counts[one.host] + 1) / sizes[one.host], one.decode_rows))
        others.remove(worker)
        roles[worker] = "prefill"
        counts[worker.host] += 1
    for _ in range(len(prefill) - wanted):
        worker = min(prefill, key=lambda one: (-counts[one.host] / sizes[one.host], one.outstanding))
        prefill.remove(worker)
        roles[worker] = "colocated"
        counts[worker.host] -= 1
