"""A persistent GEMM, with optional FP8 scales, a bias, and an activation or a residual sum after it."""

import math

import triton
import triton.language as tl

from sangam.kernels.dependent_launch import await_inputs

_MOST_BAND_TILES = tl.constexpr(24)  # a band's rows stay in the L2 cache while the weights go by
_GELU_LINEAR = tl.constexpr(math.sqrt(8 / math.pi))
_GELU_CUBIC = tl.constexpr(0.044715 * math.sqrt(8 / math.pi))


@triton.jit
def activate(gate_up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`activation(gate) * up` of a tile in which their columns alternate."""
    gate, up = tl.split(gate_up.reshape(gate_up.shape[0], gate_up.shape[1] // 2, 2))
    # Both are the gate times a sigmoid, since (1 + tanh(y)) / 2 = sigmoid(2 * y).
    logit = gate if ACTIVATION == "silu" else gate * (_GELU_LINEAR + _GELU_CUBIC * gate * gate)
    return tl.fdiv(gate * up, 1 + tl.exp(-logit))


@triton.jit
def activate_rows(
    gate_up: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    pairs, columns = 2 * first + tl.arange(0, 2 * BLOCK)[None, :], first + tl.arange(0, BLOCK)[None, :]
    both = tl.load(gate_up + row * 2 * WIDTH + pairs, pairs < 2 * WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, activate(both, ACTIVATION), columns < WIDTH)


@triton.jit
def _finish(
    product: tl.tensor,
    out: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    width: tl.tensor,
    MODE: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    columns = first_column + tl.arange(0, product.shape[1])
    if column_scales is not None:
        product = (
            product * row_scales[:, None] * tl.load(column_scales + columns, columns < width, 0.0)[None, :]
        )
    if bias is not None:
        product += tl.load(bias + columns, columns < width, 0.0).to(tl.float32)[None, :]
    if MODE == "silu" or MODE == "gelu":
        out.store([first_row, first_column // 2], activate(product, MODE).to(out.dtype))
    elif MODE == "add" and HOPPER:
        out.atomic_add([first_row, first_column], product.to(out.dtype))  # the copy engine does the sum
    elif MODE == "add":
        out.store([first_row, first_column], (product + out.load([first_row, first_column])).to(out.dtype))
    else:
        out.store([first_row, first_column], product.to(out.dtype))


@triton.jit(do_not_specialize=["height"])
def project(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    MODE: tl.constexpr,
    HALVES: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    """[height, depth] times the transpose of [width, depth]. The first three are tensor descriptors.

    With HALVES a tile is written in two parts, which leaves shared memory for one more stage.
    """
    await_inputs(HOPPER)
    row_tiles, column_tiles = tl.cdiv(height, ROWS), tl.cdiv(width, COLUMNS)
    # Each band of row tiles reads all the weights, so a thin last one would wait for memory.
    per_band = tl.cdiv(row_tiles, tl.cdiv(row_tiles, _MOST_BAND_TILES))
    band_size = column_tiles * per_band
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        band = tile // band_size * per_band
        in_band = tile % band_size
        band_tiles = tl.minimum(row_tiles - band, per_band)
        row, column = (band + in_band % band_tiles) * ROWS, in_band // band_tiles * COLUMNS
        product = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(tl.cdiv(depth, DEPTH)):
            product = tl.dot(x.load([row, step * DEPTH]), weight.load([column, step * DEPTH]).T, product)

        row_scales = None
        if x_scales is not None:
            rows = row + tl.arange(0, ROWS)
            row_scales = tl.load(x_scales + rows, rows < height, 0.0)
        if HALVES:
            left, right = tl.split(product.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1))
            _finish(left, out, row_scales, weight_scales, bias, row, column, width, MODE, HOPPER)
            _finish(
                right, out, row_scales, weight_scales, bias, row, column + COLUMNS // 2, width, MODE, HOPPER
            )
        else:
            _finish(product, out, row_scales, weight_scales, bias, row, column, width, MODE, HOPPER)


@triton.jit(do_not_specialize=["height"])
def project_strided(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
    DEPTH_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    MODE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`project` for any dtype, widths and strides of the weights. The grid is (row tiles, column tiles)."""
    await_inputs(EARLY)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    across, down = tl.arange(0, STEP)[None, :], tl.arange(0, STEP)[:, None]
    x += rows * DEPTH + across
    weight += columns * COLUMN_STRIDE + down * DEPTH_STRIDE
    product = tl.zeros((ROWS, COLUMNS), tl.float32)
    for depth in range(0, DEPTH, STEP):
        left = tl.load(x, (rows < height) & (depth + across < DEPTH), 0.0)
        right = tl.load(weight, (columns < WIDTH) & (depth + down < DEPTH), 0.0)
        product = tl.dot(left, right, product, input_precision="ieee")
        x += STEP
        weight += STEP * DEPTH_STRIDE
    if bias is not None:
        product += tl.load(bias + columns, columns < WIDTH, 0.0).to(tl.float32)
    SHRINK: tl.constexpr = 2 if MODE == "silu" or MODE == "gelu" else 1
    if SHRINK == 2:
        product = activate(product, MODE)
    written = tl.program_id(1) * (COLUMNS // SHRINK) + tl.arange(0, COLUMNS // SHRINK)[None, :]
    out += rows * (WIDTH // SHRINK) + written
    inside = (rows < height) & (written < WIDTH // SHRINK)
    if MODE == "add":
        product += tl.load(out, inside, 0.0).to(tl.float32)
    tl.store(out, product, inside)
