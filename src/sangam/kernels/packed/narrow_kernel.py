"""The packed product for a few rows, in Gluon, whose time is that of reading the weights.

A warp loads its weights straight into the registers that the tensor cores read, some chunks ahead, and
never waits for another. The warps of a program share its columns, and take the chunks in turn.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from sangam.kernels.dependent_launch import await_inputs
from sangam.kernels.packed.kernel import dequantize, finish, load_groups


@gluon.jit
def _along(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """The indexes along one axis of a tensor that has three."""
    FIRST: gl.constexpr = 1 if AXIS == 0 else 0
    SECOND: gl.constexpr = 1 if AXIS == 2 else 2
    indexes = gl.arange(0, SIZE, gl.SliceLayout(FIRST, gl.SliceLayout(SECOND, LAYOUT)))
    return gl.expand_dims(gl.expand_dims(indexes, FIRST), SECOND)


@gluon.jit
def _load_weights(
    words: gl.tensor,
    scales: gl.tensor,
    zeros: gl.tensor,
    columns: gl.tensor,
    chunks: gl.tensor,
    SHAPE: gl.constexpr,
    KIND: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """The words of these chunks, and each run's zeros and scales. Past the end, those of the last chunk."""
    WIDTH: gl.constexpr = SHAPE[0]
    CHUNK: gl.constexpr = SHAPE[2]
    RUN: gl.constexpr = words.shape[2]
    chunks = gl.minimum(chunks, SHAPE[1] // CHUNK - 1)
    groups: gl.tuple = ()
    for first in gl.static_range(0, CHUNK, RUN):
        at = (chunks * (CHUNK // GROUP) if GROUP <= CHUNK else chunks // (GROUP // CHUNK)) + first // GROUP
        groups += (load_groups(scales, zeros, at * WIDTH + columns, KIND),)
    return gl.load(words + chunks * (WIDTH * RUN), cache_modifier=".cg").to(gl.uint16, bitcast=True), groups


@gluon.jit
def _load_inputs(x: gl.tensor, chunks: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """The inputs of each run of these chunks. Past the end, zeros."""
    CHUNK: gl.constexpr = SHAPE[2]
    runs: gl.tuple = ()
    for first in gl.static_range(0, CHUNK, x.shape[1]):
        runs += (gl.load(x + chunks * CHUNK + first, chunks < SHAPE[1] // CHUNK, 0.0),)
    return runs


@gluon.jit
def _accumulate(sums: gl.tensor, weights: gl.tuple, inputs: gl.tuple, KIND: gl.constexpr) -> gl.tensor:
    words, groups = weights
    for field in gl.static_range(len(inputs)):
        rows = inputs[field]
        run = dequantize(words, groups[field], field, KIND, rows.dtype, True)
        sums = mma_v2(run.to(rows.dtype), rows, sums)
    return sums


@gluon.jit(do_not_specialize=["height"])
def multiply_narrow(
    x: gl.tensor,
    words: gl.tensor,
    scales: gl.tensor,
    zeros: gl.tensor,
    row_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    height: gl.tensor,
    WIDTH: gl.constexpr,
    DEPTH: gl.constexpr,
    KIND: gl.constexpr,
    GROUP: gl.constexpr,
    RUN: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    MODE: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    """[height, DEPTH] times the transpose of [WIDTH, DEPTH], which has whole chunks and whole tiles."""
    WARPS: gl.constexpr = gl.num_warps()
    CHUNK: gl.constexpr = RUN * (4 if KIND == "int4" or KIND == "fp4" else 2)
    SHAPE: gl.constexpr = (WIDTH, DEPTH, CHUNK)
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, min(RUN // 4, 8))
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, SUMS, min(RUN // 4, 8))

    first_column = gl.program_id(0) * COLUMNS
    outputs = first_column + _along(1, COLUMNS, LEFT)
    own = words + outputs * RUN + _along(2, RUN, LEFT)
    x += _along(1, RUN, RIGHT) + gl.minimum(_along(2, ROWS, RIGHT), height - 1) * DEPTH

    # No kernel writes the weights, so they are on their way while the previous one ends.
    weights = _load_weights(own, scales, zeros, outputs, _along(0, WARPS, LEFT), SHAPE, KIND, GROUP)
    await_inputs(EARLY)
    inputs = _load_inputs(x, _along(0, WARPS, RIGHT), SHAPE)
    sums = gl.zeros((WARPS, COLUMNS, ROWS), gl.float32, SUMS)
    for chunk in range(WARPS, DEPTH // CHUNK, WARPS):
        next_weights = _load_weights(
            own, scales, zeros, outputs, chunk + _along(0, WARPS, LEFT), SHAPE, KIND, GROUP
        )
        next_inputs = _load_inputs(x, chunk + _along(0, WARPS, RIGHT), SHAPE)
        sums = _accumulate(sums, weights, inputs, KIND)
        weights, inputs = next_weights, next_inputs
    sums = _accumulate(sums, weights, inputs, KIND)

    RESULT: gl.constexpr = gl.BlockedLayout([1, 2], [4, 8], [WARPS, 1], [1, 0])
    product = gl.convert_layout(gl.sum(sums, 0).permute(1, 0), RESULT)
    columns = first_column + gl.arange(0, COLUMNS, gl.SliceLayout(0, RESULT))
    result = finish(product * gl.load(row_scales + columns)[None, :], bias, columns, MODE)
    SHRINK: gl.constexpr = COLUMNS // result.shape[1]
    places = gl.arange(0, ROWS, gl.SliceLayout(1, result.type.layout))[:, None]
    written = gl.arange(0, COLUMNS // SHRINK, gl.SliceLayout(0, result.type.layout))[None, :]
    out += places * (WIDTH // SHRINK) + first_column // SHRINK + written
    if MODE == "add":
        result += gl.load(out, places < height, 0.0).to(gl.float32)
    gl.store(out, result.to(out.dtype.element_ty), places < height)
