"""The row-wise Triton kernels."""

import triton
import triton.language as tl

from sangam.kernels.dependent_launch import await_inputs
from sangam.kernels.fp8 import FP8_MAX, SMALLEST_PEAK

_FP8_MAX = tl.constexpr(FP8_MAX)
_SMALLEST_PEAK = tl.constexpr(SMALLEST_PEAK)


@triton.jit
def embed(
    tokens: tl.tensor,
    index: tl.tensor,
    embedding: tl.tensor,
    out: tl.tensor,
    MASK_ID: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens + tl.load(index + row))
    token = tl.where(token < 0, MASK_ID, token).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    tl.store(out + row * WIDTH + columns, tl.load(embedding + token * WIDTH + columns, inside), inside)


@triton.jit
def gather(
    source: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    values = tl.load(source + tl.load(rows + row).to(tl.int64) * stride + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def store_row(values: tl.tensor, out: tl.tensor, out_scales: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Store the program's row, scaled to fill FP8's range if there are `out_scales`."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, values.shape[0])
    if out_scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values)), _SMALLEST_PEAK) / _FP8_MAX
        tl.store(out_scales + row, scale)
        values = values * (1 / scale)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def scale_rows(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """RMSNorm if there is a `weight`, and then FP8 if there are `out_scales`."""
    start = tl.program_id(0).to(tl.int64) * WIDTH
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if weight is not None:
        gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    await_inputs(EARLY)
    values = tl.load(x + start + columns, inside, 0.0).to(tl.float32)
    if weight is not None:
        values = values * (1 / tl.sqrt(tl.sum(values * values) / WIDTH + eps)) * gain
    store_row(values, out, out_scales, WIDTH)


@triton.jit
def rope_and_store(
    qkv: tl.tensor,
    positions: tl.tensor,
    kv_rows: tl.tensor,
    cos_sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    gains: tl.tensor,
    query_scales: tl.tensor,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    ROTATED: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One program takes BLOCK_HEADS of a row's query heads and then key heads, each key with its value.

    It holds a head as pairs of a low and a high dimension. Those past ROTATED turn by an angle of 0.
    With `gains`, queries and keys are normed first.
    """
    HALF: tl.constexpr = HEAD // 2
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, HALF)[None, :]
    pairs, apart = dims, HALF
    if ROTATED < HEAD:
        turns = pairs < ROTATED // 2
        dims = tl.where(turns, pairs, pairs + ROTATED // 2)
        apart = tl.where(turns, ROTATED // 2, HALF - ROTATED // 2)
    is_query, exists = head < HEADS, head < HEADS + KV_HEADS
    is_key = exists & ~is_query
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD + dims
    kv_row = tl.load(kv_rows + row).to(tl.int64)
    angles = cos_sin + tl.load(positions + row) * ROTATED + pairs
    if ROTATED < HEAD:
        cos = tl.load(angles, turns, 1.0).to(tl.float32)
        sin = tl.load(angles + ROTATED // 2, turns, 0.0).to(tl.float32)
    else:
        cos = tl.load(angles).to(tl.float32)
        sin = tl.load(angles + HALF).to(tl.float32)
    if query_scales is not None:
        query_scale = tl.load(query_scales + tl.load(positions + row)).to(tl.float32)
        cos *= tl.where(is_query, query_scale, 1.0)
        sin *= tl.where(is_query, query_scale, 1.0)
    await_inputs(EARLY)
    low = tl.load(source, exists, 0.0).to(tl.float32)
    high = tl.load(source + apart, exists, 0.0).to(tl.float32)
    value_low = tl.load(source + KV_HEADS * HEAD, is_key, 0.0).to(tl.float32)
    value_high = tl.load(source + KV_HEADS * HEAD + apart, is_key, 0.0).to(tl.float32)
    if gains is not None:
        gain = gains + tl.where(is_query, 0, HEAD) + dims
        scale = 1 / tl.sqrt(tl.sum(low * low + high * high, 1)[:, None] / HEAD + EPS)
        low = low * scale * tl.load(gain).to(tl.float32)
        high = high * scale * tl.load(gain + apart).to(tl.float32)

    rotated_low = low * cos - high * sin
    rotated_high = high * cos + low * sin
    tl.store(source, rotated_low, is_query)
    tl.store(source + apart, rotated_high, is_query)

    in_pool = ((kv_row // PAGE * KV_HEADS + head - HEADS) * PAGE + kv_row % PAGE) * HEAD + dims
    stored = tl.where(is_key, kv_row, -1) >= 0
    # As in the reference, a value that is not finite is stored as 0 and makes its key NaN.
    tl.store(keys + in_pool, rotated_low + 0 * value_low, stored)
    tl.store(keys + in_pool + apart, rotated_high + 0 * value_high, stored)
    tl.store(values + in_pool, tl.where(tl.abs(value_low) < float("inf"), value_low, 0.0), stored)
    tl.store(values + in_pool + apart, tl.where(tl.abs(value_high) < float("inf"), value_high, 0.0), stored)


@triton.jit(
    do_not_specialize=["address", "source_size", "target_size"],
    do_not_specialize_on_alignment=["source_pages", "target_pages"],
)
def copy_pages(
    address: tl.int64,
    source_size: tl.tensor,
    source_pages: tl.tensor,
    target: tl.tensor,
    target_size: tl.tensor,
    target_pages: tl.tensor,
    ELEMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The grid is (pages, 2 * layers, blocks of a page)."""
    source = tl.multiple_of(address.to(tl.int64).to(target.dtype), 16)
    plane = tl.program_id(1).to(tl.int64)
    elements = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    source += (plane * source_size + tl.load(source_pages + tl.program_id(0))) * ELEMENTS
    target += (plane * target_size + tl.load(target_pages + tl.program_id(0))) * ELEMENTS
    tl.store(target + elements, tl.load(source + elements, elements < ELEMENTS), elements < ELEMENTS)
