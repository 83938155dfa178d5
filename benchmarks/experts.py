"""One layer's mixture of experts in microseconds, beside an H100's limit. Random weights and rows."""

import argparse
from dataclasses import replace
from unittest import mock

import torch

from benchmarks.attention import microseconds, randn
from benchmarks.shapes import CONFIGS
from sangam.core.settings import Settings
from sangam.engine.startup import open_device
from sangam.kernels.experts import launch
from sangam.kernels.experts.reference import choose_experts
from sangam.kernels.experts.tables import ExpertScratch
from sangam.kernels.matmul.launch import ProductTile
from sangam.kernels.select import select_kernels
from sangam.models.checkpoint import open_checkpoint
from sangam.models.weights import Weights

MODELS = ("llada-moe-7b-a1b", "llada2-mini")
ROWS = (32, 128, 512, 2048, 8192)
FLOPS, BYTES_PER_S = 690e12, 3.0e12
OTHER_TILES = (
    ProductTile(16, 128, 256, 4, 3),
    ProductTile(32, 128, 256, 4, 3),
    ProductTile(64, 256, 128, 4, 4),
    ProductTile(128, 128, 128, 8, 3),
    ProductTile(128, 256, 128, 8, 3),
)


def limit(spec, experts, x):
    """The longer of the arithmetic and of reading the weights of the experts that were chosen."""
    parameters = 3 * spec.hidden_size * spec.expert_size
    picks, _ = choose_experts(x, experts)
    return 1e6 * 2 * parameters * max(picks.numel() / FLOPS, len(picks.unique()) / BYTES_PER_S)


def measure(spec, kernels, experts, x):
    pairs, scratch = len(x) * spec.gating.per_row, ExpertScratch.new(spec.gating, len(x), x.device)
    buffers = randn(pairs, spec.expert_size), randn(pairs, spec.hidden_size), torch.zeros_like(x)
    return microseconds(lambda _: kernels.mix_experts(x, x, experts, scratch, *buffers, "add"), layers=4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", action="store_true", help="time other tile shapes too")
    other_tiles = OTHER_TILES if parser.parse_args().tiles else ()
    device = open_device("cuda")
    for name in MODELS:
        spec = replace(open_checkpoint(Settings(model=str(CONFIGS / name))).spec, layers=1, expert_layers=1)
        kernels = select_kernels(spec.heads, spec.kv_heads, spec.head_size, torch.bfloat16, device)
        weights = Weights(spec, torch.bfloat16, device)
        weights.randomize()
        print(f"{name} on {torch.cuda.get_device_name()}")
        for rows in ROWS:
            experts, x = weights.layers[0].mlp.experts, randn(rows, spec.hidden_size)
            own, least = measure(spec, kernels, experts, x), limit(spec, experts, x)
            print(f"  {rows} rows: {own:.0f}, limit {least:.0f} ({least / own:.0%})")
            for tile in other_tiles:
                with mock.patch.object(launch, "choose_tile", return_value=tile):
                    print(f"    {tile}: {measure(spec, kernels, experts, x):.0f}")


if __name__ == "__main__":
    main()
