"""`benchmarks.clients` for each family and weight format, beside its target and an H100's limit."""

import argparse
from pathlib import Path
from typing import NamedTuple

from benchmarks.clients import describe, measure, measure_open_loop, memory_flags, serve
from benchmarks.recorded import Recorded, record
from benchmarks.serving import nvidia_smi
from benchmarks.shapes import CONFIGS


class Case(NamedTuple):
    model: str
    flags: str
    goals: dict  # by the number of clients, tokens a second: the target and the limit, where there are any
    card_gb: int | None = None


GEMMA, FP8, INT4 = "--tokens-per-pass 16", "--quantization fp8", "--quantization int4"
NO_GOAL = None, None
CASES = {
    "gemma": Case("diffusiongemma", GEMMA, {1: (650, 870), 64: (2300, 3900)}),
    "gemma-fp8": Case("diffusiongemma", f"{GEMMA} {FP8}", {1: (1150, 1630), 64: (3200, 5600)}),
    "gemma-int4": Case("diffusiongemma", f"{GEMMA} {INT4}", {1: NO_GOAL, 4: NO_GOAL}, card_gb=24),
    "nemotron": Case("nemotron-8b", "", {1: NO_GOAL, 16: NO_GOAL}),
    "llada": Case("llada-8b-instruct", "", {1: NO_GOAL}),
    "llada-speculating": Case("llada-8b-instruct", "--dummy-acceptance 0.6", {1: (340, None)}),
    "sdar": Case("sdar-8b-chat", "", {1: (None, 386), 16: (3400, 4100), 256: NO_GOAL}),
    "sdar-int4": Case("sdar-8b-chat", INT4, {1: (600, 1100)}),
    "llada2": Case("llada2-mini", "", {1: NO_GOAL, 16: (None, 2700), 256: (9500, 17000)}),
    "llada2-fp8": Case("llada2-mini", FP8, {1: NO_GOAL, 16: (3700, None), 256: (12500, None)}),
    "llada-moe": Case("llada-moe-7b-a1b", "", {1: NO_GOAL, 4: NO_GOAL}),
}
OPEN_LOOPS = {  # at about half of what saturates an H100
    "gemma": {"rate": 3, "requests": 32},
    "llada": {"rate": 1, "requests": 24},
    "sdar": {"rate": 9, "requests": 80},
    "llada2": {"rate": 9, "requests": 80},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--open", nargs="+", choices=OPEN_LOOPS, default=[], help="also run these open loops")
    parser.add_argument("--record", type=Path, help="add the runs to this file")
    options = parser.parse_args()
    for name in options.cases:
        case, runs = CASES[name], []
        flags = ["--tokens-per-pass", "2", *case.flags.split()]  # the last of two counts
        print(case.model, case.flags, flush=True)
        with serve(CONFIGS / case.model, *flags, card_gb=case.card_gb) as server:
            for clients, goals in case.goals.items():
                named = zip(("target", "limit"), goals, strict=True)
                notes = [f"{kind} {goal:,}" for kind, goal in named if goal]
                runs.append(({"clients": clients}, measure(server, clients, notes)))
            if name in options.open:
                runs.append((OPEN_LOOPS[name], measure_open_loop(server, **OPEN_LOOPS[name])))
            facts = describe(server)
        if options.record:
            flags += memory_flags(case.card_gb)
            served = nvidia_smi("name"), case.model, " ".join(flags)
            record([Recorded(*served, *run, facts) for run in runs], options.record)


if __name__ == "__main__":
    main()
