"""Output tokens a second for N clients that each send one request at once, on random weights.

Flags that this command does not know go to the server.
"""

import argparse
import asyncio
import random
import re
import statistics
import time

import aiohttp

from benchmarks.serving import nvidia_smi
from sangam.bench import BenchSettings, run_bench
from tests.servers import Server

MAX_TOKENS = 256
PROMPT_TOKENS = 768, 831
MAX_MODEL_LEN = 4096


def random_prompt():
    return random.choices(range(1000, 100_000), k=random.randint(*PROMPT_TOKENS))


async def tokens_per_s(url, clients):
    async def ask(session, prompt):
        body = {"prompt": prompt, "max_tokens": MAX_TOKENS, "ignore_eos": True}
        async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
            return (await response.json())["usage"]

    prompts = [random_prompt() for _ in range(clients)]
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        began = time.perf_counter()
        usages = await asyncio.gather(*(ask(session, prompt) for prompt in prompts))
        seconds = time.perf_counter() - began
    return sum(usage["completion_tokens"] for usage in usages) / seconds, usages[0]["forward_passes"]


def measure(server, clients, notes=()):
    """After a warm-up; the median of 5 runs for one client."""
    runs = [asyncio.run(tokens_per_s(server.url, clients)) for _ in range(6 if clients == 1 else 2)]
    rate, passes = statistics.median(rate for rate, _ in runs[1:]), runs[-1][1]
    notes = "; ".join([f"a reply took {passes} passes", *notes])
    print(f"  {clients:3} clients: {rate:7,.0f} tokens/s ({notes})", flush=True)
    return {"tokens/s": round(rate, 1)}


def measure_open_loop(server, rate, requests):
    """ShareGPT's lengths, arriving at random."""
    report = run_bench(BenchSettings(url=server.url, rate=rate, requests=requests), log=lambda _: None)
    if report.failed:
        raise RuntimeError(f"{report.failures}\n{server.log}")
    print(f"  {requests} ShareGPT requests at {rate:g}/s: {report.latency_s}", flush=True)
    return {"mean": round(report.latency_s.mean, 3), "p99": round(report.latency_s.p99, 3)}


def memory_flags(card_gb):
    """Those that leave a server the memory of such a card."""
    if not card_gb:
        return []
    share = 0.92 * card_gb * 1024 / float(nvidia_smi("memory.total"))
    return ["--gpu-memory-utilization", f"{share:.3f}"]


def serve(model, *flags, card_gb=None):
    flags += tuple(memory_flags(card_gb))
    return Server(
        model, "--device", "cuda", "--load-format", "dummy", "--max-model-len", MAX_MODEL_LEN, *flags
    )


def describe(server):
    facts = "; ".join(re.findall(r"warmed up in .*|KV for .*|forwards of up to .*", server.log))
    used = float(nvidia_smi("memory.used")) * 2**20 / 1e9
    print(f"  {nvidia_smi('name')}, {used:.1f} GB in use; {facts}", flush=True)
    return f"{nvidia_smi('memory.total')} MiB; {facts}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--tokens-per-pass", default="2")
    parser.add_argument("--card-gb", type=int, help="use only the memory that such a card has")
    options, flags = parser.parse_known_args()
    flags += ["--tokens-per-pass", options.tokens_per_pass]
    with serve(options.model, *flags, card_gb=options.card_gb) as server:
        for clients in options.clients:
            measure(server, clients)
        describe(server)


if __name__ == "__main__":
    main()
