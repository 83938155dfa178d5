"""Measures how much a worker may speculate at little cost, and warms up its branches."""

import time
from dataclasses import replace

import torch

from sangam.core.scheduling.capacity import GuessLimits
from sangam.engine.runner import Runner
from sangam.models.sizes import branch_sizes, cheap_rows

_TIMINGS = 3


def warm_up_branches(runner: Runner, limits: GuessLimits, graphs: bool) -> GuessLimits:
    """On a GPU, measure the rows that are nearly free, and capture graphs for as many as may be used."""
    assert runner.branches is not None
    if not runner.model.kernels.capturable:
        return limits  # the reference would wait for the device, so no row is free
    sizes = branch_sizes(runner.model.spec, limits)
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


def _seconds(runner: Runner, rows: int) -> float:
    step, times = runner.example(rows), []
    for _ in range(_TIMINGS):
        began = time.perf_counter()
        runner.launch(step).wait()
        times.append(time.perf_counter() - began)
    return min(times)
