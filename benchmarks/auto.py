"""`--layout auto` against the best fixed setting, on 8 simulated GPUs. About 30 minutes of one core.

Every fixed setting has a short run at each load, and the leaders a long one. The two with the lowest
mean and the two with the lowest p99 then run every seed, as `auto` does.
"""

import argparse
import gc
import hashlib
import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import structs

from sangam.bench.load import Load, Request
from sangam.bench.outcome import Failure
from sangam.bench.settings import LoadSettings
from sangam.core.settings import Settings
from sangam.sim.setup import Setup
from sangam.sim.simulation import Simulation

MODELS, WORKLOADS = ("llada-8b", "dream-7b"), ("sharegpt", "arxiv")
GPUS, REQUESTS, SCREENED, LEADERS = 8, 1024, 320, 2
LOADS = (0.5, 0.75, 0.9)
MIX_LOAD, MIX_PHASE_S = 0.75, 20
SWINGS = ((0.9, 0.33), (0.9, 0.67))  # the mean load, and its swing over one run
AZURE_LOADS = (None, 0.25, 0.5)  # None is the trace's own rate
AZURE = Path(__file__).parents[2] / "shared" / "traces" / "AzureLLMInferenceTrace_code.csv"
TOLERANCE, GAIN = 1.05, 0.85
CACHE_VERSION = 1


class Choice(NamedTuple):
    layout: str
    token_budget: int | str
    overflow_threshold: float = 8192.0

    def __str__(self) -> str:
        budget = "" if self.layout.endswith("D") else f" τ={self.token_budget}"
        theta = f" θ={self.overflow_threshold:g}" if self.overflow_threshold != 8192 else ""
        return self.layout + budget + theta


AUTO, AUTO_BUDGET, PAPER = Choice("auto", "auto"), Choice("8C", "auto"), Choice("8C", 1024)
COLOCATED = [Choice("8C", budget) for budget in (512, 1024, 2048, 8192)]
FIXED = [
    *COLOCATED,
    *(Choice(f"{count}P{GPUS - count}D", 1024) for count in (4, 5, 6, 7)),
    *(
        Choice(f"{count}P{GPUS - count}C", 1024, theta)
        for count in (4, 5, 6, 7)
        for theta in (2048.0, 8192.0)
    ),
    *(Choice(f"{count}P{GPUS - count}C", 8192) for count in (5, 6)),
]


class Result(NamedTuple):
    mean: float
    p99: float
    requests_per_s: float
    role_changes_per_s: float


@dataclass(frozen=True)
class Point:
    setup: Setup
    name: str
    requests: Callable[[int, int], list[Request]]  # from a seed and a count
    screened: int = SCREENED


def simulate(setup: Setup, requests: list[Request], seed: int) -> Result:
    simulation = Simulation(setup, requests, seed)
    outcomes = simulation.run()
    if any(isinstance(one.result, Failure) and not one.result.too_long for one in outcomes):
        sys.exit(f"{setup.describe()} refused a request, so its latencies cannot be compared")
    latencies = [one.latency_s for one in outcomes if not isinstance(one.result, Failure)]
    seconds = max(one.end_s for one in outcomes)
    counts = (len(latencies), simulation.router.role_changes)
    return Result(np.mean(latencies), np.percentile(latencies, 99), *(count / seconds for count in counts))


def best_of(results: dict[Choice, Result], count: int) -> list[Choice]:
    """So many by mean, and so many by p99."""
    by_mean = sorted(set(results.values()))
    best = by_mean[:count] + sorted(by_mean, key=lambda result: result.p99)[:count]
    # Settings that never came into play gave equal runs, but the layouts may differ in a longer one.
    return list(
        {(result, choice.layout): choice for choice, result in results.items() if result in best}.values()
    )


class Runs:
    """Only fixed settings are cached, under their profile and requests. Empty it if the simulator changes."""

    def __init__(self, cache: Path | None, seeds: int) -> None:
        self._cache, self._seeds = cache, range(seeds)
        if cache:
            cache.mkdir(parents=True, exist_ok=True)

    def once(self, point: Point, choice: Choice, seed: int = 0, count: int = REQUESTS) -> Result:
        setup, requests = point.setup.but(**choice._asdict()), point.requests(seed, count)
        if self._cache is None or "auto" in choice:
            return simulate(setup, requests, seed)
        key = (CACHE_VERSION, structs.replace(setup.profile, source=""), setup.settings, seed, requests)
        file = self._cache / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"
        if not file.exists():
            file.write_text(json.dumps(simulate(setup, requests, seed)))
        return Result(*json.loads(file.read_text()))

    def over_seeds(self, point: Point, choice: Choice) -> Result:
        return Result(*np.mean([self.once(point, choice, seed) for seed in self._seeds], axis=0))

    def screen(self, point: Point, choices: list[Choice]) -> dict[Choice, Result]:
        return {choice: self.once(point, choice, count=point.screened) for choice in choices}

    def leaders(self, point: Point) -> dict[Choice, Result]:
        whole = {choice: self.once(point, choice) for choice in best_of(self.screen(point, FIXED), LEADERS)}
        return {choice: self.over_seeds(point, choice) for choice in best_of(whole, LEADERS)}

    def capacity(self, point: Point) -> float:
        """Requests a second when all arrive at once, with the layout that is then fastest."""
        choices = [COLOCATED[-1], Choice("5P3C", 8192), Choice("6P2C", 8192)]
        return max(self.once(point, choice).requests_per_s for choice in choices)


def poisson(workload: str, rate: float, seed: int, count: int) -> list[Request]:
    return Load(LoadSettings(workload=workload, requests=count, seed=seed, arrivals="poisson")).requests(rate)


def swinging(workload: str, rate: float, swing: float, seed: int, count: int) -> list[Request]:
    """A short run is the start of the same swing, which holds its peak."""
    load = LoadSettings(
        workload=workload,
        requests=REQUESTS,
        seed=seed,
        arrivals="poisson",
        swing=swing,
        swing_period=REQUESTS,
    )
    return Load(load).requests(rate)[:count]


def mix(rates: list[float], seed: int, count: int) -> list[Request]:
    """The workloads take turns."""
    requests = [
        request
        for turn, (workload, rate) in enumerate(zip(WORKLOADS, rates, strict=True))
        for request in poisson(workload, rate, seed, 2 * REQUESTS)
        if request.arrival_s // MIX_PHASE_S % len(WORKLOADS) == turn
    ]
    return sorted(requests, key=lambda request: request.arrival_s)[:count]


def replay(load: Load, rate: float | None, seed: int, count: int) -> list[Request]:
    """Always the whole trace, which is quick to run. The seed only draws each block's passes."""
    return load.requests(rate)


def alone(point: Point) -> Point:
    """The same requests, a minute apart."""

    def requests(seed: int, count: int) -> list[Request]:
        return [replace(one, arrival_s=60.0 * n) for n, one in enumerate(point.requests(seed, count))]

    return replace(point, requests=requests)


def points(setup: Setup, runs: Runs, azure: Path) -> tuple[list[Point], ...]:
    """Steady loads, swinging ones, shifting ones, and those that arrive all at once."""
    at_once = [Point(setup, f"{name} at once", partial(poisson, name, math.inf)) for name in WORKLOADS]
    capacities = [runs.capacity(point) for point in at_once]
    steady = [
        Point(setup, f"{name} {load:.0%} ({load * most:.1f}/s)", partial(poisson, name, load * most))
        for name, most in zip(WORKLOADS, capacities, strict=True)
        for load in LOADS
    ]
    swings = [
        Point(
            setup,
            f"{name} {load:.0%} ± {swing:.0%}",
            partial(swinging, name, load * most, swing),
            2 * SCREENED,
        )
        for name, most in zip(WORKLOADS, capacities, strict=True)
        for load, swing in SWINGS
    ]
    rates = [MIX_LOAD * most for most in capacities]
    shifting = [Point(setup, f"mix {MIX_LOAD:.0%}", partial(mix, rates), screened=2 * SCREENED)]
    if azure.exists():
        trace = Load(LoadSettings(trace=azure, requests=2000))
        most = runs.capacity(Point(setup, "", partial(replay, trace, math.inf)))
        for load in AZURE_LOADS:
            name = f"azure {load:.0%} ({load * most:.1f}/s)" if load else "azure as recorded"
            shifting.append(Point(setup, name, partial(replay, trace, load and load * most), REQUESTS))
    return steady, swings, shifting, at_once


def against(value: float, other: float, limit: float) -> str:
    return f"{value / other - 1:+.1%} {'ok' if value <= limit * other else 'MISSED'}"


def steady_row(point: Point, runs: Runs) -> str:
    auto, fixed = runs.over_seeds(point, AUTO), runs.leaders(point)
    cells = []
    for measure in ("mean", "p99"):
        best, choice = min((getattr(result, measure), str(choice)) for choice, result in fixed.items())
        value = getattr(auto, measure)
        cells.append(f"{measure} {value:.2f} s, {choice} {best:.2f} s: {against(value, best, TOLERANCE)}")
    return " | ".join([*cells, f"{auto.role_changes_per_s:.1f} role changes/s"])


def shifting_row(point: Point, runs: Runs) -> str:
    auto, paper = runs.over_seeds(point, AUTO), runs.over_seeds(point, PAPER)
    fixed = runs.leaders(point) | {PAPER: paper}
    best, choice = min((result.p99, str(choice)) for choice, result in fixed.items())
    gain = against(auto.p99, paper.p99, GAIN)
    if auto.p99 > GAIN * paper.p99 and (least := runs.over_seeds(alone(point), PAPER).p99) > GAIN * paper.p99:
        gain = f"{auto.p99 / paper.p99 - 1:+.1%}, out of reach: with each request alone it is {least:.2f} s"
    stretch = "reached" if auto.p99 <= GAIN * best else "not reached"
    return (
        f"p99 {auto.p99:.2f} s | {choice} {best:.2f} s: {against(auto.p99, best, 1)}, stretch {stretch} | "
        f"{PAPER} {paper.p99:.2f} s: {gain} | "
        f"mean {auto.mean:.2f} s, best {min(result.mean for result in fixed.values()):.2f} s"
    )


def budget_row(point: Point, runs: Runs) -> str:
    """`--token-budget auto` alone, on the screening run."""
    results = runs.screen(point, [AUTO_BUDGET, *COLOCATED])
    auto, largest = results.pop(AUTO_BUDGET), results[COLOCATED[-1]]
    cells = []
    for index, measure in enumerate(("mean", "p99")):
        value, best = auto[index], min(result[index] for result in results.values())
        cells.append(
            f"{measure} {value:.2f} s: {value / best - 1:+.1%} from the best τ, "
            f"{value / largest[index] - 1:+.1%} from τ=8192"
        )
    return " | ".join(cells)


def throughput_row(point: Point, runs: Runs) -> str:
    choices = (COLOCATED[-1], AUTO_BUDGET, AUTO)
    return " | ".join(f"{choice} {runs.once(point, choice).requests_per_s:.2f}/s" for choice in choices)


def command_line(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--profile", default="h100")
    parser.add_argument("--seeds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--azure", type=Path, default=AZURE, help="AzureLLMInferenceTrace_code.csv")
    parser.add_argument("--cache", type=Path, help="a folder for the results of fixed settings")
    arguments = parser.parse_args()
    if not arguments.azure.exists():
        print(f"The Azure trace is left out: there is no {arguments.azure} (--azure)")
    return arguments


def main() -> None:
    arguments = command_line(__doc__)
    gc.freeze()
    gc.set_threshold(100_000)  # a run makes many objects and few cycles
    runs, missed = Runs(arguments.cache, arguments.seeds), 0
    for model in arguments.models:
        setup = Setup.choose(Settings(gpus=GPUS), arguments.profile, model)
        steady, swings, shifting, at_once = points(setup, runs, arguments.azure)
        for title, row, chosen in (
            ("within 5% of the best fixed setting", steady_row, steady),
            ("the same, on a swinging load", steady_row, swings),
            ("p99 no worse than the best, and 15% below the paper's default", shifting_row, shifting),
            ("8C with --token-budget auto", budget_row, steady + swings + shifting),
            ("throughput", throughput_row, at_once),
        ):
            print(f"\n{model}, simulated: {title}")
            for point in chosen:
                line = row(point, runs)
                missed += line.count("MISSED")
                print(f"{point.name:24} {line}", flush=True)
    print(f"\n{missed} targets missed")
    sys.exit(missed > 0)


if __name__ == "__main__":
    main()
