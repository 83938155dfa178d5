"""Chooses tile shapes for attention, and launches its kernels."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sangam.core.scheduling.capacity import USUAL_BLOCK
from sangam.kernels.attention import kernel
from sangam.kernels.attention.reference import PlainAttention
from sangam.kernels.attention.tables import AttentionShape, AttentionWork, PagedKV, Span
from sangam.kernels.attention.tiling import USUAL_PARTS, TileShape, Tiling
from sangam.kernels.gpu import GPU

_RING_SLOTS = 5


def choose_tiling(shape: AttentionShape, dtype: torch.dtype, gpu: GPU) -> Tiling:
    tiling = _fastest_tiling(shape, dtype, gpu)
    if not gpu.deterministic:
        return tiling
    # Both tiles must do the same with a row. They do if they take as many keys, and a warp has 16 whole rows.
    if gpu.hopper and tiling.wide.rows == 16 * tiling.wide.warps:
        return replace(tiling, narrow=replace(tiling.wide, rows=64, warps=4), in_order=True)
    return replace(tiling, wide=tiling.narrow, in_order=True)


def _fastest_tiling(shape: AttentionShape, dtype: torch.dtype, gpu: GPU) -> Tiling:
    if shape.head_size > 128:
        return tiling_of_large_heads(shape, *_large_head_tiles(shape.head_size, dtype, gpu), gpu)
    group, each, wave = shape.heads // shape.kv_heads, gpu.processors / shape.kv_heads, 0.0
    if dtype == torch.float32:
        wide, narrow = TileShape(32, 32, 4, 1), TileShape(16, 32, 4, 1)
    elif gpu.hopper:
        wide, wave = TileShape(128, 128, 8, 5), each
        # Without GQA a decode is bound by memory, which suits more and smaller programs.
        narrow = TileShape(64, 32, 4, 7) if group == 1 else TileShape(64, 64, 4, 5)
    else:  # within the 99 KiB of shared memory that consumer cards have
        wide, narrow = TileShape(128, 32, 4, 3), TileShape(32 if group == 1 else 64, 64, 4, 3)
    parts = max(int(2 * each), 2)
    return Tiling(group, wide, narrow, parts, wave, shape.window, few=int(each / 2), many_keys=4096)


def _large_head_tiles(head_size: int, dtype: torch.dtype, gpu: GPU) -> tuple[TileShape, TileShape]:
    """The wide and the narrow tile. A warp's registers hold the sums of 16 rows and at most 256 columns."""
    if dtype == torch.float32:
        return (TileShape(16, 16, 8, 1),) * 2
    if not gpu.hopper:
        return (TileShape(64, 32, 4, 3) if head_size == 256 else TileShape(32, 16, 4, 3),) * 2
    if head_size == 256:
        return TileShape(128, 64, 8, 3), TileShape(64, 32, 4, 7)
    return TileShape(64, 32, 8, 3), TileShape(64, 32, 4, 5, 2)


def tiling_of_large_heads(shape: AttentionShape, wide: TileShape, narrow: TileShape, gpu: GPU) -> Tiling:
    """One such tile takes a whole multiprocessor's shared memory."""
    each = gpu.processors // shape.kv_heads
    parts, few = max(each // narrow.slices, 2), each // wide.slices // 2
    return Tiling(shape.heads // shape.kv_heads, wide, narrow, parts, window=shape.window, few=few)


class TiledAttention(PlainAttention):
    """Launches a layer's wide tiles, narrow tiles and merges, and holds the split tiles' partial results."""

    def __init__(self, shape: AttentionShape, tiling: Tiling, gpu: GPU, device: torch.device) -> None:
        super().__init__(shape)
        self.tiling = replace(tiling, processors=gpu.processors, kv_heads=shape.kv_heads)
        self._gpu = gpu
        self._scale = math.log2(math.e) * (shape.head_size**-0.5 if shape.scale is None else shape.scale)
        part_rows = tiling.parts * shape.kv_heads * tiling.narrow.rows
        self._part_outputs = torch.empty(part_rows, shape.head_size, dtype=torch.float32, device=device)
        self._part_weights = torch.empty(part_rows, dtype=torch.float32, device=device)

    def table_size(self, rows: int, spans: int) -> int:
        return self.tiling.table_size(rows, spans)

    def fill_table(self, spans: Sequence[Span], rows: int, table: npt.NDArray[np.int32]) -> None:
        self.tiling.fill_table(spans, rows, table)

    def run(self, queries: Tensor, work: AttentionWork, kv: PagedKV, layer: int, out: Tensor) -> None:
        tiling, rows, early = self.tiling, len(queries), self._gpu.native_hopper
        kv_heads, page_size, head_size = kv.pool.shape[3:]
        merges, wide, narrow = (work.tiles[offset:] for offset in tiling.offsets(rows))
        fits_gluon = kv.pool.itemsize == 2 and page_size >= tiling.wide.keys and head_size in (128, 256)
        has_wide = tiling.most_wide(rows) > 0 and work.ranges is None
        gluon = early and self._gpu.has_gluon and fits_gluon and has_wide and not tiling.in_order
        if gluon:
            self._attend_on_hopper(queries, wide, work.limits, kv, layer, out)
        elif has_wide:
            programs = rows * tiling.group // tiling.wide.rows + 4
            self._attend(queries, wide, work, programs, kv, layer, out, narrow=False)
        # With the usual block length each tile gets a program, so the GPU balances them. Otherwise they loop.
        usual_tiles = rows // USUAL_BLOCK * triton.cdiv(USUAL_BLOCK * tiling.group, tiling.narrow.rows)
        programs = min(max(usual_tiles, tiling.parts), 8 * tiling.parts) if head_size <= 128 else tiling.parts
        self._attend(queries, narrow, work, programs, kv, layer, out, narrow=True, beside=gluon)
        if tiling.in_order:
            return
        programs = min(triton.cdiv(rows * tiling.group, tiling.narrow.rows), tiling.parts // 2)
        merged_rows = 4 if head_size <= 256 else 2
        kernel.merge[programs, kv_heads, tiling.narrow.rows // merged_rows](
            out, merges, self._part_outputs, self._part_weights,
            kv_heads, tiling.group, head_size, tiling.narrow.rows, min(USUAL_PARTS, tiling.parts),
            merged_rows, early, launch_pdl=early,
        )  # fmt: skip

    def _attend(
        self,
        queries: Tensor,
        tiles: Tensor,
        work: AttentionWork,
        programs: int,
        kv: PagedKV,
        layer: int,
        out: Tensor,
        narrow: bool,
        beside: bool = False,
    ) -> None:
        kv_heads, page_size, head_size = kv.pool.shape[3:]
        shape = self.tiling.narrow if narrow else self.tiling.wide
        tma = self._gpu.hopper and page_size >= shape.keys and queries.itemsize == 2
        early, values = self._gpu.native_hopper, head_size // shape.slices
        pool: Any = kv.pool.view(-1, head_size)
        sliced = pool if shape.slices > 1 else None
        gathered = pool if self.tiling.in_order and work.ranges is not None else None
        if tma:
            sliced = None if sliced is None else TensorDescriptor.from_tensor(pool, [shape.keys, values])
            pool = TensorDescriptor.from_tensor(pool, [shape.keys, head_size])
        kernel.attend[programs, kv_heads, shape.slices](
            queries, queries.stride(0), out, pool, sliced, gathered, *_first_rows(kv, layer), kv.page_table,
            tiles, work.limits, work.ranges, self._part_outputs, self._part_weights, self._scale,
            kv.page_table.shape[1], kv_heads, self.tiling.group, head_size, page_size, shape.rows, shape.keys,
            values, self.shape.window > 0, tma, narrow and not self.tiling.in_order, beside, early,
            self.tiling.in_order,
            num_warps=shape.warps, num_stages=shape.stages, enable_fp_fusion=True, launch_pdl=early,
        )  # fmt: skip

    def _attend_on_hopper(
        self, queries: Tensor, tiles: Tensor, limits: Tensor | None, kv: PagedKV, layer: int, out: Tensor
    ) -> None:
        from sangam.kernels.attention import hopper_kernel

        kv_heads, page_size, head_size = kv.pool.shape[3:]
        pool = hopper_kernel.describe_pool(kv.pool.view(-1, head_size), self.tiling.wide.keys)
        hopper_kernel.attend_wide[self._gpu.processors,](
            queries, queries.stride(0), out, pool, *_first_rows(kv, layer), kv.page_table, tiles,
            tiles if limits is None else limits, self._scale, kv.page_table.shape[1],
            kv_heads, self.tiling.group, page_size, _RING_SLOTS, limits is not None,
            num_warps=4, maxnreg=168,  # registers for each of its 384 threads
            enable_fp_fusion=True, launch_pdl=True,
        )  # fmt: skip


def _first_rows(kv: PagedKV, layer: int) -> tuple[int, int]:
    """Where the layer's keys and its values begin, counting the pool in rows of one head."""
    rows = math.prod(kv.pool.shape[2:5])
    return 2 * layer * rows, (2 * layer + 1) * rows
