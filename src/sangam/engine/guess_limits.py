"""Works out how much a worker may speculate, from its settings, its model and its device's speed."""

import time
from dataclasses import replace

import torch

from sangam.core.request.branches import DUMMY_GUESSES, SMALL_BLOCK
from sangam.core.scheduling.capacity import GuessLimits
from sangam.core.settings import Settings
from sangam.engine.graphs import GRAPH_SIZES
from sangam.engine.runner import Runner
from sangam.models.spec import ModelSpec
from sangam.models.workspace import LOGIT_ROWS

_AUTO_ROWS = 256
_NEARLY_FREE = 1.15  # times the smallest forward
_TIMINGS = 3


def choose_limits(settings: Settings, spec: ModelSpec, device: torch.device) -> GuessLimits | None:
    """The limits before anything is measured, or None if the worker will never run branches."""
    if settings.speculation in ("off", 0) or spec.method != "unmask" or spec.routing_block > 1:
        return None
    acceptance, auto = settings.dummy_acceptance, not isinstance(settings.speculation, int)
    only_ahead = settings.load_format == "dummy" and acceptance is None
    if only_ahead and not (auto and spec.causal_block and spec.causal_block <= SMALL_BLOCK):
        return None
    if isinstance(guesses := settings.speculation, int):
        guesses = guesses if acceptance is None else max(guesses, DUMMY_GUESSES)
        return GuessLimits(LOGIT_ROWS, guesses, acceptance=acceptance)
    if device.type == "cpu" and acceptance is None:
        return None  # a CPU is bound by arithmetic from a few rows on
    keys_per_row = spec.active_projection_parameters // (2 * spec.layers * spec.query_size)
    return GuessLimits(_AUTO_ROWS, None, 0, keys_per_row, acceptance, only_ahead)


def warm_up_branches(runner: Runner, limits: GuessLimits, graphs: bool) -> GuessLimits:
    """On a GPU, measure the rows that are nearly free, and capture graphs for as many as may be used."""
    assert runner.branches is not None
    if not runner.model.kernels.capturable:
        return limits  # the reference would wait for the device, so no row is free
    sizes = [size for size in GRAPH_SIZES if size <= limits.rows]
    if limits.guesses is None:
        limits = replace(limits, free_rows=_free_rows(runner, sizes))
        if limits.acceptance is None:
            sizes = [size for size in sizes if size <= limits.free_rows]
    runner.branches.warm_up(sizes, graphs, runner.example(2))
    torch.cuda.current_stream().synchronize()
    return limits


def _free_rows(runner: Runner, sizes: list[int]) -> int:
    """Times prefills. Their tokens all differ, so they wake more experts than guesses would."""
    seconds = {size: _seconds(runner, size) for size in sizes if size <= runner.slots.stride}
    free = max((size for size in seconds if seconds[size] <= _NEARLY_FREE * seconds[sizes[0]]), default=0)
    return free if runner.model.group is None else runner.model.group.minimum(free)


def _seconds(runner: Runner, rows: int) -> float:
    step, times = runner.example(rows), []
    for _ in range(_TIMINGS):
        began = time.perf_counter()
        runner.launch(step).wait()
        times.append(time.perf_counter() - began)
    return min(times)
