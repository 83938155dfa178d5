"""Attention in plain PyTorch."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from sangam.kernels.attention.tables import AttentionShape, AttentionWork, PagedKV, Span
from sangam.kernels.matmul.reference import is_faster_widened

_MASK_SIZE = 1 << 24  # the most rows times keys in one call, which bounds the memory of long contexts
# Attention itself: from the queries, keys, values, any mask and any scale to the result.
Mix = Callable[[Tensor, Tensor, Tensor, Tensor | None, float | None], Tensor]


def attention_table_size(rows: int, spans: int) -> int:
    """How many integers `fill_attention_table` needs for at most so many rows and spans."""
    return 0


def fill_attention_table(spans: Sequence[Span], rows: int, table: npt.NDArray[np.int32]) -> None:
    """Fill the host's copy of `AttentionWork.tiles`. The reference reads the spans themselves."""


def attention(
    queries: Tensor,
    work: AttentionWork,
    kv: PagedKV,
    layer: int,
    out: Tensor,
    scale: float | None = None,
    window: int = 0,
    mix: Mix | None = None,
) -> None:
    """`queries` and `out` are [rows, heads * head_size]."""
    for span in work.spans:
        if span.rows == 0:
            continue
        rows = slice(span.first_row, span.first_row + span.rows)
        if work.ranges is not None and work.limits is not None:
            out[rows] = _attend_in_ranges(
                queries[rows], span, work.limits[rows], work.ranges[rows], kv, layer, mix or _mix
            )
            continue
        ends = [span.keys] * span.rows if work.limits is None else work.limits[rows].tolist()
        reach, size = span.reach(window), kv.page_size
        first_page = max(min(ends) - reach, 0) // size
        pages = kv.page_table[span.slot, first_page : math.ceil(span.keys / size)]
        cached = kv.pool[layer].transpose(1, 2).index_select(2, pages).flatten(2, 3)[:, None]
        firsts = [max(end - reach, 0) - first_page * size for end in ends]
        limits = [min(end, span.keys) - first_page * size for end in ends]
        at_once = max(_MASK_SIZE // cached.shape[3], 1)
        for start in range(0, span.rows, at_once):
            part = slice(start, start + at_once)
            seen = _seen_keys(cached, firsts[part], limits[part])
            out[rows][part] = (mix or _mix)(queries[rows][part], *seen, scale)


class PlainAttention:
    """The attention of one kind of layer. Its methods are those above, which `Kernels` has for one kind."""

    def __init__(self, shape: AttentionShape, mix: Mix | None = None) -> None:
        self.shape, self._mix = shape, mix

    def table_size(self, rows: int, spans: int) -> int:
        return attention_table_size(rows, spans)

    def fill_table(self, spans: Sequence[Span], rows: int, table: npt.NDArray[np.int32]) -> None:
        fill_attention_table(spans, rows, table)

    def run(self, queries: Tensor, work: AttentionWork, kv: PagedKV, layer: int, out: Tensor) -> None:
        attention(queries, work, kv, layer, out, self.shape.scale, self.shape.window, self._mix)


def _seen_keys(cached: Tensor, firsts: list[int], limits: list[int]) -> tuple[Tensor, Tensor, Tensor | None]:
    """The keys, values and mask by which each row sees what is `cached` from its first up to its limit."""
    begin, end = min(firsts), max(limits)
    key, value = cached[:, :, :, begin:end]
    seen = None
    if max(firsts) > begin or min(limits) < end:
        positions, (low, high) = np.arange(begin, end), np.array([firsts, limits])[..., None]
        seen = torch.from_numpy((low <= positions) & (positions < high)).to(key.device)
    return key, value, seen


def _attend_in_ranges(
    queries: Tensor, span: Span, limits: Tensor, ranges: Tensor, kv: PagedKV, layer: int, mix: Mix
) -> Tensor:
    """Only keys that some row sees are read, since the others may never have been written."""
    resume, first, end = ranges[:, :, None].unbind(1)
    at = torch.cat((torch.arange(span.keys), torch.arange(int(first.min()), int(end.max())))).to(
        limits.device
    )
    seen = (at < limits[:, None]) | ((resume <= at) & (at < span.keys)) | ((first <= at) & (at < end))
    at, seen = at[seen.any(0)], seen[:, seen.any(0)]
    cached = kv.pool[layer][:, kv.page_table[span.slot, at // kv.page_size], :, at % kv.page_size]
    key, value = cached.permute(1, 2, 0, 3)[:, None]
    return mix(queries, key, value, seen, None)


def _mix(queries: Tensor, key: Tensor, value: Tensor, seen: Tensor | None, scale: float | None) -> Tensor:
    query = queries.unflatten(1, (-1, key.shape[-1])).transpose(0, 1)[None]
    if is_faster_widened(queries):
        query, key, value = query.float(), key.float(), value.float()
    if math.isnan(key.sum(2).sum() + query.sum(2).sum()):  # in 16 bits, sums of columns are the fastest
        mixed = _attend_despite_nan(query, key, value, seen, scale)
    else:
        mixed = functional.scaled_dot_product_attention(query, key, value, seen, scale=scale, enable_gqa=True)
    return mixed[0].transpose(0, 1).flatten(1).to(queries.dtype)


def _attend_despite_nan(
    query: Tensor, key: Tensor, value: Tensor, seen: Tensor | None, scale: float | None
) -> Tensor:
    """Gives NaN in just the rows that have or see one, as the kernels do.

    PyTorch's attention spreads it to rows for which it is masked, and turns it into 0 among very few keys.
    """
    spoiled_keys = ~key.isfinite().all(-1).all(1)
    spoiled = (spoiled_keys if seen is None else spoiled_keys & seen).any(-1)
    spoiled = spoiled | ~query.isfinite().all(-1).all(1)[0]
    mixed = functional.scaled_dot_product_attention(
        query, key.nan_to_num(0, 0, 0), value, seen, scale=scale, enable_gqa=True
    )
    return mixed.masked_fill(spoiled[:, None], math.nan)
