"""Scenarios through a real server, on random weights at the real shapes."""

import json
import re
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil

from benchmarks.shapes import LONGEST_ARXIV_ROW, SHAPES
from sangam.bench import BenchSettings, run_bench
from tests.servers import Server

LOSSY_FIELDS = {"suffix_window": 256, "reuse_prompt": True}
# Requests by rate, at about 30, 75 and 90% of what saturates the server.
CURVE_LOADS = {"llada": {0.5: 24, 1.3: 64, 1.55: 96}, "dream": {0.6: 24, 1.55: 64, 1.9: 96}}


def nvidia_smi(query):
    command = ["nvidia-smi", f"--query-gpu={query}", "--format=csv,noheader,nounits", "--id=0"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@contextmanager
def gpu_busy_share():
    """The driver's own count of the time in which a kernel ran, less the samples at either end."""
    command = [
        "nvidia-smi",
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
        "--id=0",
        "--loop-ms=250",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sampler:
        try:
            yield
        finally:
            sampler.terminate()
        samples = [int(word) for word in sampler.stdout.read().split() if word.isdigit()][8:-2]
    if samples:
        print(f"  {'':22}GPU busy {statistics.mean(samples):.1f}% of the run")


class Session:
    """One server. Each figure is printed beside what it is to be compared with, and added to `results`."""

    def __init__(self, name, server, results, token_budget):
        self.token_budget = token_budget
        self.name, self.shape, self.server, self.results = name, SHAPES[name], server, results

    def run(self, scenario, label=None, notes=(), **settings):
        label = label or scenario
        settings = {"workload": None if scenario == "single" else self.shape.workload} | settings
        report = run_bench(
            BenchSettings(url=self.server.url, scenario=scenario, no_stream=True, **settings),
            log=lambda _: None,
        )
        if report.failed or "Traceback" in self.server.log:
            raise RuntimeError(f"{report.failures}\n{self.server.log}")
        figure, unit = {
            "single": (report.latency_s.p50, "s"),
            "saturate": (report.requests_per_s, "requests/s"),
            "open": (report.latency_s.mean, f"s, p99 {report.latency_s.p99:.2f}"),
        }[scenario]
        tables = {"baseline": self.shape.baseline, "target": self.shape.target, "limit": self.shape.limit}
        notes = [*notes, *(f"{kind} {table[label]}" for kind, table in tables.items() if label in table)]
        work = f"{report.forward_passes} passes at {report.passes_per_s:.1f}/s"
        print(f"  {label:22}{figure:6.3f} {unit}  ({'; '.join([work, *notes])})", flush=True)
        run = {
            "model": self.name,
            "label": label,
            "rate": settings.get("rate"),
            "token_budget": self.token_budget,
        }
        self.results.append(json.loads(report.to_json()) | run)


@contextmanager
def serve(name, results, *flags, tokens_per_pass=2, token_budget=None):
    flags += ("--token-budget", token_budget) if token_budget else ()
    protocol = (
        "--load-format",
        "dummy",
        "--max-model-len",
        LONGEST_ARXIV_ROW,
        "--tokens-per-pass",
        tokens_per_pass,
    )
    with Server(SHAPES[name].folder, "--device", "cuda", *protocol, *flags) as server:
        facts = re.findall(r"warmed up in .*|KV for .*", server.log)
        print(f"{name}, {tokens_per_pass} tokens a pass", *flags, f"({'; '.join(facts)})", flush=True)
        yield Session(name, server, results, token_budget)


def defaults(name, results):
    """The default settings: bfloat16 and the dual cache, with no lossy option."""
    command = [sys.executable, "-m", "benchmarks.plain_loop", name]
    plain = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    with serve(name, results) as session:
        for scenario in ("single", "saturate"):
            estimated = ", estimated from 4 rows," if scenario == "saturate" else ""
            with gpu_busy_share():
                session.run(scenario, notes=[f"plain loop{estimated} {plain[scenario]:.3f}"])
        session.run("open")
        front = psutil.Process(session.server.process.pid)
        processes = [front, *front.children()]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(2)
        spent = sum(sum(process.cpu_times()[:2]) for process in processes) - before
        print(f"  idle: {100 * spent / 2:.1f}% of a core")


def lossy(name, results):
    with serve(name, results, "--quantization", "fp8") as session:
        session.run("saturate", "fp8")
        session.run("saturate", "all lossy", extra_body=LOSSY_FIELDS)


def curve(name, results):
    with serve(name, results) as session:
        for rate, requests in CURVE_LOADS[name].items():
            session.run("open", f"open at {rate}/s", rate=rate, requests=requests)


def uneven(name, results):
    """Block ends that cannot be foreseen: passes a second should hold within 5%."""
    with serve(name, results, tokens_per_pass="1-3") as session:
        for scenario in ("single", "saturate"):
            even = [r["passes_per_s"] for r in results if (r["model"], r["label"]) == (name, scenario)]
            session.run(scenario, f"{scenario}, uneven", [f"even {rate:.1f}/s" for rate in even[-1:]])


def other_pair(name, results):
    """The other workload, at the largest token budget that must not run out of memory."""
    [workload] = {"sharegpt", "arxiv"} - {SHAPES[name].workload}
    with serve(name, results, token_budget=16384) as session:
        session.run("saturate", f"saturate on {workload}", workload=workload)


def small_card(name, results):
    """With the memory that a 24 GB card would give it."""
    share = round(0.92 * 24 * 1024 / float(nvidia_smi("memory.total")), 3)
    with serve(name, results, "--gpu-memory-utilization", share) as session:
        session.run("saturate", "4 requests in 24 GB", requests=4)
        print(f"  GPU memory in use: {float(nvidia_smi('memory.used')) / 1024:.1f} GiB")
