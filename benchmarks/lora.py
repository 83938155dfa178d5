"""What adapters cost: the saturate load on LLaDA-8B, for the base and then spread over 8 adapters of rank 16.

The weights are random. Each adapter changes every projection, and the LM head too.
"""

import argparse
import asyncio
import tempfile
import time
from contextlib import AsyncExitStack
from itertools import cycle
from pathlib import Path

import torch

from benchmarks.serving import nvidia_smi, serve
from benchmarks.shapes import SHAPES
from benchmarks.steps import Worker
from sangam.bench import BenchSettings
from sangam.bench.client import Client
from sangam.bench.load import scenario_requests, warm_up_requests
from sangam.bench.outcome import Usage
from tests.adapters import write_adapter

ADAPTERS, RANK = 8, 16


async def seconds_for(url, models, requests):
    """Send all the requests at once, to these models in turn."""
    clients = [Client(BenchSettings(url=url, model=model, no_stream=True)) for model in models]
    async with AsyncExitStack() as opened:
        for client in clients:
            await opened.enter_async_context(client)
            await client.meet(requests[0])
        began = time.perf_counter()
        results = await asyncio.gather(*map(Client.complete, cycle(clients), requests))
        if failures := [result for result in results if not isinstance(result, Usage)]:
            raise RuntimeError(failures[0])
        return time.perf_counter() - began


def compare(url, names, requests):
    saturate = scenario_requests(BenchSettings(scenario="saturate", workload="sharegpt", requests=requests))
    single = scenario_requests(BenchSettings(scenario="single"))[:1]
    asyncio.run(seconds_for(url, [None, *names], warm_up_requests(saturate)))
    base, adapted = (len(saturate) / asyncio.run(seconds_for(url, one, saturate)) for one in ([None], names))
    print(
        f"  saturate: {base:.3f} requests/s for the base, {adapted:.3f} over {len(names)} adapters, "
        f"{100 * (1 - adapted / base):.1f}% less (target: at most 15%)",
        flush=True,
    )
    base, adapted = (asyncio.run(seconds_for(url, one, single)) for one in ([None], names))
    print(f"  single: {base:.3f} s for the base, {adapted:.3f} s with an adapter")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument(
        "--breakdown", action="store_true", help="instead, give each kernel's share of a step"
    )
    arguments = parser.parse_args()
    print(nvidia_smi("name"))
    with tempfile.TemporaryDirectory() as folder:
        base, drawn = SHAPES["llada"].folder, {"spread": 0.01, "dtype": torch.bfloat16}
        adapters = {
            f"a{seed}": write_adapter(Path(folder, str(seed)), base, RANK, seed, **drawn)
            for seed in range(ADAPTERS)
        }
        if arguments.breakdown:
            worker = Worker("llada", lora_modules=adapters)
            worker.breakdown("saturate", steps=16)
            worker.breakdown("single", steps=32)
            return
        modules = [f"{name}={path}" for name, path in adapters.items()]
        with serve("llada", [], "--lora-modules", *modules) as session:
            compare(session.server.url, list(adapters), arguments.requests)


if __name__ == "__main__":
    main()
