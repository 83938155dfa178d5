"""The three scenarios through a real server, on random weights at the real shapes.

Flags that it does not know go to `sangam serve`.
"""

import argparse
import json
import re
import subprocess
import sys

from benchmarks.shapes import LONGEST_ARXIV_ROW, SHAPES
from sangam.bench import BenchSettings, run_bench
from tests.servers import Server

SCENARIOS = ("single", "saturate", "open")


def measure(name, workload, scenarios, flags, plain):
    shape = SHAPES[name]
    yardstick = {}
    if plain:
        command = [sys.executable, "-m", "benchmarks.plain_loop", name]
        yardstick = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    protocol = ("--load-format", "dummy", "--tokens-per-pass", 2, "--max-model-len", LONGEST_ARXIV_ROW)
    with Server(shape.folder, "--device", "cuda", *protocol, *flags) as server:
        print(
            f"{name} on {workload} {' '.join(flags)}:",
            *re.findall(r"warmed up in .*|KV for .*", server.log),
            sep="  ",
        )
        for scenario in scenarios:
            rows = None if scenario == "single" else workload
            report = run_bench(BenchSettings(url=server.url, scenario=scenario, workload=rows))
            if report.failed or "Traceback" in server.log:
                sys.exit(f"{report.failures}\n{server.log}")
            figure, unit = {
                "single": (report.latency_s.p50, "s, median"),
                "saturate": (report.requests_per_s, "requests/s"),
                "open": (report.latency_s.mean, f"s, mean (p99 {report.latency_s.p99:.2f})"),
            }[scenario]
            notes = [f"{report.forward_passes} passes at {report.passes_per_s:.1f}/s"]
            if workload == shape.workload:
                notes.append(f"the paper's system {shape.baseline[scenario]:.2f}")
                notes += [f"plain loop {yardstick[scenario]:.3f}"] if scenario in yardstick else []
            print(f"  {scenario:9}{figure:6.3f} {unit}  ({'; '.join(notes)})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    parser.add_argument("--workload", choices=["sharegpt", "arxiv"], help="by default, each model's own")
    parser.add_argument("--no-plain-loop", action="store_true")
    arguments, flags = parser.parse_known_args()
    subprocess.run(["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader"], check=True)
    for name in arguments.models:
        workload = arguments.workload or SHAPES[name].workload
        measure(name, workload, arguments.scenarios, flags, not arguments.no_plain_loop)


if __name__ == "__main__":
    main()
