"""The LoRA kernels. Memory bounds both, so each reads or writes a layer's activations only once.

A program takes a tile of rows that share an adapter. The grid has about as many tiles as a step of its
size usually needs, however many adapters are loaded, and programs loop over any more.
"""

import triton
import triton.language as tl

from sangam.kernels.dependent_launch import await_inputs
from sangam.kernels.lora import tables
from sangam.kernels.matmul.kernel import activate

CHUNK = tl.constexpr(tables.CHUNK)
ROWS = tl.constexpr(tables.TILE_ROWS)
SPLITS = tl.constexpr(tables.SPLITS)
LOW_CHUNK = tl.constexpr(tables.MAX_PARTS * tables.CHUNK)


@triton.jit
def _read_tile(
    table: tl.tensor, tile: tl.tensor, starts: tl.tensor, first_row: tl.tensor, height: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Its rows as a column, which of them are real, and its adapter's first chunk and number of chunks."""
    entry = table + 1 + tile * (1 + ROWS)
    adapter = tl.load(entry)
    rows = tl.load(entry + 1 + tl.arange(0, ROWS)[:, None]) - first_row
    start = tl.load(starts + adapter)
    real = (rows >= 0) & (rows < height)
    return rows.to(tl.int64), real, start.to(tl.int64), tl.load(starts + adapter + 1) - start


@triton.jit(do_not_specialize=["first_row", "height"])
def shrink(
    x: tl.tensor,
    a: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    low: tl.tensor,
    partial: tl.tensor,
    arrivals: tl.tensor,
    first_row: tl.tensor,
    height: tl.tensor,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    LOW_CHUNKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The grid is (chunks, SPLITS, tiles). The last split to finish adds up all their terms, in order."""
    chunk, split = tl.program_id(0), tl.program_id(1)
    STEPS: tl.constexpr = (INPUTS + SPLITS * DEPTH - 1) // (SPLITS * DEPTH)
    columns = tl.arange(0, COLUMNS)[None, :]
    used = columns < PARTS * CHUNK
    await_inputs(EARLY)
    for tile in range(tl.program_id(2), tl.load(table), tl.num_programs(2)):
        rows, real, start, chunks = _read_tile(table, tile, starts, first_row, height)
        if chunk < chunks:
            weights = a + ((start + chunk) * (PARTS * CHUNK) + columns) * INPUTS
            term = tl.zeros((ROWS, COLUMNS), tl.float32)
            for step in range(STEPS):
                inputs = (split * STEPS + step) * DEPTH + tl.arange(0, DEPTH)
                left = tl.load(x + rows * INPUTS + inputs[None, :], real & (inputs[None, :] < INPUTS), 0.0)
                right = tl.load(weights + inputs[:, None], used & (inputs[:, None] < INPUTS), 0.0)
                term = tl.dot(left, right, term, input_precision="ieee")

            place = (rows * LOW_CHUNKS + chunk) * LOW_CHUNK
            terms = partial + place * SPLITS + columns
            tl.store(terms + split * LOW_CHUNK, term, real & used)
            tl.debug_barrier()  # every thread has stored before one of them says so
            counter = arrivals + tile * LOW_CHUNKS + chunk
            if tl.atomic_add(counter, 1, sem="acq_rel") == SPLITS - 1:
                total = tl.zeros((ROWS, COLUMNS), tl.float32)
                for other in tl.static_range(SPLITS):
                    total += tl.load(terms + other * LOW_CHUNK, real & used, 0.0, cache_modifier=".cg")
                tl.store(low + place + columns, total, real & used)
                tl.store(counter, 0)


@triton.jit(do_not_specialize=["first_row", "height", "first_chunk"])
def expand(
    low: tl.tensor,
    b: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    gated: tl.tensor,
    first_row: tl.tensor,
    height: tl.tensor,
    first_chunk: tl.tensor,
    OUTPUTS: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    PARTS: tl.constexpr,
    LOW_CHUNKS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Apply RANKS of each adapter's ranks. The grid is (runs of STEPS * COLUMNS outputs, tiles).

    Two parts alternate; of three, the later ones begin at SECOND and THIRD. With `gated`, rows without an
    adapter have work to do too.
    """
    ranks = tl.arange(0, RANKS)
    chunk = first_chunk + ranks // CHUNK
    await_inputs(EARLY)
    for tile in range(tl.program_id(1), tl.load(table), tl.num_programs(1)):
        rows, real, start, chunks = _read_tile(table, tile, starts, first_row, height)
        if gated is not None or chunks > first_chunk:
            lefts = low + rows * (LOW_CHUNKS * LOW_CHUNK) + (chunk * LOW_CHUNK + ranks % CHUNK)[None, :]
            present = real & (chunk < chunks)[None, :]
            first = tl.load(lefts, present, 0.0)
            second = tl.load(lefts + CHUNK, present, 0.0) if PARTS > 1 else first
            third = tl.load(lefts + 2 * CHUNK, present, 0.0) if PARTS > 2 else first
            rights = b + ((start + first_chunk) * CHUNK + ranks[:, None]) * OUTPUTS
            for step in tl.range(STEPS, num_stages=STAGES):
                block = tl.program_id(0) * STEPS + step
                columns = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
                inside = columns < OUTPUTS
                right = tl.load(rights + columns, (chunk < chunks)[:, None] & inside, 0.0)
                base = tl.load(out + rows * OUTPUTS + columns, real & inside, 0.0)
                change = tl.dot(first, right, input_precision="ieee")
                if PARTS > 1:
                    later = columns % 2 == 1 if PARTS == 2 else columns >= SECOND
                    change = tl.where(later, tl.dot(second, right, input_precision="ieee"), change)
                if PARTS > 2:
                    change = tl.where(columns >= THIRD, tl.dot(third, right, input_precision="ieee"), change)
                # Rounded first, as a library's would be, which halves what changes hands between threads.
                total = base.to(tl.float32) + change.to(base.dtype).to(tl.float32)
                if gated is None:
                    tl.store(out + rows * OUTPUTS + columns, total, real & inside)
                else:
                    halves = block * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
                    result = activate(total, ACTIVATION)
                    tl.store(gated + rows * (OUTPUTS // 2) + halves, result, real & (halves < OUTPUTS // 2))
