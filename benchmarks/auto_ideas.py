"""What each part of `--layout auto` is worth, and an idea that it does without. All simulated."""

import math
from collections.abc import Callable
from functools import partial
from unittest import mock

from benchmarks.auto import AUTO, GPUS, MIX_LOAD, WORKLOADS, Choice, Point, Runs, command_line, mix, poisson
from sangam.core import controller
from sangam.core.late_placement import LatePlacement
from sangam.core.placement import Placement, Turn, Worker
from sangam.core.room import USUAL_BLOCK
from sangam.core.settings import Settings
from sangam.core.state import RequestState
from sangam.core.step_times import StepTimes
from sangam.sim.setup import Setup

DECODES_IN_A_BLOCK = 15


class PredictedFinish(Placement):
    """Each block goes at once to the worker that should end it first. Times are in prefill rows."""

    def __init__(self, times: StepTimes) -> None:
        super().__init__(math.inf)
        self._times = times

    def for_prefill(self, turn: Turn) -> Worker | None:
        times = self._times

        def finish(worker: Worker) -> float:
            crowding = (worker.decode_rows + USUAL_BLOCK) / times.free_decode_rows
            return worker.outstanding + DECODES_IN_A_BLOCK * times.free_rows * math.hypot(1, crowding)

        return min(
            (worker for worker in self.serving if worker.has_room(turn.need)), key=finish, default=None
        )


class InTurn(LatePlacement):
    place_in_line = Placement.place_in_line


class OldestFirst(LatePlacement):
    def place_in_line(self, request: int, ticket: int, state: RequestState) -> int:
        return request


def variant(placement: Callable[[StepTimes], Placement], splits: bool = True) -> dict[str, object]:
    return {"LatePlacement": placement} | ({} if splits else {"_SPLIT": math.inf})


IDEAS = {
    "auto": variant(LatePlacement),
    "a queue strictly by age": variant(OldestFirst),
    "a queue in the order of turns": variant(InTurn),
    "roles, with the paper's Router": variant(lambda _: Placement(Settings.overflow_threshold)),
    "no roles, predicted finish time": variant(PredictedFinish, splits=False),
}


def main() -> None:
    arguments = command_line(__doc__)
    runs = Runs(arguments.cache, arguments.seeds)
    for model in arguments.models:
        setup = Setup.choose(Settings(gpus=GPUS), arguments.profile, model)
        capacities = [
            runs.capacity(Point(setup, name, partial(poisson, name, math.inf))) for name in WORKLOADS
        ]
        for point in (
            Point(setup, f"mix {MIX_LOAD:.0%}", partial(mix, [MIX_LOAD * most for most in capacities])),
            Point(setup, "arxiv 90%", partial(poisson, "arxiv", 0.9 * capacities[1])),
        ):
            print(f"\n{model}, {point.name}, simulated: mean and p99")
            results = {"8C τ=8192": runs.over_seeds(point, Choice("8C", 8192))}
            for name, changes in IDEAS.items():
                with mock.patch.multiple(controller, **changes):
                    results[name] = runs.over_seeds(point, AUTO)
            for name, result in results.items():
                print(f"{name:34} {result.mean:5.2f} s {result.p99:5.2f} s", flush=True)


if __name__ == "__main__":
    main()
