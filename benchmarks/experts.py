"""Each stage of one layer's mixture of experts in microseconds, beside an H100's limit. Random weights."""

import argparse

import torch

from benchmarks.attention import microseconds, randn
from sangam.engine.startup import open_device
from sangam.kernels.experts.gating import Gating
from sangam.kernels.experts.launch import MixtureLaunch, mix_experts
from sangam.kernels.experts.tables import Experts, ExpertScratch
from sangam.kernels.experts.tiling import ExpertTile
from sangam.kernels.fp8 import FP8, FP8Matrix
from sangam.kernels.gpu import GPU
from sangam.kernels.packed.codes import AT_LOAD, Scheme
from sangam.kernels.packed.matrix import PackedMatrix

_LLADA2 = {"experts": 256, "chosen": 8, "shared": 1, "sigmoid": True, "normalized": True}
MODELS = {  # the gating, the activation, and the widths of the model and of an expert
    "diffusiongemma": (Gating(experts=128, chosen=8, normalized=True), "gelu", 2816, 704),
    "llada-moe": (Gating(experts=64, chosen=8), "silu", 2048, 1024),
    "llada2-mini": (Gating(groups=8, kept_groups=4, **_LLADA2), "silu", 2048, 512),
    "llada2.2-mini": (Gating(capacity=48, block=32, **_LLADA2), "silu", 2048, 512),
}
PACKED = {"int8": AT_LOAD["int8"], "int4": AT_LOAD["int4"], "nvfp4": Scheme("fp4", 16, FP8)}
FLOPS, FP8_FLOPS, BYTES_PER_S = 690e12, 1300e12, 3.0e12
CALLS = 4  # in one graph


def random_stack(kind, *shape):
    if kind in PACKED:
        stack = PackedMatrix.new(PACKED[kind], shape, shape[-1], torch.device("cuda"))
        for tensor in stack.tensors[1:]:
            if tensor is not None:
                tensor.copy_(torch.tensor(8 if tensor is stack.zeros else 0.06))
        stack.words.random_(-(2**15), 2**15)
        return stack
    values, scale = randn(*shape), shape[-1] ** -0.5
    if kind == "fp8":
        return FP8Matrix(values.to(FP8), (0.5 + torch.rand(shape[:-1], device=values.device)) * scale)
    return values.mul_(scale)


def random_experts(model, kind):
    gating, activation, hidden, width = MODELS[model]
    stacks = (random_stack(kind, gating.all_experts, *one) for one in ((2 * width, hidden), (hidden, width)))
    return Experts(gating, randn(gating.experts, hidden) * hidden**-0.5, None, *stacks, activation)


class Stages:
    """A mixture over random rows, with its buffers."""

    def __init__(self, gpu, experts, rows):
        (_, hidden, width), self.pairs = experts.down.shape, rows * experts.gating.per_row
        self.gpu, self.experts, self.x, self.out = gpu, experts, randn(rows, hidden), randn(rows, hidden)
        self.gated, self.products = (self.x.new_empty(self.pairs, size) for size in (width, hidden))
        self.scratch = ExpertScratch.new(experts.gating, rows, self.x.device)
        self.launch = MixtureLaunch(gpu, experts.gating, self.scratch, rows)
        self.rounds = isinstance(experts.down, FP8Matrix)

    def whole(self, _=None):
        buffers = self.scratch, self.gated, self.products, self.out
        mix_experts(self.gpu, self.x, self.x, self.experts, *buffers, "store")

    def products_times(self, first, second):
        launch, experts = self.launch, self.experts
        launch.sort(first.rows)
        x = launch.rounded(self.x, self.products) if self.rounds else self.x
        up = microseconds(
            lambda _: launch.multiply(x, experts.gate_up, self.gated, experts.activation, first), CALLS
        )
        x = launch.rounded(self.gated, self.gated) if self.rounds else self.gated
        return up, microseconds(
            lambda _: launch.multiply(x, experts.down, self.products, "down", second), CALLS
        )

    def limit(self, stack):
        """The longer of the arithmetic and of reading the weights of the experts that were chosen."""
        count, outputs, inputs = stack.shape
        arithmetic = 2 * self.pairs * outputs * inputs / (FP8_FLOPS if self.rounds else FLOPS)
        return 1e6 * max(arithmetic, len(self.scratch.picks.unique()) / count * stack.nbytes / BYTES_PER_S)

    def report(self):
        launch, experts = self.launch, self.experts
        tiles, whole = launch.tiles(experts, self.x.itemsize), microseconds(self.whole, CALLS)
        limits = self.limit(experts.gate_up), self.limit(experts.down)
        up, down = self.products_times(*tiles)
        others = {
            "route": lambda _: launch.route(self.x, experts),
            "sort": lambda _: launch.sort(tiles[0].rows),
            "add": lambda _: launch.add_up(self.products, self.out, "store"),
        }
        if self.rounds:
            others["round"] = lambda _: [launch.rounded(one, self.products) for one in (self.x, self.gated)]
        return (
            f"{whole:.0f}, limit {sum(limits):.0f} ({sum(limits) / whole:.0%}); "
            f"gated {up:.0f} of {limits[0]:.0f}, down {down:.0f} of {limits[1]:.0f}, "
        ) + ", ".join(f"{name} {microseconds(stage, CALLS):.0f}" for name, stage in others.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--weights", nargs="+", choices=["bfloat16", "fp8", *PACKED], default=["bfloat16", "fp8"]
    )
    parser.add_argument("--rows", nargs="+", type=int, default=[32, 128, 256, 512, 2048, 8192])
    parser.add_argument(
        "--tiles", nargs="+", default=[], help="other tiles to time, such as 32,128,128,4,4,1"
    )
    arguments = parser.parse_args()
    card = torch.cuda.get_device_properties(open_device("cuda"))
    gpu = GPU(card.major == 9, card.multi_processor_count)
    for model in arguments.models:
        for kind in arguments.weights:
            print(f"{model}, {kind}, on {card.name}")
            experts = random_experts(model, kind)
            for rows in arguments.rows:
                stages = Stages(gpu, experts, rows)
                print(f"  {rows} rows: {stages.report()}", flush=True)
                for tile in (ExpertTile(*map(int, one.split(","))) for one in arguments.tiles):
                    print(
                        "    {}: gated {:.0f}, down {:.0f}".format(tile, *stages.products_times(tile, tile))
                    )


if __name__ == "__main__":
    main()
