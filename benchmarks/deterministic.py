"""What --deterministic gives, and what it costs. Only the part `replies` runs without a GPU.

`kernels` and `replies` exit with 1 if any bits differ with the flag. Several may run at once.
"""

import argparse
import gc
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks import passes, steps
from benchmarks.attention import randn
from benchmarks.experts import random_experts, random_stack
from benchmarks.real_text import MOST_PROMPT_TOKENS, draw_prompts
from benchmarks.shapes import CONFIGS
from benchmarks.speculation import SETUPS
from sangam import LLM, SamplingParams
from sangam.engine.startup import open_device
from sangam.kernels.attention.tables import AttentionShape
from sangam.kernels.select import select_kernels
from tests.invariance import check_attention, check_experts, check_product, check_sampler

COUNTS = 1, 16, 32, 64, 100, 256, 512, 1024, 2048, 8192
PRODUCTS = {  # outputs, inputs, epilogue and bias
    "Dream's QKV": (4608, 3584, "store", True),
    "LLaDA's gate and up": (24576, 4096, "silu", False),
    "LLaDA's down": (4096, 12288, "add", False),
}
ATTENTIONS = {  # with the causal block
    "LLaDA": (AttentionShape(32, 32, 128), 0),
    "Dream": (AttentionShape(28, 4, 128), 0),
    "SDAR": (AttentionShape(32, 8, 128), 4),
    "DiffusionGemma, sliding": (AttentionShape(16, 8, 256, 1.0, 200), 1),
    "DiffusionGemma, full": (AttentionShape(16, 2, 512, 1.0), 1),
}
FORMATS = "bf16", "fp8", "int4"
OPERATIONS = (
    *(f"{name}-{kind}" for name in ("products", "experts") for kind in FORMATS),
    "attention",
    "sampler",
)
LOADS = {"llada-8b-instruct": ("single", "saturate"), "sdar-8b-chat": (1, 16), "llada2-mini": (16, 256)}
LOADS |= {"dream-7b-instruct": ("single", "saturate"), "diffusiongemma": (1, 16)}


def differences(kernels, operation):
    """For each case, the steps in which a row's bits were not those that it has in the largest."""
    like, (name, _, kind) = randn(0), operation.partition("-")
    if name == "products":
        for case, (outputs, inputs, epilogue, biased) in PRODUCTS.items():
            weight = random_stack(kind, outputs, inputs)
            yield case, check_product(kernels, like, weight, epilogue, COUNTS, biased)
        if kind == "bf16":
            weight = random_stack(kind, 32768, 2816).T
            yield "a soft embedding", check_product(kernels, like, weight, "store", COUNTS[:-1])
    elif name == "experts":
        yield "LLaDA2 mini", check_experts(kernels, random_experts("llada2-mini", kind), COUNTS)
    elif name == "attention":
        for case, (shape, block) in ATTENTIONS.items():
            yield case, check_attention(kernels.attention_for(shape), like, block, crowd=40)
    else:
        for vocab in (126_464, 151_669):
            yield f"{vocab} tokens", check_sampler(kernels, like, vocab, (1, 2, 7, 32, 64))


def check_kernels(options, flag):
    kernels, same = select_kernels(32, 32, 128, torch.bfloat16, open_device("cuda"), flag), True
    for operation in options.operations:
        for case, differing in differences(kernels, operation):
            print(
                f"  {operation}, {case}: {'DIFFERS in ' + ', '.join(differing) if differing else 'the same'}"
            )
            same &= not differing
    return same


def count_replies(options, flag):
    prompts, same = draw_prompts(options.requests, 0), True
    settings = {"deterministic": flag, "dtype": options.dtype, "layout": "1C", "kv_cache_tokens": 16384}
    for setup in options.setups:
        attention, block = SETUPS[setup]
        fields = {"max_tokens": options.max_tokens, "block_length": block, "ignore_eos": True, "seed": 0}
        fields |= {"temperature": 0, "truncate_prompt_tokens": MOST_PROMPT_TOKENS}
        plain, scored = SamplingParams(**fields), SamplingParams(**fields, logprobs=2)
        with LLM(options.model, attention=attention, speculation="off", **settings) as llm:
            began = time.perf_counter()
            alone = [reply for prompt in prompts for reply in llm.generate([prompt], scored)]
            middle = time.perf_counter()
            runs = {"batched": llm.generate(prompts, scored)}
            print(
                f"  {setup}: {middle - began:.1f} s alone, and {time.perf_counter() - middle:.1f} s batched"
            )
        with LLM(options.model, attention=attention, speculation=5, token_budget=256, **settings) as llm:
            runs["batched, in smaller steps, with speculation"] = llm.generate(prompts, plain)
        for name, replies in runs.items():
            pairs = list(zip(alone, replies, strict=True))
            tokens = sum(one.token_ids != other.token_ids for one, other in pairs)
            orders = sum(one.commit_passes != other.commit_passes for one, other in pairs)
            scores = sum(other.logprobs not in (None, one.logprobs) for one, other in pairs)
            line = f"  {setup}, {name}: of {len(pairs)} replies, {tokens} have other tokens"
            line += f", {orders} other passes"
            print(f"{line}, {scores} other logprobs" if replies[0].logprobs else line)
            same &= not (tokens or orders or scores)
    return same


def seconds_of(folder, name, flag, **options):
    """By load. A number is so many clients of `benchmarks.passes`, and a word a scenario of `.steps`."""
    seconds, options = {}, options | {"deterministic": flag}
    if isinstance(LOADS[name][0], int):
        worker = passes.Worker(folder, tokens_per_pass="16" if "gemma" in name else "2", **options)
        for clients in (1, *LOADS[name]):  # the first warms it up
            random.seed(clients)
            seconds[clients] = worker.run(clients)[0]
        return {load: seconds[load] for load in LOADS[name]}
    worker = steps.Worker(name.partition("-")[0], model=folder, **options)
    for scenario, count in zip(LOADS[name], (96, 10), strict=True):
        steps.run(loop := worker.start(scenario), steps.SETTLING_STEPS)
        began = time.perf_counter()
        steps.run(loop, count)
        seconds[scenario] = time.perf_counter() - began
    return seconds


def time_cost(options):
    for name in options.models:
        config, seconds, small = json.loads((CONFIGS / name / "config.json").read_text()), {}, {}
        if options.layers:
            config |= {"n_layers": options.layers, "num_hidden_layers": options.layers}
            small = {"kv_cache_tokens": 32768}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            for flag in options.flags:
                seconds[flag] = seconds_of(folder, name, flag == "on", **small)
                gc.unfreeze()
                gc.collect()
                torch.cuda.empty_cache()
        for load in LOADS[name]:
            times = ", ".join(f"{each[load]:.3f} s {flag}" for flag, each in seconds.items())
            cost = f": {seconds['on'][load] / seconds['off'][load] - 1:+.1%}" if len(seconds) == 2 else ""
            print(f"{name}, {load}: {times}{cost} (target: at most +15%)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(dest="part", required=True)
    kernels = parts.add_parser("kernels", help="whether a row's bits depend on its step, at the real widths")
    kernels.add_argument("--operations", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    replies = parts.add_parser("replies", help="how many replies change in a batch, and with speculation")
    replies.add_argument("model", help="a folder, with weights that serve both kinds of attention")
    replies.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    replies.add_argument("--requests", type=int, default=32)
    replies.add_argument("--max-tokens", type=int, default=128)
    replies.add_argument("--dtype", default="bfloat16")
    cost = parts.add_parser("cost", help="a worker's time at the real shapes, with random weights")
    cost.add_argument("--models", nargs="+", choices=LOADS, default=list(LOADS))
    cost.add_argument("--layers", type=int, help="only so many, to compile the kernels in little memory")
    for part in (kernels, replies, cost):
        part.add_argument("--flags", nargs="+", choices=("off", "on"), default=["off", "on"])
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if options.part == "cost":
        return time_cost(options)
    same = {}
    for flag in options.flags:
        print(f"--deterministic {flag}")
        same[flag] = (check_kernels if options.part == "kernels" else count_replies)(options, flag == "on")
    return None if same.get("on", True) else "FAILED: something differed with --deterministic"


if __name__ == "__main__":
    sys.exit(main())
