"""Chooses a tile shape for a product with a packed matrix, and launches it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from sangam.kernels.experts.tables import ExpertScratch
from sangam.kernels.fp8 import FP8
from sangam.kernels.gpu import GPU
from sangam.kernels.matmul.epilogue import Epilogue
from sangam.kernels.packed import kernel
from sangam.kernels.packed.matrix import PackedMatrix


class PackedTile(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    programs: int = 0  # the depth is split until each multiprocessor has up to so many


class NarrowTile(NamedTuple):
    rows: int
    columns: int
    warps: int


# Keyed by the most rows of a product.
_HOPPER_TILES = {
    16: PackedTile(16, 64, 4, 3, 8),
    32: PackedTile(32, 64, 4, 3, 8),
    64: PackedTile(64, 128, 8, 3, 2),
    math.inf: PackedTile(128, 128, 8, 3, 2),
}
_PORTABLE_TILES = {
    16: PackedTile(16, 64, 4, 3, 8),
    32: PackedTile(32, 64, 4, 3, 8),
    math.inf: PackedTile(64, 128, 8, 3, 2),
}
_FLOAT32_TILE = PackedTile(32, 32, 4, 2)  # without tensor cores, larger ones only compile slowly
_MOST_SPLITS = 8
_UNPACKED_COLUMNS = 64
_ENDLESS = 2**30  # the group of a matrix without consecutive groups


def choose_tile(rows: float, itemsize: int, gpu: GPU) -> PackedTile:
    if itemsize > 2:
        return _FLOAT32_TILE
    tiles = _HOPPER_TILES if gpu.hopper else _PORTABLE_TILES
    return next(tile for most, tile in tiles.items() if rows <= most)


def choose_narrow_tile(x: Tensor, weight: PackedMatrix, gpu: GPU) -> NarrowTile | None:
    """None if the narrow kernel does not take this product."""
    chunks, width, run = weight.words.shape
    whole = chunks * run * 16 // weight.scheme.bits == weight.inputs and width % 32 == 0
    if len(x) > 16 or x.itemsize > 2 or weight.group_of is not None or not whole or not gpu.has_gluon:
        return None
    if len(x) > 8:
        return NarrowTile(16, 32, 4)
    # Adding up the warps' sums takes time, so they are many only where few programs share the depth.
    return NarrowTile(8, 32, 8) if width <= 32 * gpu.processors else NarrowTile(8, 16, 4)


class PackedProduct:
    """Owns the buffers in which programs that share a tile meet."""

    def __init__(self, gpu: GPU, device: torch.device) -> None:
        self._gpu = gpu
        tiles = [*_HOPPER_TILES.values(), *_PORTABLE_TILES.values()]
        cells = gpu.processors * max(tile.programs * tile.rows * tile.columns for tile in tiles)
        self._partials = torch.empty(cells, dtype=torch.float32, device=device)
        most_programs = gpu.processors * max(tile.programs for tile in tiles)
        self._arrivals = torch.zeros(most_programs, dtype=torch.int32, device=device)

    def run(
        self, x: Tensor, weight: PackedMatrix, bias: Tensor | None, out: Tensor, epilogue: Epilogue
    ) -> None:
        most_splits = 1 if self._gpu.deterministic else _MOST_SPLITS
        if most_splits > 1 and (narrow := choose_narrow_tile(x, weight, self._gpu)):
            _launch_narrow(self._gpu, x, weight, bias, out, epilogue, narrow)
            return
        tile = choose_tile(len(x), x.itemsize, self._gpu)
        row_tiles = cdiv(len(x), tile.rows)
        room = tile.programs * self._gpu.processors // (row_tiles * cdiv(weight.shape[0], tile.columns))
        # A power of two, since each number of splits is compiled apart.
        splits = 2 ** int(math.log2(max(min(room, len(weight.words) // 2, most_splits), 1)))
        tables = None, None, self._partials, self._arrivals
        _launch(self._gpu, x, weight, bias, out, epilogue, tables, len(x), tile, (row_tiles, splits))


def multiply_by_expert(
    gpu: GPU,
    x: Tensor,
    weights: PackedMatrix,
    out: Tensor,
    epilogue: Epilogue,
    scratch: ExpertScratch,
    height: int,
    tile_rows: int,
    row_tiles: int,
) -> None:
    """One of a mixture's two grouped products, over the tiles of `tile_rows` that `scratch` lists."""
    tile = choose_tile(tile_rows, x.itemsize, gpu)
    if tile_rows > tile.rows and not gpu.hopper:  # or it would not fit in shared memory
        tile = tile._replace(stages=2)
    tile = tile._replace(rows=tile_rows)
    tables = scratch.order, scratch.tiles, None, None
    _launch(gpu, x, weights, None, out, epilogue, tables, height, tile, (row_tiles, 1))


def unpack(gpu: GPU, weight: PackedMatrix, out: Tensor) -> None:
    chunks, width, run = weight.words.shape
    kernel.unpack[chunks, cdiv(width, _UNPACKED_COLUMNS)](
        *_tensors(weight), out, width, weight.inputs, weight.scheme.kind, _group(weight), run,
        _UNPACKED_COLUMNS, not gpu.interpreted,
    )  # fmt: skip


def _tensors(weight: PackedMatrix) -> list[Tensor | None]:
    """Triton has no FP8 before Ada, so such scales go as bytes."""
    return [one.view(torch.uint8) if one is not None and one.dtype == FP8 else one for one in weight.tensors]


def _group(weight: PackedMatrix) -> int:
    return weight.scheme.group if weight.scheme.group and weight.group_of is None else _ENDLESS


def _launch_narrow(
    gpu: GPU,
    x: Tensor,
    weight: PackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    epilogue: Epilogue,
    tile: NarrowTile,
) -> None:
    from sangam.kernels.packed.narrow_kernel import multiply_narrow

    multiply_narrow[weight.shape[0] // tile.columns,](
        x, *_tensors(weight)[:-1], bias, out, len(x), *weight.shape, weight.scheme.kind, _group(weight),
        weight.words.shape[-1], tile.rows, tile.columns, epilogue, gpu.native_hopper,
        num_warps=tile.warps, launch_pdl=gpu.native_hopper,
    )  # fmt: skip


def _launch(
    gpu: GPU,
    x: Tensor,
    weight: PackedMatrix,
    bias: Tensor | None,
    out: Tensor,
    epilogue: Epilogue,
    tables: tuple[Tensor | None, ...],
    height: int,
    tile: PackedTile,
    grid: tuple[int, int],
) -> None:
    (row_tiles, splits), (width, depth) = grid, weight.shape[-2:]
    kernel.multiply[row_tiles * cdiv(width, tile.columns), splits](
        x, *_tensors(weight), bias, out, *tables, height, width, depth, weight.scheme.kind, _group(weight),
        0 if weight.scales is None else weight.scales.shape[-2], weight.words.shape[-1],
        tile.rows, tile.columns, splits, epilogue, not gpu.interpreted, gpu.native_hopper,
        num_warps=tile.warps, num_stages=tile.stages, launch_pdl=gpu.native_hopper,
        enable_fp_fusion=not gpu.deterministic,  # whether the scaling and a sum fuse depends on the tile
    )  # fmt: skip
