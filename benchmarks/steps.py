"""Where a worker's time goes: runs a scenario in this process and profiles part of it."""

import argparse
import gc
import random
import time
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.shapes import LONGEST_ARXIV_ROW, SHAPES
from sangam.bench import BenchSettings
from sangam.bench.load import scenario_requests
from sangam.core.messages import Keep, Prefill
from sangam.core.request.decoding import Decoding
from sangam.core.request.passes import PassBuilder
from sangam.core.request.state import RequestState
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.settings import Settings
from sangam.engine.loop import WorkerLoop
from sangam.engine.startup import load
from sangam.models.checkpoint import open_checkpoint

LIBRARY_GEMMS = ("nvjet", "gemm", "cutlass", "splitK")
SETTLING_STEPS = 14  # until then a saturated worker runs mostly prefills


def run(loop, steps):
    for _ in range(steps):
        loop.step()
    torch.cuda.synchronize()


def profile_kernels(work):
    """The milliseconds from the first kernel to the last, and each kernel's share of them."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    times, busy_until = Counter(), min(event.time_range.start for event in events)
    for event in sorted(events, key=lambda event: event.time_range.start):
        start, end = event.time_range.start, event.time_range.end
        name = "library GEMM" if any(word in event.name for word in LIBRARY_GEMMS) else event.name[:24]
        times["idle"] += max(start - busy_until, 0)
        times[name] += max(end - max(start, busy_until), 0)
        busy_until = max(busy_until, end)
    total = times.total()
    shares = (f"{name} {100 * us / total:.1f}%" for name, us in times.most_common() if us > total / 2000)
    return total / 1000, ", ".join(shares)


class Worker:
    def __init__(self, name, **options):
        self.shape = SHAPES[name]
        protocol = {"load_format": "dummy", "tokens_per_pass": "2", "max_model_len": LONGEST_ARXIV_ROW}
        settings = Settings(device="cuda", **{"model": str(self.shape.folder)} | protocol | options)
        checkpoint = open_checkpoint(settings, warn=False)
        self.loaded = load(settings, checkpoint, checkpoint.spec.vocab_size)
        self.adapters = len(checkpoint.adapters)
        self.builder = PassBuilder(checkpoint.spec.shifted, settings.forced_commits)

    def start(self, scenario, **fields):
        """A loop that has been given the scenario's requests."""
        workload = None if scenario == "single" else self.shape.workload
        requests = scenario_requests(BenchSettings(scenario=scenario, workload=workload))
        loop = WorkerLoop(Scheduler(self.loaded.capacity, self.builder), self.loaded.runner, None, len, True)
        loop.commands.put(Keep("all"))
        for index, request in enumerate(requests[:1] if scenario == "single" else requests):
            prompt = random.Random(index).choices(range(100_000), k=request.prompt_tokens)
            adapter = self.adapters and index % self.adapters + 1
            decoding = Decoding(request.gen_length, request.max_tokens, seed=index, adapter=adapter, **fields)
            loop.commands.put(Prefill(index, 0, RequestState.begin(prompt, decoding)))
        return loop

    def temperature_cost(self, scenario, steps):
        """Greedy, sampled, sampled, greedy: the order cancels the card's drift as it warms."""
        times = []
        for temperature in (0.0, 1.0, 1.0, 0.0):
            loop = self.start(scenario, temperature=temperature)
            run(loop, SETTLING_STEPS)
            began = time.perf_counter()
            run(loop, steps)
            times.append(time.perf_counter() - began)
        extra = 100 * ((times[1] + times[2]) / (times[0] + times[3]) - 1)
        print(f"  {scenario}, temperature 1 against greedy: {extra:+.1f}% (target: at most +3%)", flush=True)

    def breakdown(self, scenario, steps):
        loop = self.start(scenario)
        run(loop, SETTLING_STEPS)
        milliseconds, shares = profile_kernels(lambda: run(loop, steps))
        print(f"  {scenario}, {steps} steps of {milliseconds / steps:.2f} ms: {shares}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    for name in parser.parse_args().models:
        worker = Worker(name)
        print(f"{name} on {torch.cuda.get_device_name()}")
        worker.breakdown("single", steps=32)
        worker.breakdown("saturate", steps=16)
        worker.temperature_cost("saturate", steps=6)
        worker.temperature_cost("single", steps=48)
        del worker
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
