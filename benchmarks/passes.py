"""Where the time of `benchmarks.clients` goes: the same load on a worker in this process, with a profile."""

import argparse
import gc
import statistics
import time
from unittest.mock import patch

import torch

from benchmarks.clients import MAX_TOKENS, random_prompt
from benchmarks.roofline import BYTES_PER_S
from benchmarks.steps import profile_kernels
from sangam import SamplingParams
from sangam.core.messages import Keep, Prefill
from sangam.core.request.methods.choice import Methods
from sangam.core.request.passes import PassBuilder
from sangam.core.request.state import RequestState
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.settings import Settings
from sangam.engine.graphs import Graphed
from sangam.engine.loop import WorkerLoop
from sangam.engine.startup import load
from sangam.kernels.experts.reference import choose_experts
from sangam.models.checkpoint import open_checkpoint
from sangam.prepare.decoding import Limits, resolve
from sangam.prepare.methods import ModelMethod


class Worker:
    def __init__(self, model, **options):
        self.settings = Settings(
            model=model, device="cuda", load_format="dummy", max_model_len=4096, **options
        )
        self.checkpoint = open_checkpoint(self.settings, warn=False)
        self.spec = self.checkpoint.spec
        self.loaded = load(self.settings, self.checkpoint, self.spec.vocab_size)
        gc.freeze()  # as a worker does

    def run(self, clients, **fields):
        """The seconds and the steps that it took."""
        spec, forced, checkpoint = self.spec, self.settings.forced_commits, self.checkpoint
        limits = Limits(
            max_length=4096,
            max_default_gen_length=None,
            stop_ids=(),
            shifted=spec.shifted,
            causal_block=spec.causal_block,
            method=ModelMethod.of(checkpoint),
        )
        methods = Methods(lambda _: None, forced, checkpoint.draft_adapter, self.settings.deterministic)
        builder, loaded = PassBuilder(spec.shifted, forced), self.loaded
        scheduler = Scheduler(loaded.capacity, builder, methods=methods, guess_limits=loaded.guess_limits)
        loop = WorkerLoop(scheduler, loaded.runner, NoTransfers(), len, True)
        loop.commands.put(Keep("all"))
        for request in range(clients):
            prompt = random_prompt()
            [decoding] = resolve(SamplingParams(max_tokens=MAX_TOKENS, **fields), len(prompt), limits)
            loop.commands.put(Prefill(request, 0, RequestState.begin(prompt, decoding)))
        began = time.perf_counter()
        while loop.step():
            pass
        return time.perf_counter() - began, loop.steps

    def report(self, clients, **fields):
        self.run(min(clients, 16), **fields)
        seconds, steps = self.run(clients, **fields)
        rate = clients * MAX_TOKENS / seconds
        print(
            f"  {clients} clients: {rate:,.0f} tokens/s in {steps} steps of {1000 * seconds / steps:.2f} ms"
        )
        print(f"    {profile_kernels(lambda: self.run(clients, **fields))[1]}", flush=True)
        if self.spec.gating:
            print(f"    a layer reads {self.experts_read(clients, **fields):.0%} of its experts", flush=True)

    def experts_read(self, clients, **fields):
        """The share of its routed experts that a layer reads, averaged over the layers and the steps."""
        kernels, gating, shares = self.loaded.runner.model.kernels, self.spec.gating, []
        mix, run = kernels.mix_experts, Graphed.run

        def count_and_mix(x, scored, experts, *others):
            picks = choose_experts(scored, experts)[0][:, : gating.chosen]
            shares.append(len(picks.unique()) / gating.experts)
            mix(x, scored, experts, *others)

        def eagerly(part, step, rows, may_replay=True):
            run(part, step, rows, may_replay=False)

        with patch.object(kernels, "mix_experts", count_and_mix), patch.object(Graphed, "run", eagerly):
            self.run(clients, **fields)
        return statistics.fmean(shares)


class NoTransfers:
    def release(self, request, attempt):
        pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--tokens-per-pass", default="2")
    parser.add_argument("--quantization")
    options = parser.parse_args()
    worker = Worker(options.model, tokens_per_pass=options.tokens_per_pass, quantization=options.quantization)
    weights, spec = worker.loaded.weights, worker.spec
    read = weights.nbytes - (0 if spec.tied_embeddings else weights.embedding.nbytes)
    print(f"{torch.cuda.get_device_name()}: reading all the weights takes {1000 * read / BYTES_PER_S:.2f} ms")
    for clients in options.clients:
        worker.report(clients)


if __name__ == "__main__":
    main()
