"""Draws latency against load from the --output files of `python -m benchmarks`. Needs the plot extra."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.shapes import SHAPES

TITLES = {"llada": "LLaDA-8B, ShareGPT", "dream": "Dream-7B, arXiv"}
BASELINE_RATE = 1.0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, default=Path("docs/latency.png"))
    arguments = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in arguments.results]
    reports = [report for run in runs for report in run["reports"] if report["scenario"] == "open"]
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 2), TITLES.items(), strict=True):
        points = sorted(
            (r["offered_per_s"], r["latency_s"]["mean"], r["latency_s"]["p99"])
            for r in reports
            if r["model"] == name
        )
        rates, means, tails = zip(*points, strict=True)
        axes.plot(rates, means, "o-", label="mean")
        axes.plot(rates, tails, "s--", label="p99")
        axes.plot(BASELINE_RATE, SHAPES[name].baseline["open"], "kx", label="the paper's system, mean")
        axes.set(title=title, xlabel="offered requests/s", ylabel="latency, s", ylim=0)
        axes.grid(alpha=0.3)
        axes.legend()
    counts = [report["requests"] for report in reports]
    method = f"random weights, {min(counts)} to {max(counts)} requests a point"
    figure.suptitle(f"{runs[0]['card']}, {method}", fontsize=10)
    figure.savefig(arguments.output, dpi=110)


if __name__ == "__main__":
    main()
