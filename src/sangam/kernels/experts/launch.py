"""Chooses tile shapes for a mixture of experts, and launches its kernels."""

import math
from typing import Literal

from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from sangam.kernels.experts import kernel
from sangam.kernels.experts.tables import FEWEST_TILE_ROWS, Experts, ExpertScratch
from sangam.kernels.gpu import GPU
from sangam.kernels.matmul.epilogue import Activation, Epilogue
from sangam.kernels.matmul.launch import ProductTile
from sangam.kernels.packed import launch as packed
from sangam.kernels.packed.matrix import PackedMatrix

# Keyed by the most rows that the average expert gets. With few rows the time goes in reading weights,
# which many small programs do best; with many it goes in arithmetic, which large tiles do best.
_FEW_ROWS = ProductTile(FEWEST_TILE_ROWS, 64, 256, 4, 4)
_MANY_ROWS = ProductTile(128, 256, 128, 8, 4)
_HOPPER_TILES = {
    8: _FEW_ROWS,
    48: ProductTile(64, 128, 128, 4, 4),
    math.inf: _MANY_ROWS,
}
_PORTABLE_TILES = {
    8: _FEW_ROWS,
    48: ProductTile(64, 128, 128, 4, 3),
    math.inf: ProductTile(128, 128, 128, 8, 3),
}
_FLOAT32_TILE = ProductTile(32, 64, 64, 4, 2)  # without tensor cores, larger ones only compile slowly
_SCORE_TILE = ProductTile(64, 64, 256, 4, 3)
_SORT_BLOCK = 2048
_PACK_BLOCK = 512
_SUM_BLOCK = 1024


def choose_tile(rows_per_expert: float, itemsize: int, gpu: GPU) -> ProductTile:
    if itemsize > 2:
        return _FLOAT32_TILE
    tiles = _HOPPER_TILES if gpu.hopper else _PORTABLE_TILES
    return next(tile for most, tile in tiles.items() if rows_per_expert <= most)


def mix_experts(
    gpu: GPU,
    x: Tensor,
    scored: Tensor,
    experts: Experts,
    scratch: ExpertScratch,
    gated: Tensor,
    products: Tensor,
    out: Tensor,
    epilogue: Literal["store", "add"],
) -> None:
    gating, (height, hidden), early = experts.gating, x.shape, gpu.native_hopper

    def multiply(
        mode: Literal["score", "down"] | Activation,
        source: Tensor,
        weights: Tensor | PackedMatrix,
        target: Tensor,
        tile: ProductTile,
        tiles: int,
    ) -> None:
        if isinstance(weights, PackedMatrix):
            last: Epilogue = "store" if mode in ("score", "down") else mode
            packed.multiply_by_expert(gpu, source, weights, target, last, scratch, height, tile.rows, tiles)
            return
        width, depth = weights.shape[-2:]
        kernel.multiply_by_expert[tiles * cdiv(width, tile.columns),](
            source, weights, target, scratch.order, scratch.tiles, height, width, depth,
            tile.rows, tile.columns, tile.depth_bytes // x.itemsize, mode, early,
            num_warps=tile.warps, num_stages=tile.stages, launch_pdl=early,
        )  # fmt: skip

    tile = _FLOAT32_TILE if x.itemsize > 2 else _SCORE_TILE
    multiply("score", scored, experts.scorer, scratch.logits, tile, cdiv(height, tile.rows))
    kernel.choose_experts[height,](
        scratch.logits, experts.bias, experts.factors, scratch.picks, scratch.shares, height,
        gating.experts, gating.chosen, gating.per_row, gating.groups, gating.kept_groups,
        gating.sigmoid, gating.normalized, gating.scale,
        *map(next_power_of_2, (gating.groups, gating.experts // gating.groups, gating.per_row)),
        early, num_warps=1, launch_pdl=early,
    )  # fmt: skip
    tile = choose_tile(height * gating.chosen / gating.experts, x.itemsize, gpu)
    kernel.sort_by_expert[gating.all_experts,](
        scratch.picks, scratch.order, scratch.tiles, height, tile.rows, gating.per_row, _SORT_BLOCK, early,
        num_warps=8, launch_pdl=early,
    )  # fmt: skip
    tiles = height * gating.per_row // tile.rows + gating.all_experts
    multiply(experts.activation, x, experts.gate_up, gated, tile, tiles)
    aligned = gated.shape[1] % 8 == 0  # as TMA needs
    if gpu.hopper and tile == _MANY_ROWS and aligned and isinstance(experts.down, Tensor):
        kernel.pack_tiles[1,](scratch.tiles, scratch.packed, tiles, _PACK_BLOCK, early, launch_pdl=early)
        _multiply_down(gated, experts.down, products, scratch, tile, gpu)
    else:
        multiply("down", gated, experts.down, products, tile, tiles)
    kernel.add_shares[height, cdiv(hidden, _SUM_BLOCK)](
        products,
        scratch.shares,
        out,
        height,
        hidden,
        gating.per_row,
        _SUM_BLOCK,
        epilogue == "add",
        early,
        launch_pdl=early,
    )


def _multiply_down(
    gated: Tensor, weights: Tensor, products: Tensor, scratch: ExpertScratch, tile: ProductTile, gpu: GPU
) -> None:
    (width, depth), step = weights.shape[1:], tile.depth_bytes // gated.itemsize
    kernel.multiply_down[gpu.processors,](
        TensorDescriptor.from_tensor(gated, [tile.rows, step]),
        TensorDescriptor.from_tensor(weights.view(-1, depth), [tile.columns, step]),
        products, scratch.order, scratch.packed, width, depth, gpu.native_hopper,
        num_warps=tile.warps, num_stages=tile.stages, launch_pdl=gpu.native_hopper,
    )  # fmt: skip
