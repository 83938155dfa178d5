"""The paper's runs. What they gave is kept in a file, so that an interrupted sweep goes on from there."""

import hashlib
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from sangam.bench.load import Load
from sangam.bench.outcome import Usage
from sangam.bench.settings import LoadSettings
from sangam.bench.trace import WORKLOAD_CANVAS, Trace, load_workload
from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.core.timing import PARTS
from sangam.sim.pool import Pool
from sangam.sim.setup import Setup
from sangam.sim.simulation import simulate

FORMAT_VERSION = 1
# The authors' settings:
_OVERFLOW_THRESHOLD = 8192
_PREFILL_TOKEN_BUDGET = 2048
_LONGEST_GAP = 3  # their load generator cuts a longer gap to so many mean gaps, which raises the rate
_TRUE_RATE = 1 / (1 - math.exp(-_LONGEST_GAP))  # over the rate that they name
# Fitted. A profile has one figure for a model, but this one goes by the workload.
_PAPERS_TOKENS_PER_PASS = {"sharegpt": "2.5", "arxiv": "2.1"}

_BANDS = {"median": (0.45, 0.55), "tail": (0.985, 0.995)}
_MODELS = {"llada-8b": "LLaDA", "dream-7b": "Dream"}


class Pair(NamedTuple):
    model: str
    workload: str

    def __str__(self) -> str:
        return f"{_MODELS[self.model]} {'ShareGPT' if self.is_chat else 'arXiv'}"

    @property
    def is_chat(self) -> bool:
        return self.workload == "sharegpt"


LLADA_CHAT, LLADA_ARXIV = Pair("llada-8b", "sharegpt"), Pair("llada-8b", "arxiv")
DREAM_CHAT, DREAM_ARXIV = Pair("dream-7b", "sharegpt"), Pair("dream-7b", "arxiv")


class Point(NamedTuple):
    pair: Pair
    layout: str
    rate: float
    token_budget: int = 1024
    slots: int = 128

    def __str__(self) -> str:
        alone = ", one at a time" if self.slots == 1 else ""
        return f"{self.pair}, {self.layout}{alone}, tau {self.token_budget}, {self.rate:g}/s"


class Summary(msgspec.Struct, frozen=True):
    mean: float
    percentiles: dict[str, list[float]]  # 0 to 100, of `latency_s` and of each part
    bands: dict[str, list[float]]  # the mean parts of the requests near the median, and near p99

    def at(self, percentile: int, part: str = "latency_s") -> float:
        return self.percentiles[part][percentile]

    @property
    def p99(self) -> float:
        return self.at(99)


class _Stored(msgspec.Struct):
    version: int
    runs: dict[str, Summary]


class Experiment(NamedTuple):
    profile: str
    requests: int
    seed: int
    swing: float | None = None  # of the rate, as in `sangam bench`

    def setup(self, point: Point) -> Setup:
        settings = Settings(
            layout=point.layout,
            token_budget=point.token_budget,
            prefill_token_budget=_PREFILL_TOKEN_BUDGET,
            overflow_threshold=_OVERFLOW_THRESHOLD,
            max_num_seqs=point.slots,
            max_pending=self.requests,
        )
        tokens = _PAPERS_TOKENS_PER_PASS[point.pair.workload] if self.profile.lower() == "paper" else None
        return Setup.choose(settings, self.profile, point.pair.model, tokens)

    def key(self, point: Point) -> str:
        """The name of a stored run, which is of use only if all its inputs are the same."""
        inputs = self.setup(point).profile, self.requests, self.seed, self.swing, _TRUE_RATE
        return f"{point}, {hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()[:16]}"

    def load(self, workload: str) -> Load:
        """The workload's rows in a random order, with the authors' arrivals."""
        return _load(workload, self.requests, self.seed, self.swing)


@lru_cache(maxsize=2)
def _load(workload: str, requests: int, seed: int, swing: float | None) -> Load:
    random, rows = np.random.default_rng(seed), load_workload(workload)
    times = np.cumsum(np.minimum(random.exponential(size=requests), _LONGEST_GAP)).tolist()
    # The file's own order is stratified, which is smoother than any real trace.
    order = random.permutation(max(requests, len(rows)))[:requests] % len(rows)
    trace = Trace([replace(rows[index], arrival_s=time) for index, time in zip(order, times, strict=True)])
    return Load(LoadSettings(gen_length=WORKLOAD_CANVAS[workload], seed=seed, swing=swing), trace)


def run_points(
    experiment: Experiment, points: Iterable[Point], path: Path, pool: Pool, log: Callable[[str], None]
) -> dict[Point, Summary]:
    keys = {point: experiment.key(point) for point in points}
    path.parent.mkdir(parents=True, exist_ok=True)
    stored = _read(path)
    missing = [point for point, key in keys.items() if key not in stored.runs]
    if len(missing) < len(keys):
        log(f"{len(keys) - len(missing)} of {len(keys)} runs are taken from {path}")
    summaries = pool.map(partial(_run, experiment), missing)
    for number, (point, summary) in enumerate(zip(missing, summaries, strict=True), 1):
        stored.runs[keys[point]] = summary
        path.write_bytes(msgspec.json.encode(stored))
        log(f"{number} of {len(missing)}: {point}: mean {summary.mean:.1f} s, p99 {summary.p99:.1f} s")
    return {point: stored.runs[key] for point, key in keys.items()}


def _read(path: Path) -> _Stored:
    try:
        if (stored := msgspec.json.decode(path.read_bytes(), type=_Stored)).version == FORMAT_VERSION:
            return stored
    except (FileNotFoundError, ValueError, msgspec.DecodeError):
        pass  # it only saves time
    return _Stored(FORMAT_VERSION, {})


def _run(experiment: Experiment, point: Point) -> Summary:
    report = simulate(experiment.setup(point), experiment.load(point.pair.workload), point.rate * _TRUE_RATE)
    if report.failed:
        raise ConfigError(f"{point}: {report.failures[0].cause}")
    rows = [
        (each.latency_s, *(getattr(each.result.timings, part) for part in PARTS))
        for each in report.outcomes
        if isinstance(each.result, Usage)
    ]
    times = np.array(sorted(rows))
    percentiles = np.percentile(times, range(101), axis=0).T.round(4).tolist()
    bands = {
        name: times[int(low * len(times)) : int(high * len(times)) + 1, 1:].mean(axis=0).round(4).tolist()
        for name, (low, high) in _BANDS.items()
    }
    by_name = dict(zip(("latency_s", *PARTS), percentiles, strict=True))
    return Summary(round(float(times[:, 0].mean()), 4), by_name, bands)
