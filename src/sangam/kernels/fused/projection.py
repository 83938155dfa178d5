"""Chooses a tile shape for a matrix product, and launches it."""

import functools
from dataclasses import dataclass
from typing import Literal

import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sangam.kernels.fused import matmul
from sangam.kernels.fused.gpu import GPU
from sangam.kernels.tables import Matrix

Mode = Literal["store", "add", "gated"]


@dataclass(frozen=True)
class ProductTile:
    rows: int
    columns: int
    depth_bytes: int
    warps: int
    stages: int
    resident: int = 1  # programs that fit on one multiprocessor


_HOPPER_TILES = (
    ProductTile(128, 256, 128, 8, 4),
    ProductTile(128, 128, 128, 8, 6),
    ProductTile(64, 64, 256, 4, 3, 2),
)
_PORTABLE_TILE = ProductTile(64, 128, 128, 4, 3)


@functools.lru_cache(maxsize=4096)
def choose_tile(height: int, width: int, gpu: GPU) -> ProductTile:
    if not gpu.hopper:
        return _PORTABLE_TILE

    def cost(tile: ProductTile) -> float:
        waves = triton.cdiv(triton.cdiv(height, tile.rows) * triton.cdiv(width, tile.columns), gpu.processors)
        return float(waves * (min(tile.rows, height) + tile.columns))

    return min(_HOPPER_TILES, key=cost)


def project(
    x: Matrix,
    weight: Matrix,
    bias: Tensor | None,
    out: Tensor,
    mode: Mode,
    gpu: GPU,
    tile: ProductTile | None = None,
) -> None:
    (height, depth), width = x.values.shape, len(weight.values)
    tile = tile or choose_tile(height, width, gpu)
    tile_depth = tile.depth_bytes // x.values.itemsize
    out_columns = tile.columns // 2 if mode == "gated" else tile.columns
    parts = 2 if out_columns * out.itemsize > 256 else 1
    tiles = triton.cdiv(height, tile.rows) * triton.cdiv(width, tile.columns)
    matmul.project[min(tiles, tile.resident * gpu.processors),](
        TensorDescriptor.from_tensor(x.values, [tile.rows, tile_depth]),
        TensorDescriptor.from_tensor(weight.values, [tile.columns, tile_depth]),
        TensorDescriptor.from_tensor(out, [tile.rows, out_columns // parts]),
        x.scales, weight.scales, bias, height, width, depth,
        tile.rows, tile.columns, tile_depth, mode, parts == 2, gpu.native_hopper,
        num_warps=tile.warps, num_stages=tile.stages - (out.itemsize > 2), launch_pdl=gpu.native_hopper,
    )  # fmt: skip
