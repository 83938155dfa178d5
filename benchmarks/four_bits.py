"""LLaDA-8B within 12 GB and LLaDA2 mini within 14 GB, with `--quantization int4`. Random weights."""

import re

from benchmarks.serving import nvidia_smi
from benchmarks.shapes import CONFIGS
from sangam.bench import BenchSettings, run_bench
from tests.servers import Server

CARDS_GIB = {"llada-8b-instruct": 12, "llada2-mini": 14}
FLAGS = ("--device", "cuda", "--load-format", "dummy", "--tokens-per-pass", 2, "--quantization", "int4")


def main():
    for name, card in CARDS_GIB.items():
        share = round(0.92 * card * 1024 / float(nvidia_smi("memory.total")), 3)
        with Server(CONFIGS / name, *FLAGS, "--gpu-memory-utilization", share) as server:
            single, saturate = (
                run_bench(BenchSettings(url=server.url, no_stream=True, **load), log=lambda _: None)
                for load in ({"scenario": "single"}, {"scenario": "saturate", "requests": 8})
            )
            if single.failed or saturate.failed:
                raise RuntimeError(f"{single.failures} {saturate.failures}\n{server.log}")
            used = float(nvidia_smi("memory.used")) * 2**20 / 1e9
            print(
                f"{name} on {nvidia_smi('name')}: {used:.1f} GB in use (target: at most {card}), "
                f"{re.search('KV for .*', server.log)[0]}; single {single.latency_s.p50:.2f} s, "
                f"8 requests at {saturate.requests_per_s:.2f} a second",
                flush=True,
            )


if __name__ == "__main__":
    main()
