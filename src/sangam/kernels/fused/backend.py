"""Launches the Triton kernels, with tile shapes that suit the GPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from sangam.kernels.fused import attention, rowwise, sampling
from sangam.kernels.fused.tiling import MAX_PARTS, TileShape, Tiling
from sangam.kernels.reference import Kernels
from sangam.kernels.tables import AttentionWork, Candidates, PagedKV, Span

_VOCAB_CHUNK = 4096
_MERGE_SLICE = 4
_COPY_BLOCK = 8192


def choose_tiling(heads: int, kv_heads: int, dtype: torch.dtype, hopper: bool, processors: int) -> Tiling:
    group = heads // kv_heads
    if dtype == torch.float32:
        wide, narrow = TileShape(32, 32, 4, 1), TileShape(16, 32, 4, 1)
    elif hopper:
        wide, narrow = TileShape(128, 128, 8, 3), TileShape(64, 64, 4, 3)
    else:  # within the 99 KiB of shared memory that consumer cards have
        wide, narrow = TileShape(128, 32, 4, 3), TileShape(32 if group == 1 else 64, 64, 4, 2)
    return Tiling(group, wide, narrow, parts=max(2 * processors // kv_heads, 2))


def copy_pages_at(
    address: int, source_size: int, source_pages: Tensor, target: Tensor, target_pages: Tensor
) -> None:
    """`copy_pages` from a pool of `source_size` pages that is known only by its address."""
    elements = math.prod(target.shape[3:])
    rowwise.copy_pages[len(target_pages), 2 * len(target), triton.cdiv(elements, _COPY_BLOCK)](
        address, source_size, source_pages, target, target.shape[2], target_pages, elements, _COPY_BLOCK
    )


class FusedKernels(Kernels):
    capturable = True

    def __init__(
        self, tiling: Tiling, kv_heads: int, head_size: int, tma: bool, device: torch.device
    ) -> None:
        self._tiling = tiling
        self._tma = tma
        part_rows = tiling.parts * kv_heads * tiling.narrow.rows
        self._part_outputs = torch.empty(part_rows, head_size, dtype=torch.float32, device=device)
        self._part_weights = torch.empty(part_rows, dtype=torch.float32, device=device)

    def embed(self, tokens: Tensor, index: Tensor, embedding: Tensor, mask_id: int, out: Tensor) -> None:
        rows, width = out.shape
        rowwise.embed[rows,](tokens, index, embedding, out, mask_id, width, triton.next_power_of_2(width))

    def gather(self, source: Tensor, rows: Tensor, out: Tensor) -> None:
        count, width = out.shape
        rowwise.gather[count,](source, source.stride(0), rows, out, width, triton.next_power_of_2(width))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        rows, width = x.shape
        rowwise.rms_norm[rows,](x, weight, out, eps, width, triton.next_power_of_2(width), num_warps=8)

    def swiglu(self, gate_up: Tensor, out: Tensor) -> None:
        rows, width = out.shape
        rowwise.swiglu[rows, triton.cdiv(width, 1024)](gate_up, out, width, 1024)

    def rope_and_store(
        self, qkv: Tensor, positions: Tensor, kv_rows: Tensor, cos_sin: Tensor, kv: PagedKV, layer: int
    ) -> None:
        kv_heads, page_size, head_size = kv.pool.shape[3:]
        all_heads = qkv.shape[1] // head_size
        keys, values = kv.pool[layer]
        rowwise.rope_and_store[len(qkv), triton.cdiv(all_heads, 16)](
            qkv, positions, kv_rows, cos_sin, keys, values,
            all_heads - 2 * kv_heads, kv_heads, head_size, page_size, 16,
        )  # fmt: skip

    def copy_pages(self, source: Tensor, source_pages: Tensor, target: Tensor, target_pages: Tensor) -> None:
        copy_pages_at(source.data_ptr(), source.shape[2], source_pages, target, target_pages)

    def attention_table_size(self, rows: int, spans: int) -> int:
        return self._tiling.table_size(rows, spans)

    def plan_attention(self, spans: Sequence[Span], rows: int, table: npt.NDArray[np.int32]) -> None:
        self._tiling.plan(spans, rows, table)

    def attention(self, queries: Tensor, work: AttentionWork, kv: PagedKV, layer: int, out: Tensor) -> None:
        tiling, rows = self._tiling, len(queries)
        kv_heads, _, head_size = kv.pool.shape[3:]
        merges, wide, narrow = (work.tiles[offset:] for offset in tiling.offsets(rows))
        if tiling.most_wide(rows):
            programs = rows * tiling.group // tiling.wide.rows + 4
            self._attend(queries, wide, programs, tiling.wide, kv, layer, out, splits=False)
        programs = max(tiling.parts, min(rows * tiling.group // 32, 8 * tiling.parts))
        self._attend(queries, narrow, programs, tiling.narrow, kv, layer, out, splits=True)
        programs = min(triton.cdiv(rows * tiling.group, tiling.narrow.rows), tiling.parts // 2)
        attention.merge[programs, kv_heads, tiling.narrow.rows // _MERGE_SLICE](
            out, merges, self._part_outputs, self._part_weights,
            kv_heads, tiling.group, head_size, tiling.narrow.rows, MAX_PARTS, _MERGE_SLICE,
        )  # fmt: skip

    def _attend(
        self,
        queries: Tensor,
        tiles: Tensor,
        programs: int,
        shape: TileShape,
        kv: PagedKV,
        layer: int,
        out: Tensor,
        splits: bool,
    ) -> None:
        _, _, pages, kv_heads, page_size, head_size = kv.pool.shape
        tma = self._tma and page_size >= shape.keys
        pool: Any = kv.pool.view(-1, head_size)
        if tma:
            pool = TensorDescriptor.from_tensor(pool, [shape.keys, head_size])
        layer_rows = pages * kv_heads * page_size
        attention.attend[programs, kv_heads](
            queries, queries.stride(0), out, pool, 2 * layer * layer_rows, (2 * layer + 1) * layer_rows,
            kv.page_table, tiles, self._part_outputs, self._part_weights,
            math.log2(math.e) / math.sqrt(head_size), kv.page_table.shape[1],
            kv_heads, self._tiling.group, head_size, page_size, shape.rows, shape.keys, tma, splits,
            num_warps=shape.warps, num_stages=shape.stages, enable_fp_fusion=True,
        )  # fmt: skip

    def choose(
        self,
        logits: Tensor,
        candidates: Candidates,
        mask_id: int,
        token_limit: int,
        choice: Tensor,
        confidence: Tensor,
    ) -> None:
        rows, vocab = logits.shape
        chunk = min(_VOCAB_CHUNK, triton.next_power_of_2(vocab))
        chunks = triton.cdiv(vocab, chunk)
        summaries = torch.empty(rows, chunks, 8, dtype=torch.float32, device=logits.device)
        sampling.scan[rows, chunks](
            logits, candidates.position, candidates.pass_index, candidates.counts, candidates.rules,
            summaries, vocab, mask_id, token_limit, chunk,
        )  # fmt: skip
        sampling.choose[rows,](
            logits, summaries, candidates.pass_index, candidates.counts, choice, confidence,
            vocab, chunks, triton.next_power_of_2(chunks), num_warps=1,
        )  # fmt: skip

    def commit(
        self, tokens: Tensor, candidates: Candidates, choice: Tensor, confidence: Tensor, out: Tensor
    ) -> None:
        sampling.commit[len(candidates.counts),](
            tokens, candidates.token_index, candidates.counts, candidates.rules, choice, confidence, out, 32
        )
