"""DiffusionGemma's row-wise Triton kernels. Weights are loaded while the previous kernel is still running."""

import triton
import triton.language as tl

from sangam.kernels.dependent_launch import await_inputs
from sangam.kernels.rowwise.kernel import store_row


@triton.jit
def _load(row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    return tl.load(row + columns, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _unit(x: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    return x * (1 / tl.sqrt(tl.sum(x * x) / WIDTH + EPS))


@triton.jit
def _keep(total: tl.tensor, hidden: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """Store the program's new hidden state, and return it normed."""
    rounded = total.to(hidden.dtype.element_ty)
    store_row(rounded, hidden, None, WIDTH)
    return _unit(rounded.to(tl.float32), WIDTH, EPS)


@triton.jit
def add_signal(
    hidden: tl.tensor,
    signal: tl.tensor,
    is_open: tl.tensor,
    SCALE: tl.constexpr,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    await_inputs(EARLY)
    values = _load(hidden + start, WIDTH, BLOCK) * SCALE
    if tl.load(is_open + tl.program_id(0)) > 0:
        values = _unit(values + _load(signal + start, WIDTH, BLOCK), WIDTH, EPS)
    store_row(values, hidden, None, WIDTH)


@triton.jit
def add_attention(
    hidden: tl.tensor,
    attention: tl.tensor,
    attention_gain: tl.tensor,
    dense_gain: tl.tensor,
    dense_input: tl.tensor,
    dense_scales: tl.tensor,
    expert_gain: tl.tensor,
    expert_input: tl.tensor,
    expert_scales: tl.tensor,
    router_gain: tl.tensor,
    router_input: tl.tensor,
    ROUTER_FACTOR: tl.constexpr,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    gain, for_router = _load(attention_gain, WIDTH, BLOCK), _load(router_gain, WIDTH, BLOCK) * ROUTER_FACTOR
    for_dense, for_experts = _load(dense_gain, WIDTH, BLOCK), _load(expert_gain, WIDTH, BLOCK)
    await_inputs(EARLY)
    residual, branch = _load(hidden + start, WIDTH, BLOCK), _load(attention + start, WIDTH, BLOCK)
    unit = _keep(residual + _unit(branch, WIDTH, EPS) * gain, hidden, WIDTH, EPS)
    store_row(unit * for_router, router_input, None, WIDTH)
    store_row(unit * for_experts, expert_input, expert_scales, WIDTH)
    store_row(unit * for_dense, dense_input, dense_scales, WIDTH)


@triton.jit
def add_mlps(
    hidden: tl.tensor,
    dense: tl.tensor,
    dense_gain: tl.tensor,
    experts: tl.tensor,
    expert_gain: tl.tensor,
    sum_gain: tl.tensor,
    scalars: tl.tensor,
    is_open: tl.tensor,
    out_gain: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * WIDTH
    of_dense, of_experts = _load(dense_gain, WIDTH, BLOCK), _load(expert_gain, WIDTH, BLOCK)
    of_sum, for_out = _load(sum_gain, WIDTH, BLOCK), _load(out_gain, WIDTH, BLOCK)
    mode = 1
    if is_open is not None:
        mode = tl.load(is_open + tl.program_id(0))
    scalar = tl.load(scalars + mode).to(tl.float32)
    await_inputs(EARLY)
    residual = _load(hidden + start, WIDTH, BLOCK)
    first, second = _load(dense + start, WIDTH, BLOCK), _load(experts + start, WIDTH, BLOCK)
    both = _unit(first, WIDTH, EPS) * of_dense + _unit(second, WIDTH, EPS) * of_experts
    unit = _keep((residual + _unit(both, WIDTH, EPS) * of_sum) * scalar, hidden, WIDTH, EPS)
    store_row(unit * for_out, out, out_scales, WIDTH)


@triton.jit
def _unit_heads(heads: tl.tensor, HEAD: tl.constexpr, EPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The two halves of some heads, normed. `heads` points to their low halves."""
    low, high = tl.load(heads).to(tl.float32), tl.load(heads + HEAD // 2).to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(low * low + high * high, 1)[:, None] / HEAD + EPS)
    return low * scale, high * scale


@triton.jit
def norm_heads_and_store(
    qkv: tl.tensor,
    positions: tl.tensor,
    kv_rows: tl.tensor,
    cos_sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    gains: tl.tensor,
    EPS: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    TURNING: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One program takes BLOCK_HEADS of a row's query heads, or as many key heads with their values."""
    HALF: tl.constexpr = HEAD // 2
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_HEADS
    head, dims = first + tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, HALF)[None, :]
    source = qkv + (row * ALL_HEADS + head) * HEAD + dims
    kv_row = tl.load(kv_rows + row).to(tl.int64)
    angles = cos_sin + tl.load(positions + row) * (2 * TURNING) + dims
    cos = tl.load(angles, dims < TURNING, 1.0).to(tl.float32)
    sin = tl.load(angles + TURNING, dims < TURNING, 0.0).to(tl.float32)
    gain = gains + tl.where(first < HEADS, 0, HEAD) + dims
    low_gain, high_gain = tl.load(gain).to(tl.float32), tl.load(gain + HALF).to(tl.float32)
    await_inputs(EARLY)
    unit_low, unit_high = _unit_heads(source, HEAD, EPS)
    low, high = unit_low * low_gain, unit_high * high_gain
    rotated_low, rotated_high = low * cos - high * sin, high * cos + low * sin
    if first < HEADS:
        tl.store(source, rotated_low)
        tl.store(source + HALF, rotated_high)
    elif kv_row >= 0:
        if ALL_HEADS > HEADS + KV_HEADS:
            unit_low, unit_high = _unit_heads(source + KV_HEADS * HEAD, HEAD, EPS)
        in_pool = ((kv_row // PAGE * KV_HEADS + head - HEADS) * PAGE + kv_row % PAGE) * HEAD + dims
        # As in the reference, a value that is not finite is stored as 0 and makes its key NaN.
        tl.store(keys + in_pool, rotated_low + 0 * unit_low)
        tl.store(keys + in_pool + HALF, rotated_high + 0 * unit_high)
        tl.store(values + in_pool, tl.where(tl.abs(unit_low) < float("inf"), unit_low, 0.0))
        tl.store(values + in_pool + HALF, tl.where(tl.abs(unit_high) < float("inf"), unit_high, 0.0))


@triton.jit(do_not_specialize_on_alignment=["rows"])
def scatter(
    source: tl.tensor, rows: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    target, columns = tl.load(rows + row).to(tl.int64), tl.arange(0, BLOCK)
    if target >= 0:
        tl.store(out + target * WIDTH + columns, _load(source + row * WIDTH, WIDTH, BLOCK), columns < WIDTH)
