"""A long prompt beside other streams: its time to the first token, and their gaps between tokens meanwhile.

`python -m benchmarks.long_prompt tests/data/configs/sdar-8b-chat` serves that shape with random weights.
Flags that it does not know go to `sangam serve`.
"""

import argparse
import random
import re
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from benchmarks.serving import nvidia_smi
from tests.servers import Server, wait_until

QUIET_S = 3


def stream(server, prompt_tokens, seed, times, stop):
    """Note when each piece of a reply comes, until `stop` is set."""
    prompt = random.Random(seed).choices(range(100), k=prompt_tokens)
    body = {"prompt": prompt, "ignore_eos": True, "stream": True, "return_token_ids": True}
    with server.client.stream("POST", "/v1/completions", json=body, timeout=None) as response:
        if response.is_error:
            sys.exit(response.read().decode())
        for line in response.iter_lines():
            if '"error"' in line:
                sys.exit(line)
            if re.search(r'"token_ids": ?\[\d', line):
                times.append(time.perf_counter())
                if stop.is_set():
                    return


def describe_gaps(streams, start, end):
    gaps = [b - a for times in streams for a, b in pairwise(times) if b > start and a < end]
    return f"{len(gaps)} gaps, median {statistics.median(gaps):.3f} s, longest {max(gaps):.3f} s"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_prompt", description=__doc__)
    parser.add_argument("model", help="a folder with a block-causal model's config.json")
    parser.add_argument("--prompt-tokens", type=int, default=32_000)
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--tokens-per-pass", default="2")
    parser.add_argument("--device", default="cuda")
    given, flags = parser.parse_known_args()
    flags += ["--load-format", "dummy", "--tokens-per-pass", given.tokens_per_pass, "--device", given.device]
    streams, stop, at_once = [[] for _ in range(given.streams)], threading.Event(), threading.Event()
    at_once.set()
    with Server(given.model, *flags) as server, ThreadPoolExecutor(given.streams) as clients:
        context = server.client.get("/v1/models").json()["data"][0]["max_model_len"]
        print(f"a context of {context} tokens;", "; ".join(re.findall(r"KV for .*", server.log)))
        running = [clients.submit(stream, server, 256, *one, stop) for one in enumerate(streams)]
        try:
            wait_until(lambda: all(streams) or any(one.done() for one in running), "the streams to begin")
            time.sleep(QUIET_S)
            memory = [nvidia_smi("memory.used")] if given.device != "cpu" else []
            began, first = time.perf_counter(), []
            stream(server, given.prompt_tokens, "long", first, at_once)
            memory += [nvidia_smi("memory.used")] if memory else []
        finally:
            stop.set()
        for one in running:
            one.result()
    print(f"the first token after a prompt of {given.prompt_tokens}: {first[0] - began:.2f} s")
    print(
        f"{given.streams} other streams before it: {describe_gaps(streams, began - QUIET_S / 2, began - 0.5)}"
    )
    print(f"the same during its prefill: {describe_gaps(streams, began, first[0])}")
    if memory:
        print("GPU memory in use: {} MiB before, {} MiB after".format(*memory))


if __name__ == "__main__":
    main()
