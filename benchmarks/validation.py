"""The simulator's error against runs of the real server on an H100 80GB HBM3, with random weights."""

import argparse
import json
import math
from pathlib import Path
from typing import NamedTuple

from benchmarks import serving
from benchmarks.shapes import LONGEST_ARXIV_ROW, SHAPES
from sangam.bench.scenarios import plan_load
from sangam.bench.settings import BenchSettings
from sangam.core.settings import Settings
from sangam.sim.setup import Setup
from sangam.sim.simulation import simulate

TOLERANCE = 0.10
USUAL_BUDGET = 8192
RUNS_FILE = Path(__file__).with_name("h100_runs.json")
MODELS = {"llada-8b": "llada", "dream-7b": "dream"}
FIGURES = {"single": ["p50"], "saturate": ["requests/s"], "open": ["requests/s", "mean", "p99"]}
LIVE_LOADS = {0.3: 24, 0.9: 96}  # requests, by share of the saturated rate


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
        return ", ".join(
            filter(None, [self.scenario, self.workload, self.rate and f"{self.rate:g}/s", budget])
        )

    @property
    def sets_a_constant(self):
        """In a profile that was derived rather than timed."""
        return self.scenario != "open" and self.token_budget == USUAL_BUDGET


def read_runs(path=RUNS_FILE):
    return [Run(**run) for run in json.loads(path.read_text())["runs"]]


def predict(profile, run):
    settings = Settings(max_model_len=LONGEST_ARXIV_ROW, token_budget=run.token_budget)
    requests = 1 if run.scenario == "single" else run.requests
    load = plan_load(BenchSettings(scenario=run.scenario, workload=run.workload, requests=requests))
    rate = run.rate if run.scenario == "open" else math.inf
    report = simulate(Setup(run.model, "", profile, settings), load, rate)
    return vars(report.latency_s) | {"requests/s": report.requests_per_s}


def measure(model):
    results, runs = [], []
    with serving.serve(MODELS[model], results, "--token-budget", USUAL_BUDGET) as session:

        def run(scenario, **load):
            session.run(scenario, **load)
            figures = results[-1]["latency_s"] | {"requests/s": results[-1]["requests_per_s"]}
            workload = None if scenario == "single" else SHAPES[MODELS[model]].workload
            measured = {name: round(figures[name], 3) for name in FIGURES[scenario]}
            runs.append(Run(model, scenario, workload, measured, **load))

        run("single")
        run("saturate")
        saturated = runs[-1].measured["requests/s"]
        for share, requests in LIVE_LOADS.items():
            run("open", rate=round(share * saturated, 2), requests=requests)
    return runs


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.validation", description=__doc__)
    parser.add_argument("--profile", default="h100")
    parser.add_argument("--runs", type=Path, default=RUNS_FILE, help="the recorded runs")
    parser.add_argument("--live", action="store_true", help="first replace them, in 3.5 minutes a model")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="for --live")
    arguments = parser.parse_args()
    runs = read_runs(arguments.runs) if arguments.runs.exists() or not arguments.live else []
    for model in arguments.models if arguments.live else ():
        runs = [run for run in runs if run.model != model] + measure(model)
        lines = ",\n".join(json.dumps(run._asdict()) for run in runs)
        arguments.runs.write_text(f'{{"version": 1, "runs": [\n{lines}\n]}}\n')

    print("| Model | Run | Figure | Server | Simulator | Error | Use |\n|---|---|---|---|---|---|---|")
    worst = 0.0
    for run in runs:
        setup = Setup.choose(Settings(), arguments.profile, run.model, tokens_per_pass="2")
        fitted = run.sets_a_constant and not setup.profile.source.startswith("sangam profile")
        predicted = predict(setup.profile, run)
        for figure, measured in run.measured.items():
            error = predicted[figure] / measured - 1
            worst = worst if figure == "p99" or fitted else max(worst, abs(error))
            cells = run.model, run, figure, f"{measured:.3f}", f"{predicted[figure]:.3f}", f"{error:+.1%}"
            print(f"| {' | '.join(map(str, cells))} | {'fitted' if fitted else 'held out'} |")
    print(f"\nWorst error of a mean or a throughput that was held out: {worst:.1%} (target: {TOLERANCE:.0%})")
    raise SystemExit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
