"""Works out how much a worker may speculate, from its settings, its model and its device's speed."""

import time
from dataclasses import replace

import torch

from sangam.core.request.branches import DUMMY_GUESSES, SMALL_BLOCK
from sangam.core.scheduling.capacity import USUAL_BLOCK, GuessLimits
from sangam.core.settings import Settings
from sangam.engine.graphs import graph_sizes
from sangam.engine.runner import Runner
from sangam.models.spec import ModelSpec
from sangam.models.workspace import LOGIT_ROWS

_AUTO_ROWS = 256
_NEARLY_FREE = 1.15  # times the smallest forward
_HOST_WAIT_S = 0.001  # about how long the device idles when the host must see one step to schedule the next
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
    spec = runner.model.spec
    block = spec.block_length or spec.causal_block or USUAL_BLOCK
    sizes = [size for size in graph_sizes(spec, limits.rows) if size >= min(block, USUAL_BLOCK)]
    if limits.guesses is None:
        limits = _measured(runner, limits, sizes)
        if limits.acceptance is None:
            sizes = [size for size in sizes if size <= limits.auto_rows]
    runner.branches.warm_up(sizes, graphs, runner.example(2))
    torch.cuda.current_stream().synchronize()
    return limits


def _measured(runner: Runner, limits: GuessLimits, sizes: list[int]) -> GuessLimits:
    """Times prefills. Their tokens all differ, so they wake more experts than guesses would."""
    seconds = {size: _seconds(runner, size) for size in sizes if size <= runner.slots.stride}
    free, ahead = cheap_rows(seconds)
    if (group := runner.model.group) is not None:
        free, ahead = group.minimum(free), group.minimum(ahead)
    return replace(limits, free_rows=free, ahead_rows=ahead if runner.model.spec.causal_block else 0)


def cheap_rows(seconds: dict[int, float]) -> tuple[int, int]:
    """`free_rows` and `ahead_rows`, from the time of a forward of each size, smallest first.

    Small blocks that go on without the host always run the block before too, which ordinary passes do about
    half as often. So those would have three quarters of the rows.
    """
    free = ahead = 0
    for size, own in seconds.items():
        ordinary = next(seconds[fewer] for fewer in seconds if 4 * fewer >= 3 * size)
        free = size if own <= _NEARLY_FREE * seconds[min(seconds)] else free
        ahead = size if own <= ordinary + _HOST_WAIT_S else ahead
    return free, ahead


def _seconds(runner: Runner, rows: int) -> float:
    step, times = runner.example(rows), []
    for _ in range(_TIMINGS):
        began = time.perf_counter()
        runner.launch(step).wait()
        times.append(time.perf_counter() - began)
    return min(times)
