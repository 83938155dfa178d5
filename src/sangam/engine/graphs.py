"""Runs part of a step as a CUDA graph of the next size up, or eagerly where no graph is large enough."""

import bisect
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import torch

from sangam.core.step import Step


class StepInputs(Protocol):
    def fill(self, step: Step) -> None: ...


T = TypeVar("T", bound=StepInputs)


def capture(work: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """Record what `work` launches, without running it. The current stream must not be the default one."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        work()
    finally:
        graph.capture_end()
    return graph


class Graphed(Generic[T]):
    def __init__(self, new_inputs: Callable[[int, int], T], forward: Callable[[T], None]) -> None:
        """`new_inputs(rows, passes)` allocates input tables that hold up to so many rows and passes."""
        self._new_inputs = new_inputs
        self._forward = forward
        self._sizes: list[int] = []
        self._graphs: list[tuple[T, torch.cuda.CUDAGraph]] = []

    def capture(self, size: int, passes: int, example: Step) -> None:
        """Add a graph larger than all before it."""
        inputs = self._new_inputs(size, passes)
        inputs.fill(example)
        self._forward(inputs)  # compiles and loads what the capture will launch
        graph = capture(lambda: self._forward(inputs))
        graph.replay()  # the first replay uploads the graph
        self._sizes.append(size)
        self._graphs.append((inputs, graph))

    def run(self, step: Step, rows: int, may_replay: bool = True) -> None:
        index = bisect.bisect_left(self._sizes, rows)
        if may_replay and index < len(self._sizes):
            inputs, graph = self._graphs[index]
            inputs.fill(step)
            graph.replay()
        else:
            inputs = self._new_inputs(rows, max(len(step.passes), len(step.branches)))
            inputs.fill(step)
            self._forward(inputs)
