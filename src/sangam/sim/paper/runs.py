"""The paper's runs. What they gave is kept in a file, so that an interrupted sweep goes on from there."""

import hashlib
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from sangam.bench.load import Load
from sangam.bench.outcome import Usage
from sangam.bench.settings import LoadSettings
from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.core.timing import PARTS
from sangam.sim.pool import Pool
from sangam.sim.profiles import load_profile
from sangam.sim.setup import Setup
from sangam.sim.simulation import simulate

FORMAT_VERSION = 1
_OVERFLOW_THRESHOLD = 8192
_BANDS = {"median": (0.45, 0.55), "tail": (0.985, 0.995)}
_MODELS = {"llada-8b": "LLaDA", "dream-7b": "Dream"}
_load = lru_cache(maxsize=2)(Load)


class Pair(NamedTuple):
    model: str
    workload: str

    def __str__(self) -> str:
        return f"{_MODELS[self.model]} {'arXiv' if self.workload == 'arxiv' else 'ShareGPT'}"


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

    def digest(self, model: str) -> str:
        """A stored run is of use only if this is the same."""
        inputs = load_profile(self.profile).choose(model)[1], self.requests, self.seed
        return hashlib.sha256(msgspec.json.encode(inputs)).hexdigest()[:16]


def run_points(
    experiment: Experiment, points: Iterable[Point], path: Path, pool: Pool, log: Callable[[str], None]
) -> dict[Point, Summary]:
    digests = {model: experiment.digest(model) for model in _MODELS}
    keys = {point: f"{point}, {digests[point.pair.model]}" for point in points}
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
    profile, requests, seed = experiment
    settings = Settings(
        layout=point.layout,
        token_budget=point.token_budget,
        overflow_threshold=_OVERFLOW_THRESHOLD,
        max_num_seqs=point.slots,
        max_pending=requests,
    )
    load = _load(LoadSettings(workload=point.pair.workload, requests=requests, seed=seed))
    report = simulate(Setup.choose(settings, profile, point.pair.model), load, point.rate)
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
