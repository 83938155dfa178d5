"""Launches the LoRA kernels. No constant depends on a step's size, so each layer's compile once."""

from torch import Tensor

from sangam.kernels.gpu import GPU
from sangam.kernels.lora import kernel
from sangam.kernels.lora.tables import CHUNK, SPLITS, TILE_ROWS, AdapterScratch, AdapterStack, AdapterTiles
from sangam.kernels.matmul.epilogue import Activation

_DEPTH_BYTES = 256
_COLUMNS, _STEPS, _STAGES = 64, 8, 4
_CHUNK_BYTES = 8  # one launch of `expand` takes 4 chunks of 2-byte numbers
_SPARE_TILES = 8  # since each adapter's last tile is partly empty


def shrink(gpu: GPU, x: Tensor, stack: AdapterStack, tiles: AdapterTiles, scratch: AdapterScratch) -> None:
    (height, inputs), parts = x.shape, stack.a.shape[1]
    kernel.shrink[stack.most_chunks, SPLITS, _tile_programs(height)](
        x, stack.a, stack.starts, tiles.table, *scratch, tiles.first_row, height,
        inputs, parts, scratch.low.shape[1], CHUNK << (parts - 1).bit_length(), _DEPTH_BYTES // x.itemsize,
        gpu.native_hopper, num_warps=4, num_stages=3, launch_pdl=gpu.native_hopper,
    )  # fmt: skip


def expand(
    gpu: GPU,
    scratch: AdapterScratch,
    stack: AdapterStack,
    tiles: AdapterTiles,
    out: Tensor,
    gated: Tensor | None = None,
    activation: Activation = "silu",
) -> None:
    height, outputs = out.shape
    together = min(1 << (stack.most_chunks - 1).bit_length(), _CHUNK_BYTES // out.itemsize)
    steps = min(_STEPS, -(-outputs // _COLUMNS))
    # The activation comes last, in the launch that every adapter needs.
    for first_chunk in reversed(range(0, stack.most_chunks, together)):
        kernel.expand[-(-outputs // (steps * _COLUMNS)), _tile_programs(height)](
            scratch.low, stack.b, stack.starts, tiles.table, out, None if first_chunk else gated,
            tiles.first_row, height, first_chunk, outputs, *(stack.edges or (0, 0)), stack.a.shape[1],
            scratch.low.shape[1], together * CHUNK, _COLUMNS, steps, _STAGES, activation, gpu.native_hopper,
            num_warps=4, launch_pdl=gpu.native_hopper,
        )  # fmt: skip


def _tile_programs(height: int) -> int:
    full = -(-height // TILE_ROWS)
    return full + min(full, _SPARE_TILES)
