"""A worker's host time for a step, with no model: scheduling, the input tables, and the results."""

import statistics
import time
from dataclasses import replace

import torch

from benchmarks.shapes import CONFIGS, SHAPES
from sangam.core.messages import Keep, Prefill
from sangam.core.request.decoding import Decoding
from sangam.core.request.passes import PassBuilder
from sangam.core.request.state import RequestState
from sangam.core.scheduling.capacity import Capacity
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.settings import Settings
from sangam.core.step import StepResult
from sangam.engine.inputs import HeadInputs, TrunkInputs
from sangam.engine.slots import SlotTables
from sangam.kernels.attention.launch import choose_tiling
from sangam.kernels.attention.tables import AttentionShape
from sangam.kernels.backend import Kernels
from sangam.kernels.gpu import GPU
from sangam.models.checkpoint import open_checkpoint

BATCHES, WAITING = (1, 4, 16, 64, 128), 10_000
WARM_UP, STEPS, REPEATS = 100, 160, 3
PROMPT, DECODING, TOKENS_PER_PASS = [1] * 800, Decoding(gen_length=1024, max_tokens=1024), 2
CAUSAL = replace(DECODING, block_length=4, causal=True)
H100 = GPU(hopper=True, processors=132)


class TilingOnly(Kernels):
    """The host's half of the Triton kernels."""

    def __init__(self, spec) -> None:
        tiling = choose_tiling(
            AttentionShape(spec.heads, spec.kv_heads, spec.head_size), torch.bfloat16, H100
        )
        self.attention_table_size, self.fill_attention_table = tiling.table_size, tiling.fill_table


def step_cost(spec, batch: int, waiting: int) -> tuple[float, float]:
    """Mean CPU seconds and passes of a step, refreshes included, with `batch` requests allocated."""
    causal = spec.causal_block is not None
    capacity = Capacity(
        16 * batch, page_size=128, slots=batch, token_budget=16384, max_length=2048, chunked=causal
    )
    scheduler = Scheduler(capacity, PassBuilder(spec.shifted))
    scheduler.handle(Keep("all"))
    for request in range(batch + waiting):
        scheduler.handle(Prefill(request, 0, RequestState.begin(PROMPT, CAUSAL if causal else DECODING)))
    slots, kernels = SlotTables([torch.empty(0, 2, 0, 0, capacity.page_size, 0)], capacity), TilingOnly(spec)
    tables = {}  # as with CUDA graphs, one pair for each padded size

    times, passes = [], []
    for _ in range(WARM_UP + STEPS):
        began = time.thread_time()
        scheduler.can_schedule_ahead()
        step = scheduler.schedule()
        rows = _padded(sum(len(pass_.rows) for pass_ in step.passes.values()))
        candidates = _padded(sum(len(pass_.candidates) for pass_ in step.passes.values()))
        if (rows, candidates) not in tables:
            trunk = TrunkInputs(rows, batch, kernels, slots, spec)
            tables[rows, candidates] = trunk, HeadInputs(candidates, batch, kernels, slots, spec)
        slots.add(step.new_sequences)
        slots.grow(step.new_pages)
        for table in tables[rows, candidates]:
            table.fill(step)
        scheduling = time.thread_time() - began

        tokens = [
            1 if index < TOKENS_PER_PASS else -1
            for pass_ in step.passes.values()
            for index in range(len(pass_.candidates))
        ]
        began = time.thread_time()
        scheduler.finish(StepResult(tokens))
        times.append(scheduling + time.thread_time() - began)
        passes.append(len(step.passes))
    return statistics.mean(times[WARM_UP:]), statistics.mean(passes[WARM_UP:])


def _padded(rows: int) -> int:
    return -(-rows // 32) * 32


def main() -> None:
    torch.set_num_threads(1)
    print("Target: the time for a pass does not rise with the batch, and waiting requests add nothing.")
    print(f"model  allocated  passes  us a step  us a pass  with {WAITING:,} waiting")
    specs = {name: shape.spec for name, shape in SHAPES.items()}
    specs["sdar"] = open_checkpoint(Settings(model=str(CONFIGS / "sdar-8b-chat")), warn=False).spec
    for name, spec in specs.items():
        for batch in BATCHES:
            (alone, passes), (queued, _) = (
                min(step_cost(spec, batch, waiting) for _ in range(REPEATS)) for waiting in (0, WAITING)
            )
            print(
                f"{name:6} {batch:6} {passes:7.1f} {1e6 * alone:10.0f} {1e6 * alone / passes:10.1f}"
                f"  {1e6 * queued:.0f} us, x{queued / alone:.2f}"
            )


if __name__ == "__main__":
    main()
