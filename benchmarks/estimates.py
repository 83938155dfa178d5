"""The error of estimated step times, against the recorded runs of `benchmarks.families`."""

import argparse
import random
import statistics
from pathlib import Path

from benchmarks.clients import MAX_MODEL_LEN, MAX_TOKENS, PROMPT_TOKENS
from benchmarks.recorded import RUNS_FILE, read_runs
from benchmarks.shapes import CONFIGS
from sangam.bench.load import Load, Request
from sangam.bench.settings import LoadSettings
from sangam.cli.simulate import simulate as command
from sangam.cli.simulate import take_setup
from sangam.sim.simulation import Simulation, simulate

TOLERANCE = 0.15
HARDWARE = {"NVIDIA H100 80GB HBM3": "h100", "NVIDIA H200": "h200"}
# Nothing is fitted to these models on these cards. Their runs in bfloat16 must be within the tolerance.
VALIDATED = {
    "h100": ("sdar-8b-chat", "llada2-mini", "diffusiongemma"),
    "h200": ("llada-8b-instruct", "sdar-8b-chat"),
}


def setup_of(run):
    """As `sangam simulate` makes it from the server's flags."""
    flags = ["--model", str(CONFIGS / run.model), "--hardware", HARDWARE[run.card]]
    flags += ["--max-model-len", str(MAX_MODEL_LEN), *run.flags.split()]
    return take_setup(command.make_context("simulate", flags).params)


def predict(setup, run):
    if (clients := run.load.get("clients")) is None:
        return vars(simulate(setup, Load(LoadSettings(**run.load))).latency_s)
    rng, rates = random.Random(0), []
    for seed in range(5 if clients == 1 else 1):
        requests = [Request(0.0, rng.randint(*PROMPT_TOKENS), MAX_TOKENS, MAX_TOKENS) for _ in range(clients)]
        seconds = max(outcome.end_s for outcome in Simulation(setup, requests, seed).run())
        rates.append(clients * MAX_TOKENS / seconds)
    return {"tokens/s": statistics.median(rates)}


def is_validation(run):
    return run.model in VALIDATED[HARDWARE[run.card]] and "--quantization" not in run.flags


def errors_of(run):
    """By figure."""
    predicted = predict(setup_of(run), run)
    return {figure: predicted[figure] / measured - 1 for figure, measured in run.measured.items()}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimates", description=__doc__)
    parser.add_argument("--runs", type=Path, default=RUNS_FILE, help="from `benchmarks.families --record`")
    print("| Card | Model | Flags | Load | Figure | Server | Error |\n|---|---|---|---|---|---|---|")
    worst = 0.0
    for run in read_runs(parser.parse_args().runs):
        load = ", ".join(f"{name} {value}" for name, value in run.load.items())
        for figure, error in errors_of(run).items():
            worst = max(worst, abs(error) * is_validation(run))
            cells = HARDWARE[run.card], run.model, run.flags, load, figure, run.measured[figure]
            print(f"| {' | '.join(map(str, cells))} | {error:+.1%} |", flush=True)
    print(f"\nWorst error of a validated model in bfloat16: {worst:.1%} (target: {TOLERANCE:.0%})")
    raise SystemExit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
