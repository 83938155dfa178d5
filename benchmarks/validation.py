"""The simulator's error against runs of the real server on an H100 80GB HBM3, with random weights."""

import argparse
import json
import math
from pathlib import Path
from typing import NamedTuple

from benchmarks.shapes import LONGEST_ARXIV_ROW
from sangam.bench.load import scenario_load
from sangam.bench.settings import BenchSettings
from sangam.core.settings import Settings
from sangam.sim.setup import Setup
from sangam.sim.simulation import simulate

TOLERANCE = 0.10
USUAL_BUDGET = 8192
RUNS_FILE = Path(__file__).with_name("h100_runs.json")
MODELS = {"llada-8b": "llada", "dream-7b": "dream"}
FIGURES = {"single": ["p50"], "saturate": ["requests/s"], "open": ["requests/s", "mean", "p99"]}


class Run(NamedTuple):
    model: str
    scenario: str
    workload: str | None
    measured: dict  # by figure
    rate: float | None = None
    requests: int | None = None
    token_budget: int = USUAL_BUDGET

    def __str__(self):
        budget = self.token_budget != USUAL_BUDGET and f"τ {self.token_budget}"
        rate = self.scenario == "open" and f"{self.rate or 1:g}/s"
        return ", ".join(filter(None, [self.scenario, self.workload, rate, budget]))


def runs_in(results):
    """Those of `python -m benchmarks --output` that use no lossy option and commit 2 tokens a pass."""
    for model, name in MODELS.items():
        for report in json.loads(results.read_text())["reports"]:
            if report["model"] == name and report["label"].split()[0] in FIGURES:
                figures = report["latency_s"] | {"requests/s": report["requests_per_s"]}
                measured = {figure: round(figures[figure], 3) for figure in FIGURES[report["scenario"]]}
                load = report["rate"], report["requests"], report["token_budget"] or USUAL_BUDGET
                yield Run(model, report["scenario"], report["workload"], measured, *load)


def predict(profile, run):
    return predict_with(Setup(run.model, "", profile, Settings()), run)


def predict_with(setup, run):
    setup = setup.but(max_model_len=LONGEST_ARXIV_ROW, token_budget=run.token_budget)
    requests = 1 if run.scenario == "single" else run.requests
    load = scenario_load(BenchSettings(scenario=run.scenario, workload=run.workload, requests=requests))
    rate = run.rate if run.scenario == "open" else math.inf
    report = simulate(setup, load, rate)
    return vars(report.latency_s) | {"requests/s": report.requests_per_s}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.validation", description=__doc__)
    parser.add_argument("--profile", default="h100")
    parser.add_argument("--runs", type=Path, default=RUNS_FILE, help="the recorded runs")
    parser.add_argument("--record", type=Path, help="first replace them from this `benchmarks --output` file")
    arguments = parser.parse_args()
    if arguments.record:
        lines = ",\n".join(json.dumps(run._asdict()) for run in runs_in(arguments.record))
        if not lines:
            parser.error(f"{arguments.record} has no run of the parts defaults, curve or other_pair")
        arguments.runs.write_text(f'{{"version": 1, "runs": [\n{lines}\n]}}\n')
    if not (runs := [Run(**fields) for fields in json.loads(arguments.runs.read_text())["runs"]]):
        parser.error(f"{arguments.runs} has no runs")

    print("| Model | Run | Figure | Server | Simulator | Error |\n|---|---|---|---|---|---|")
    worst = 0.0
    for run in runs:
        setup = Setup.choose(Settings(), arguments.profile, run.model, tokens_per_pass="2")
        predicted = predict(setup.profile, run)
        for figure, measured in run.measured.items():
            error = predicted[figure] / measured - 1
            worst = worst if figure == "p99" else max(worst, abs(error))
            cells = run.model, run, figure, f"{measured:.3f}", f"{predicted[figure]:.3f}", f"{error:+.1%}"
            print(f"| {' | '.join(map(str, cells))} |")
    print(f"\nWorst error of a mean or a throughput: {worst:.1%} (target: {TOLERANCE:.0%})")
    raise SystemExit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
