"""Runs of the real server on several cards, kept in a file to compare the simulator with."""

import json
from pathlib import Path
from typing import NamedTuple

RUNS_FILE = Path(__file__).with_name("family_runs.json")


class Recorded(NamedTuple):
    card: str  # as nvidia-smi names it
    model: str  # a folder of tests/data/configs
    flags: str  # of `sangam serve`, besides those of `benchmarks.clients.serve`
    load: dict  # {"clients": N}, or the rate and the requests of an open loop on ShareGPT's lengths
    measured: dict  # by figure
    server: str  # what it said of its memory


def read_runs(path=RUNS_FILE):
    return [Recorded(**fields) for fields in json.loads(path.read_text())["runs"]]


def record(runs, path):
    """Add `runs` to the file, in place of any earlier ones of the same card, model, flags and load."""
    earlier = read_runs(path) if path.exists() else []
    kept = [old for old in earlier if not any(old[:4] == new[:4] for new in runs)]
    lines = ",\n".join(json.dumps(run._asdict()) for run in [*kept, *runs])
    path.write_text(f'{{"version": 1, "runs": [\n{lines}\n]}}\n')
