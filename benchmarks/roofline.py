"""A block-causal model and a mixture of experts under saturation, against the least time on an H100."""

import argparse
from dataclasses import dataclass

from benchmarks.serving import gpu_busy_share
from benchmarks.shapes import BYTES_PER_S, CONFIGS, FLOPS_PER_S, LONGEST_ARXIV_ROW
from sangam import SamplingParams
from sangam.bench import BenchSettings, run_bench
from sangam.bench.load import scenario_requests
from sangam.core.request.passes import PassBuilder
from sangam.core.request.state import RequestState
from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint
from sangam.prepare.decoding import Limits, resolve
from tests.servers import Server

TOKENS_PER_PASS = 2
REQUESTS = {"sdar-8b-chat": 512, "llada-moe-7b-a1b": 128}  # enough that the last long replies matter little


@dataclass
class Work:
    flops: float = 0.0
    kv_bytes: float = 0.0
    passes: int = 0


def work_of(spec, request):
    """Every row through every layer, attention over what each row sees, and logits for the candidates."""
    limits = Limits(
        max_length=2**17,
        max_default_gen_length=2**17,
        stop_ids=(),
        shifted=spec.shifted,
        causal_block=spec.causal_block,
    )
    params = SamplingParams(gen_length=request.gen_length, max_tokens=request.max_tokens)
    state = RequestState.begin([0] * request.prompt_tokens, *resolve(params, request.prompt_tokens, limits))
    builder, work = PassBuilder(spec.shifted, (TOKENS_PER_PASS, TOKENS_PER_PASS)), Work()
    while state.finish_reason is None:
        pass_ = builder.next_pass(state)
        rows = len(pass_.rows) if state.passes else pass_.keys
        pairs = rows * (pass_.keys - (rows / 2 if spec.causal_block else 0))
        work.flops += 2 * rows * spec.active_projection_parameters + 4 * pairs * spec.layers * spec.query_size
        work.flops += 2 * len(pass_.candidates) * spec.hidden_size * spec.vocab_size
        work.kv_bytes += 2 * pass_.keys * spec.layers * spec.kv_size * 2
        work.passes += 1
        offsets = pass_.candidates[: pass_.commit.fewest]
        state.commit(offsets, [0] * len(offsets))
    return work


def least_seconds(spec, requests):
    """By arithmetic, and by memory: the longest request's passes each read the weights that a row uses."""
    works = [work_of(spec, request) for request in requests]
    weight_bytes = 2 * (spec.active_projection_parameters + spec.hidden_size * spec.vocab_size)
    moved = max(work.passes for work in works) * weight_bytes + sum(work.kv_bytes for work in works)
    return sum(work.flops for work in works) / FLOPS_PER_S, moved / BYTES_PER_S


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=REQUESTS, default=list(REQUESTS))
    for name in parser.parse_args().models:
        folder = CONFIGS / name
        spec = open_checkpoint(Settings(model=str(folder), load_format="dummy"), warn=False).spec
        load = {"scenario": "saturate", "workload": "sharegpt", "requests": REQUESTS[name]}
        arithmetic, memory = least_seconds(spec, scenario_requests(BenchSettings(**load)))
        flags = ("--load-format", "dummy", "--tokens-per-pass", TOKENS_PER_PASS, "--no-enable-prefix-caching")
        with (
            Server(folder, "--device", "cuda", "--max-model-len", LONGEST_ARXIV_ROW, *flags) as server,
            gpu_busy_share(),
        ):
            report = run_bench(BenchSettings(url=server.url, no_stream=True, **load), log=lambda _: None)
            if report.failed:
                raise RuntimeError(f"{report.failures}\n{server.log}")
            seconds = report.completed / report.requests_per_s
            print(
                f"{name}: {report.requests_per_s:.2f} requests/s, {report.passes_per_s:.0f} passes/s; "
                f"{seconds:.1f} s against {arithmetic:.1f} s of arithmetic and {memory:.1f} s of memory: "
                f"{max(arithmetic, memory) / seconds:.0%} of the roofline (target 60%)",
                flush=True,
            )


if __name__ == "__main__":
    main()
