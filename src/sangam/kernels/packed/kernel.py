"""A GEMM that unpacks its weights in registers. `matrix.py` describes their layout.

It computes the transpose of each tile, with the weights on the left: Hopper's tensor cores take that
operand from registers, and then need only 16 rows of activations.
"""

import triton
import triton.language as tl

from sangam.kernels.dependent_launch import await_inputs
from sangam.kernels.experts.tables import TILE_RECORD
from sangam.kernels.matmul.kernel import activate

_RECORD = tl.constexpr(TILE_RECORD)


@triton.jit
def _word(VALUE: tl.constexpr) -> tl.tensor:
    """A scalar, which suits tensors of any layout."""
    return tl.cast(VALUE, tl.uint16)


@triton.jit
def _move(
    words: tl.tensor, RIGHT: tl.constexpr, MASK: tl.constexpr, into: tl.tensor, NATIVE: tl.constexpr
) -> tl.tensor:
    """`words >> RIGHT & MASK | into` for uint16, where a negative shift goes left."""
    if NATIVE:  # on two words at once, which the compiler does not find
        return tl.inline_asm_elementwise(
            "{ .reg .b32 moved; shf.r.wrap.b32 moved, $1, $1, $2; lop3.b32 $0, moved, $3, $4, 0xEA; }",
            "=r,r,r,r,r",
            [words, _word(RIGHT % 32), _word(MASK), into],
            tl.uint16,
            is_pure=True,
            pack=2,
        )
    else:
        return (words >> RIGHT if RIGHT >= 0 else words << -RIGHT) & MASK | into


@triton.jit
def _decode(
    words: tl.tensor,
    zeros: tl.tensor,
    AT: tl.constexpr,
    KIND: tl.constexpr,
    HALF: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """The exact values of the codes at bit AT. Their bits are moved into a float, as converting is slow."""
    MANTISSA: tl.constexpr = HALF.fp_mantissa_width
    BIAS: tl.constexpr = HALF.exponent_bias
    if KIND == "int4" or KIND == "int8":
        ones = _word((BIAS + MANTISSA) << MANTISSA)  # its last bit is worth 1
        low_zeros = (zeros if KIND == "int4" else zeros & 15) | ones
        values = _move(words, AT, 15, ones, NATIVE).to(HALF, bitcast=True) - low_zeros.to(HALF, bitcast=True)
        if KIND == "int8":  # by halves, since bfloat16 has only 7 bits to move them into
            sixteens = ones + (4 << MANTISSA)
            high = _move(words, AT + 4, 15, sixteens, NATIVE).to(HALF, bitcast=True)
            values += high - (zeros >> 4 | sixteens).to(HALF, bitcast=True)
        return values
    else:
        SIGN: tl.constexpr = 3 if KIND == "fp4" else 7
        LEFT: tl.constexpr = MANTISSA - (1 if KIND == "fp4" else 3)
        sign = _move(words, AT + SIGN - 15, 0x8000, _word(0), NATIVE)
        bits = _move(words, AT - LEFT, (2**SIGN - 1) << LEFT, sign, NATIVE)
        rebias = _word((2 * BIAS - (1 if KIND == "fp4" else 7)) << MANTISSA)
        return bits.to(HALF, bitcast=True) * rebias.to(HALF, bitcast=True)


@triton.jit
def load_groups(
    scales: tl.tensor, zeros: tl.tensor, at: tl.tensor, KIND: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The zero points at these offsets, and the scales if the matrix has any."""
    zero = _word(8 if KIND == "int4" else 128) if zeros is None else tl.load(zeros + at).to(tl.uint16)
    if scales is None:
        return (zero,)
    else:
        return zero, tl.load(scales + at)


@triton.jit
def dequantize(
    words: tl.tensor,
    groups: tl.tuple,
    FIELD: tl.constexpr,
    KIND: tl.constexpr,
    DTYPE: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """One run's weights, without their rows' scales. `groups` is from `load_groups`."""
    BITS: tl.constexpr = 4 if KIND == "int4" or KIND == "fp4" else 8
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    SCALING: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float32
    weights = _decode(words, groups[0], FIELD * BITS, KIND, HALF, NATIVE)
    if len(groups) > 1:
        scale = groups[1]
        if scale.dtype == tl.uint8:
            scale = _decode(scale.to(tl.uint16), None, 0, "fp8", HALF, False)
        weights = weights.to(SCALING) * scale.to(SCALING)
    return weights


@triton.jit
def finish(product: tl.tensor, bias: tl.tensor, columns: tl.tensor, MODE: tl.constexpr) -> tl.tensor:
    """A tile of [rows, columns] with its bias and its activation."""
    if bias is not None:
        product += tl.load(bias + columns).to(tl.float32)[None, :]
    if MODE == "silu" or MODE == "gelu":
        product = activate(product, MODE)
    return product


@triton.jit
def unpack(
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    group_of: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    COLUMNS: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Write one chunk of COLUMNS outputs to `out`, a dense [WIDTH, DEPTH]."""
    FIELDS: tl.constexpr = 4 if KIND == "int4" or KIND == "fp4" else 2
    chunk, offsets = tl.program_id(0), tl.arange(0, RUN)[None, :]
    columns = tl.minimum(tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), WIDTH - 1)[:, None]
    packed = tl.load(words + (chunk * WIDTH + columns) * RUN + offsets).to(tl.uint16, bitcast=True)
    row_scale = tl.load(row_scales + columns)
    for field in tl.static_range(FIELDS):
        depth = (chunk * FIELDS + field) * RUN
        groups = depth // GROUP if group_of is None else tl.load(group_of + depth + offsets)
        entries = load_groups(scales, zeros, groups * WIDTH + columns, KIND)
        weights = dequantize(packed, entries, field, KIND, out.dtype.element_ty, NATIVE) * row_scale
        tl.store(out + columns * DEPTH + depth + offsets, weights, depth + offsets < DEPTH)


@triton.jit(do_not_specialize=["height"])
def multiply(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    group_of: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    MODE: tl.constexpr,
    NATIVE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """[height, DEPTH] times the transpose of [WIDTH, DEPTH].

    With `tiles` the weights are a stack of experts', and rows are read and written as `multiply_by_expert`
    does. With SPLITS, so many programs share a tile's depth, and the last to finish adds up their parts.
    """
    await_inputs(EARLY)
    BITS: tl.constexpr = 4 if KIND == "int4" or KIND == "fp4" else 8
    CHUNK: tl.constexpr = RUN * 16 // BITS
    CHUNKS: tl.constexpr = (DEPTH + CHUNK - 1) // CHUNK
    COLUMN_TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    GATED: tl.constexpr = MODE == "silu" or MODE == "gelu"
    work = tl.program_id(0)
    if tiles is None:  # programs that run together share weights, through the L2 cache
        row_tiles = tl.cdiv(height, ROWS)
        first, end, first_column, matrix = work % row_tiles * ROWS, height, work // row_tiles * COLUMNS, 0
    else:
        record, first_column = tiles + work // COLUMN_TILES * _RECORD, work % COLUMN_TILES * COLUMNS
        matrix, first, end = tl.load(record).to(tl.int64), tl.load(record + 1), tl.load(record + 2)
    if first >= end:
        return
    places = first + tl.arange(0, ROWS)
    real, sources = places < end, tl.minimum(places, end - 1)
    if tiles is not None and GATED:
        sources = tl.load(order + sources) % height
    if tiles is not None and not GATED:
        places = tl.load(order + sources)

    columns, offsets = first_column + tl.arange(0, COLUMNS), tl.arange(0, RUN)
    if WIDTH % COLUMNS:
        columns = tl.minimum(columns, WIDTH - 1)
    words += matrix * (CHUNKS * WIDTH * RUN) + columns[:, None] * RUN + offsets[None, :]
    x += sources.to(tl.int64)[None, :] * DEPTH + offsets[:, None]
    start, stop = tl.program_id(1) * CHUNKS // SPLITS, (tl.program_id(1) + 1) * CHUNKS // SPLITS
    product = tl.zeros((COLUMNS, ROWS), tl.float32)
    for chunk in range(start, stop):
        packed = tl.load(words + chunk * (WIDTH * RUN)).to(tl.uint16, bitcast=True)
        for field in tl.static_range(16 // BITS):
            depth = chunk * CHUNK + field * RUN
            if group_of is None:  # written so that the runs of one group share a load
                groups = chunk * CHUNK // GROUP + field * RUN // GROUP
            else:
                groups = tl.load(group_of + matrix * (CHUNKS * CHUNK) + depth + offsets)[None, :]
            entries = load_groups(scales, zeros, (matrix * GROUPS + groups) * WIDTH + columns[:, None], KIND)
            weights = dequantize(packed, entries, field, KIND, x.dtype.element_ty, NATIVE)
            if DEPTH % CHUNK:
                rows = tl.load(x + depth, depth + offsets[:, None] < DEPTH, 0.0)
            else:
                rows = tl.load(x + depth)
            product = tl.dot(weights.to(x.dtype.element_ty), rows, product, input_precision="ieee")

    if SPLITS > 1:
        cells = tl.arange(0, COLUMNS)[:, None] * ROWS + tl.arange(0, ROWS)[None, :]
        partials += work * (SPLITS * COLUMNS * ROWS) + cells
        tl.store(partials + tl.program_id(1) * (COLUMNS * ROWS), product)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + work, 1) < SPLITS - 1:
            return
        tl.store(arrivals + work, 0)
        product = tl.zeros((COLUMNS, ROWS), tl.float32)
        for split in tl.static_range(SPLITS):  # in a fixed order, so that the result is the same every time
            product += tl.load(partials + split * (COLUMNS * ROWS), cache_modifier=".cg")

    product *= tl.load(row_scales + matrix * WIDTH + columns)[:, None]
    result = finish(product.T, bias, columns, MODE)
    SHRINK: tl.constexpr = 2 if GATED else 1
    written = first_column // SHRINK + tl.arange(0, COLUMNS // SHRINK)[None, :]
    targets = out + places.to(tl.int64)[:, None] * (WIDTH // SHRINK) + written
    inside = real[:, None] & (written < WIDTH // SHRINK)
    if MODE == "add":
        result += tl.load(targets, inside, 0.0).to(tl.float32)
    tl.store(targets, result.to(out.dtype.element_ty), inside)
