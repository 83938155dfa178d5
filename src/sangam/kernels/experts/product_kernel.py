"""The two grouped GEMMs of a mixture: each tile of rows times the transpose of their expert's weights.

Where MODE is an activation, a product reads the step's rows and writes in sorted order. "down" reads that,
and writes a row for each pair. Weights are [experts, WIDTH, DEPTH]. In FP8 both sides have row scales.
"""

import triton
import triton.language as tl

from sangam.kernels.dependent_launch import await_inputs
from sangam.kernels.experts.tables import TILE_RECORD
from sangam.kernels.fp8 import FP8_MAX, SMALLEST_PEAK
from sangam.kernels.matmul.kernel import activate

_RECORD = tl.constexpr(TILE_RECORD)
_FP8_MAX = tl.constexpr(FP8_MAX)
_SMALLEST_PEAK = tl.constexpr(SMALLEST_PEAK)


@triton.jit(do_not_specialize=["height"])
def round_rows(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Quantize rows to FP8. A row of `out` may lie over its row of `x`, which is read whole first."""
    await_inputs(EARLY)
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    inside = (rows[:, None] < height) & (columns < WIDTH)
    values = tl.load(x + rows[:, None] * WIDTH + columns, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), _SMALLEST_PEAK) / _FP8_MAX
    tl.store(scales + rows, scale, rows < height)
    tl.store(out + rows[:, None] * STRIDE + columns, values * (1 / scale)[:, None], inside)


@triton.jit
def _locate(
    order: tl.tensor, places: tl.tensor, end: tl.tensor, height: tl.tensor, MODE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows that these places read, and those that they write."""
    pairs = tl.load(order + places, places < end, 0)
    if MODE == "down":
        return places, pairs
    else:
        return pairs % height, places


@triton.jit
def _finish(
    product: tl.tensor,
    out: tl.tensor,
    targets: tl.tensor,
    real: tl.tensor,
    row_scales: tl.tensor,
    weight_scales: tl.tensor,
    expert: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    if weight_scales is not None:
        columns = first_column + tl.arange(0, product.shape[1])
        column_scales = tl.load(weight_scales + expert * WIDTH + columns, columns < WIDTH, 0.0)
        product = product * row_scales[:, None] * column_scales[None, :]
    SHRINK: tl.constexpr = 1 if MODE == "down" else 2
    if MODE != "down":
        product = activate(product, MODE)
    written = first_column // SHRINK + tl.arange(0, product.shape[1])[None, :]
    out += targets.to(tl.int64)[:, None] * (WIDTH // SHRINK) + written
    tl.store(out, product.to(out.dtype.element_ty), real[:, None] & (written < WIDTH // SHRINK))


@triton.jit
def _multiply_tile(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    expert: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    first_column: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    TURNED: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    places = first + tl.arange(0, ROWS)
    real = places < end
    sources, targets = _locate(order, places, end, height, MODE)
    row_scales = None
    if x_scales is not None:
        row_scales = tl.load(x_scales + sources, real, 0.0)
    columns, depths = first_column + tl.arange(0, COLUMNS), tl.arange(0, STEP)[None, :]
    x += sources.to(tl.int64)[:, None] * STRIDE + depths
    weights += expert.to(tl.int64) * (WIDTH * DEPTH)
    weights += tl.minimum(columns, WIDTH - 1)[:, None] * DEPTH + depths
    product = tl.zeros((COLUMNS if TURNED else ROWS, ROWS if TURNED else COLUMNS), tl.float32)
    for depth in range(0, DEPTH, STEP):
        if DEPTH % STEP == 0:
            rows, matrix = tl.load(x, real[:, None], 0.0), tl.load(weights)
        else:
            inside = depth + depths < DEPTH
            rows, matrix = tl.load(x, real[:, None] & inside, 0.0), tl.load(weights, inside, 0.0)
        if TURNED:
            product = tl.dot(matrix, rows.T, product)
        else:
            product = tl.dot(rows, matrix.T, product, input_precision="ieee")
        x += STEP
        weights += STEP
    if TURNED:
        product = product.T
    _finish(product, out, targets, real, row_scales, weight_scales, expert, first_column, WIDTH, MODE)


@triton.jit(do_not_specialize=["height"])
def multiply_by_expert(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    tiles: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    TURNED: tl.constexpr,
    HALVED: tl.constexpr,
    MODE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program for each tile. Those that run together share an expert's weights, through the L2 cache."""
    await_inputs(EARLY)
    COLUMN_TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    record = tiles + tl.program_id(0) // COLUMN_TILES * _RECORD
    first_column = tl.program_id(0) % COLUMN_TILES * COLUMNS
    expert, first, end = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    if first >= end:
        return
    # The shapes are the whole tile, its upper half, and its left half.
    NARROW_END: tl.constexpr = COLUMN_TILES * COLUMNS - WIDTH >= COLUMNS // 2
    shape = 0
    if HALVED:
        shape = tl.where(first_column + COLUMNS // 2 >= WIDTH, 2, (end - first <= ROWS // 2).to(tl.int32))
    for SHAPE in tl.static_range(1 + HALVED * (1 + NARROW_END)):
        if shape == SHAPE:
            _multiply_tile(
                x, weights, out, order, x_scales, weight_scales, expert, first, end, first_column, height,
                WIDTH, DEPTH, STRIDE, ROWS >> (SHAPE % 2), COLUMNS >> (SHAPE // 2), STEP, TURNED, MODE,
            )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def pack_tiles(
    tiles: tl.tensor, packed: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    """Copy the non-empty tile records to `packed`, after a first record that holds their count."""
    await_inputs(EARLY)
    kept = 0
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        records = tiles + index * _RECORD
        filled = tl.load(records + 1, index < count, 0) < tl.load(records + 2, index < count, 0)
        targets = packed + (kept + tl.cumsum(filled.to(tl.int32), 0)) * _RECORD
        for field in tl.static_range(3):
            tl.store(targets + field, tl.load(records + field, filled), filled)
        kept += tl.sum(filled.to(tl.int32))
    tl.store(packed, kept)


@triton.jit(do_not_specialize=["height"])
def multiply_resident(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    packed: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    MODE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """For large tiles on Hopper. `weights` is a tensor descriptor, and for "down" so is `x`.

    Experts are shallow, so a tile is soon done. Programs stay resident, and their copies run ahead into
    the next tile.
    """
    await_inputs(EARLY)
    COLUMNS: tl.constexpr = weights.block_shape[0]
    STEP: tl.constexpr = weights.block_shape[1]
    COLUMN_TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    for work in tl.range(tl.program_id(0), tl.load(packed) * COLUMN_TILES, tl.num_programs(0), flatten=True):
        record, column = packed + (work // COLUMN_TILES + 1) * _RECORD, work % COLUMN_TILES * COLUMNS
        expert, first, end = tl.load(record), tl.load(record + 1), tl.load(record + 2)
        if MODE != "down":
            starts = _locate(order, first + tl.arange(0, ROWS), end, height, MODE)[0][:, None] * STRIDE
        product = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range((DEPTH + STEP - 1) // STEP):
            if MODE == "down":
                rows = x.load([first, step * STEP])
            else:
                depths = step * STEP + tl.arange(0, STEP)[None, :]
                rows = tl.load(x + starts + depths, depths < DEPTH, 0.0)
            product = tl.dot(rows, weights.load([expert * WIDTH + column, step * STEP]).T, product)
        places = first + tl.arange(0, ROWS)
        real = places < end
        sources, targets = _locate(order, places, end, height, MODE)
        row_scales = None
        if x_scales is not None:
            row_scales = tl.load(x_scales + sources, real, 0.0)
        # In halves, which leaves shared memory for one more stage.
        left, right = tl.split(product.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1))
        _finish(left, out, targets, real, row_scales, weight_scales, expert, column, WIDTH, MODE)
        column += COLUMNS // 2
        _finish(right, out, targets, real, row_scales, weight_scales, expert, column, WIDTH, MODE)
