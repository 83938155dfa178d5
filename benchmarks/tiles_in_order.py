"""Microseconds for the products and the attention of --deterministic with several tile shapes, on a GPU.

A star marks a product whose bits are not those of the chosen tile.
"""

from dataclasses import astuple, replace
from unittest.mock import patch

import torch

from benchmarks.attention import microseconds, problem, randn
from sangam.engine.startup import open_device
from sangam.kernels.attention.launch import TiledAttention, choose_tiling
from sangam.kernels.attention.tables import AttentionShape
from sangam.kernels.attention.tiling import TileShape
from sangam.kernels.gpu import GPU
from sangam.kernels.matmul import launch
from sangam.kernels.matmul.launch import ProductTile

WIDTHS = (12288, 4096), (4096, 4096), (24576, 4096), (4096, 12288), (6144, 4096), (3072, 2048)
PRODUCT_TILES = [
    ProductTile(*shape)
    for shape in (
        *((32, 32, 512, 4, 6), (32, 64, 256, 4, 8), (64, 32, 256, 4, 8), (64, 64, 256, 4, 6)),
        *((64, 128, 256, 4, 4), (128, 32, 256, 8, 5), (128, 64, 256, 4, 4)),
    )
]
ATTENTION_TILES = {  # wide and narrow
    "64 keys": (TileShape(128, 64, 8, 5), TileShape(64, 64, 4, 5)),
    "64 keys, deep": (TileShape(128, 64, 8, 3), TileShape(64, 64, 4, 9)),
}
STEPS = {  # of (requests, rows, keys, causal block)
    AttentionShape(32, 32, 128): [(1, 32, 1824, None), (32, 32, 1824, None), (4, 1824, 1824, None)],
    AttentionShape(32, 8, 128): [(1, 4, 950, 4), (16, 4, 950, 4), (8, 800, 800, 4), (1, 32, 32_000, 1)],
    AttentionShape(16, 4, 128): [(16, 32, 960, 32), (256, 32, 960, 32)],
}
WEIGHT_BYTES = 200 * 2**20  # taken in turn, so that the L2 cache cannot hold them
LAYERS = 4


def time_products(gpu, outputs, inputs, rows):
    weights = randn(max(WEIGHT_BYTES // (2 * outputs * inputs), 1), outputs, inputs)
    x, out = randn(8192, inputs)[:rows], randn(rows, outputs)
    launch.matmul_in_order(gpu, x, weights[-1], None, expected := out.clone(), "store")

    def timed(run):
        return f"{microseconds(run, len(weights), 5):.1f}{'' if out.equal(expected) else '*'}"

    def ours(layer):
        launch.matmul_in_order(gpu, x, weights[layer], None, out, "store")

    times = {"cuBLAS": timed(lambda layer: torch.mm(x, weights[layer].T, out=out)), "chosen": timed(ours)}
    for tile in PRODUCT_TILES if rows <= 256 else ():
        with patch.object(launch, "choose_tile", return_value=tile):
            times["{}x{}".format(*astuple(tile))] = timed(ours)
    print(f"{rows} x {inputs} to {outputs}:", ", ".join(map(" ".join, times.items())), flush=True)


def time_attention(gpu, shape, step, device):
    chosen, times = choose_tiling(shape, torch.bfloat16, gpu), []
    tilings = {"default": choose_tiling(shape, torch.bfloat16, replace(gpu, deterministic=False))}
    tilings |= {"chosen": chosen}
    tilings |= {name: replace(chosen, wide=a, narrow=b) for name, (a, b) in ATTENTION_TILES.items()}
    for name, tiling in tilings.items():
        attention = TiledAttention(shape, tiling, gpu, device)
        times.append(f"{name} {time_step(attention, *problem(attention, *step, LAYERS)):.1f}")
    print(f"{shape.heads}/{shape.kv_heads} heads, {step}:", "; ".join(times), flush=True)


def time_step(attention, queries, work, kv, out):
    return microseconds(lambda layer: attention.run(queries, work, kv, layer, out), LAYERS, 5)


def main():
    device = open_device("cuda")
    properties = torch.cuda.get_device_properties(device)
    gpu = GPU(properties.major == 9, properties.multi_processor_count, deterministic=True)
    for shape, steps in STEPS.items():
        for step in steps:
            time_attention(gpu, shape, step, device)
    for widths in WIDTHS:
        for rows in (32, 64, 128, 256, 512, 1024, 8192):
            time_products(gpu, *widths, rows)


if __name__ == "__main__":
    main()
