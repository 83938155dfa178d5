"""What lossless speculation saves on a trained model, continuing functions of Python's standard library.

For each kind of attention it gives the forwards saved and, on a GPU, the speed for one client and for many.
It fails unless, in float32, every reply is the one that `--speculation off` gives.
"""

import argparse
import sys
import time
import timeit

import torch

from benchmarks.real_text import MOST_PROMPT_TOKENS, draw_prompts
from sangam import LLM, SamplingParams

CROWD = 256
SETUPS = {"full-32": ("full", 32), "causal-32": ("block-causal", 32), "causal-4": ("block-causal", 4)}


def run(arguments, setup, speculation, prompts):
    """The replies, and on a GPU the seconds for them one after another, and for a crowd at once."""
    attention, block = SETUPS[setup]
    fields = {"max_tokens": arguments.max_tokens, "block_length": block, "ignore_eos": True, "seed": 0}
    params = SamplingParams(
        **fields, temperature=arguments.temperature, truncate_prompt_tokens=MOST_PROMPT_TOKENS
    )
    options = {"attention": attention, "dtype": arguments.dtype, "speculation": speculation}
    with LLM(arguments.model, layout="1C", kv_cache_tokens=65536, **options) as llm:
        if not torch.cuda.is_available():
            return llm.generate(prompts, params), {}
        began = time.perf_counter()
        replies = [reply for prompt in prompts for reply in llm.generate([prompt], params)]
        alone = time.perf_counter() - began
        crowd = draw_prompts(CROWD, 1)
        together = min(timeit.repeat(lambda: llm.generate(crowd, params), number=1, repeat=3))
        return replies, {"one client": alone, f"{CROWD} at once": together}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, with weights that serve both kinds of attention")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument(
        "--speculation", nargs="+", default=["5", "auto"], help="values of that flag to compare"
    )
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()

    prompts, exact = draw_prompts(arguments.requests, 0), True
    for setup in arguments.setups:
        plain, plain_seconds = run(arguments, setup, "off", prompts)
        for speculation in arguments.speculation:
            replies, seconds = run(arguments, setup, speculation, prompts)
            passes = sum(reply.forward_passes for reply in replies)
            forwards = passes - sum(reply.speculated_passes for reply in replies)
            same = sum(reply == other for reply, other in zip(replies, plain, strict=True))
            exact &= same == len(prompts)
            line = f"{setup:10} --speculation {speculation:5}{passes} passes in {forwards} forwards: "
            line += f"{passes / forwards:.2f} times fewer; {same} of {len(prompts)} replies unchanged"
            for load, taken in seconds.items():
                line += f"; {load}, {taken:.2f} s: {plain_seconds[load] / taken:.2f} times as fast"
            print(line, flush=True)
    if arguments.dtype == "float32" and not exact:
        sys.exit("FAILED: speculation changed a reply")


if __name__ == "__main__":
    main()
