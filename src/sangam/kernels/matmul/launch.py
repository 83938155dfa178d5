"""Chooses a tile shape for a matrix product, and launches it."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from sangam.kernels.fp8 import FP8Matrix
from sangam.kernels.gpu import GPU
from sangam.kernels.matmul import kernel
from sangam.kernels.matmul.epilogue import Activation, Epilogue, is_gated


@dataclass(frozen=True)
class ProductTile:
    rows: int
    columns: int
    depth_bytes: int
    warps: int
    stages: int


# The values are one tile's measured time at a fixed depth. Small tiles cost more for each element, but
# spread a small product over more of the GPU.
_HOPPER_TILES = {
    ProductTile(128, 256, 128, 8, 4): 23.0,
    ProductTile(128, 128, 128, 8, 6): 13.5,
    ProductTile(128, 64, 256, 4, 4): 8.5,
    ProductTile(64, 64, 256, 4, 6): 5.3,
}
_PORTABLE_TILE = ProductTile(64, 128, 128, 4, 3)
_FLOAT32_TILE = ProductTile(32, 64, 64, 4, 3)


def _count(tile: ProductTile, height: int, width: int) -> int:
    return -(-height // tile.rows) * -(-width // tile.columns)


@functools.lru_cache(maxsize=4096)
def choose_tile(height: int, width: int, gpu: GPU) -> ProductTile:
    if not gpu.hopper:
        return _PORTABLE_TILE
    return min(
        _HOPPER_TILES,
        key=lambda tile: -(-_count(tile, height, width) // gpu.processors) * _HOPPER_TILES[tile],
    )


def _describe_input(x: Tensor, tile: ProductTile, tile_depth: int) -> TensorDescriptor:
    """A TMA descriptor of `x`, padded with its buffer's spare rows, since TMA is slow past an edge."""
    height, depth = x.shape
    rows_in_buffer = (x.untyped_storage().nbytes() // x.itemsize - int(x.storage_offset())) // depth
    padded = min(-(-height // tile.rows) * tile.rows, rows_in_buffer)
    return TensorDescriptor(x, [padded, depth], [depth, 1], [tile.rows, tile_depth])


def matmul_gated(
    gpu: GPU, x: Tensor, weight: Tensor, scratch: Tensor, out: Tensor, activation: Activation
) -> None:
    rows, width = out.shape
    # Between these sizes cuBLAS's choice of tiles gains more than folding in the activation does.
    if gpu.hopper and out.itemsize == 2 and width % 8 == 0 and not 64 < rows < 1024:
        _launch(gpu, x, weight, out, activation)
    else:
        torch.mm(x, weight.T, out=scratch)
        kernel.activate_rows[rows, cdiv(width, 1024)](
            scratch, out, width, 1024, activation, gpu.native_hopper, launch_pdl=gpu.native_hopper
        )


def matmul_in_order(
    gpu: GPU, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, epilogue: Epilogue
) -> None:
    """Each sum runs through the depth in order. Which kernel runs does not depend on the number of rows."""
    (height, depth), width = x.shape, len(weight)
    if gpu.hopper and x.itemsize == 2 and weight.is_contiguous() and depth % 8 == out.shape[1] % 8 == 0:
        _launch(gpu, x, weight, out, epilogue, bias=bias)
        return
    tile = _FLOAT32_TILE if x.itemsize > 2 else choose_tile(height, width, gpu)
    kernel.project_strided[cdiv(height, tile.rows), cdiv(width, tile.columns)](
        x, weight, out, bias, height, width, depth, *weight.stride(),
        tile.rows, tile.columns, tile.depth_bytes // x.itemsize, epilogue, gpu.native_hopper,
        num_warps=tile.warps, num_stages=tile.stages, launch_pdl=gpu.native_hopper,
    )  # fmt: skip


def matmul_fp8(
    gpu: GPU, x: FP8Matrix, weight: FP8Matrix, bias: Tensor | None, out: Tensor, epilogue: Epilogue
) -> None:
    _launch(gpu, x.values, weight.values, out, epilogue, (x.scales, weight.scales), bias)


def _launch(
    gpu: GPU,
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    scales: tuple[Tensor | None, Tensor | None] = (None, None),
    bias: Tensor | None = None,
) -> None:
    (height, depth), width = x.shape, len(weight)
    tile = choose_tile(height, width, gpu)
    tile_depth = tile.depth_bytes // x.itemsize
    out_columns = tile.columns // 2 if is_gated(epilogue) else tile.columns
    parts = 2 if out_columns * out.itemsize > 256 else 1
    kernel.project[min(_count(tile, height, width), gpu.processors),](
        _describe_input(x, tile, tile_depth),
        TensorDescriptor.from_tensor(weight, [tile.columns, tile_depth]),
        TensorDescriptor.from_tensor(out, [tile.rows, out_columns // parts]),
        *scales, bias, height, width, depth,
        tile.rows, tile.columns, tile_depth, epilogue, parts == 2, gpu.native_hopper,
        num_warps=tile.warps, num_stages=tile.stages - (out.itemsize > 2), launch_pdl=gpu.native_hopper,
    )  # fmt: skip
