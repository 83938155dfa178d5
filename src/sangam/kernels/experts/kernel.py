"""The kernels of a mixture of experts. `tables.ExpertScratch` describes their tables.

Their grids depend only on the number of rows, and they use no atomics. So a graph can replay them, and a
row's result is the same every time.
"""

import triton
import triton.language as tl

from sangam.kernels.dependent_launch import await_inputs
from sangam.kernels.experts.tables import TILE_RECORD
from sangam.kernels.matmul.kernel import activate

_RECORD = tl.constexpr(TILE_RECORD)
_TAKEN = tl.constexpr(float("-inf"))
_NO_NUMBER = tl.constexpr(2**30)


@triton.jit(do_not_specialize=["height"])
def multiply_by_expert(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    MODE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A grouped GEMM: each tile of rows times the transpose of their expert's [WIDTH, DEPTH] weights.

    An activation reads the step's rows and writes in sorted order. "down" reads that and writes a
    row for each pair. "score" is the routing product: one matrix for all rows, and no tables.
    """
    await_inputs(EARLY)
    # Programs that run together then share an expert's weights, through the L2 cache.
    COLUMN_TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile, first_column = tl.program_id(0) // COLUMN_TILES, tl.program_id(0) % COLUMN_TILES * COLUMNS
    if MODE == "score":
        first, end = tile * ROWS, height
    else:
        weights += tl.load(tiles + tile * _RECORD).to(tl.int64) * (WIDTH * DEPTH)
        first, end = tl.load(tiles + tile * _RECORD + 1), tl.load(tiles + tile * _RECORD + 2)
    if first >= end:
        return
    places = first + tl.arange(0, ROWS)
    real = places < end
    sources, targets = places, places
    if MODE == "silu" or MODE == "gelu":
        sources = tl.load(order + places, real, 0) % height
    if MODE == "down":
        targets = tl.load(order + places, real, 0)

    columns, depths = first_column + tl.arange(0, COLUMNS), tl.arange(0, STEP)
    left = x + sources.to(tl.int64)[:, None] * DEPTH + depths[None, :]
    right = weights + tl.minimum(columns, WIDTH - 1)[None, :] * DEPTH + depths[:, None]
    product = tl.zeros((ROWS, COLUMNS), tl.float32)
    for depth in range(0, DEPTH, STEP):
        if DEPTH % STEP == 0:
            rows, matrix = tl.load(left, real[:, None], 0.0), tl.load(right)
        else:
            inside = depth + depths < DEPTH
            rows = tl.load(left, real[:, None] & inside[None, :], 0.0)
            matrix = tl.load(right, inside[:, None], 0.0)
        product = tl.dot(rows, matrix, product, input_precision="ieee")
        left += STEP
        right += STEP

    if MODE == "silu" or MODE == "gelu":
        _store(activate(product, MODE), out, targets, real, first_column // 2, WIDTH // 2)
    else:
        _store(product, out, targets, real, first_column, WIDTH)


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


@triton.jit
def multiply_down(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    packed: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The "down" product for large tiles on Hopper. The first two are tensor descriptors.

    Experts are shallow, so a tile is soon done. Programs stay resident, and their copies run ahead into
    the next tile.
    """
    await_inputs(EARLY)
    ROWS: tl.constexpr = x.block_shape[0]
    COLUMNS: tl.constexpr = weights.block_shape[0]
    COLUMN_TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    for work in tl.range(tl.program_id(0), tl.load(packed) * COLUMN_TILES, tl.num_programs(0), flatten=True):
        record, first_column = packed + (work // COLUMN_TILES + 1) * _RECORD, work % COLUMN_TILES * COLUMNS
        expert, first, end = tl.load(record), tl.load(record + 1), tl.load(record + 2)
        product = tl.zeros((ROWS, COLUMNS), tl.float32)
        for depth in range(0, DEPTH, x.block_shape[1]):
            rows = x.load([first, depth])
            product = tl.dot(rows, weights.load([expert * WIDTH + first_column, depth]).T, product)
        places = first + tl.arange(0, ROWS)
        targets = tl.load(order + places, places < end, 0)
        # In halves, which leaves shared memory for one more stage.
        left, right = tl.split(product.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1))
        _store(left, out, targets, places < end, first_column, WIDTH)
        _store(right, out, targets, places < end, first_column + COLUMNS // 2, WIDTH)


@triton.jit
def _store(
    values: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    columns = first_column + tl.arange(0, values.shape[1])[None, :]
    target = out + rows.to(tl.int64)[:, None] * WIDTH + columns
    tl.store(target, values.to(out.dtype.element_ty), real[:, None] & (columns < WIDTH))


@triton.jit
def _best(merits: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """An argmax: the entry of `numbers` with the highest merit, and the lowest such one in a tie."""
    return tl.min(tl.where(merits == tl.max(merits), numbers, _NO_NUMBER))


@triton.jit(do_not_specialize=["height"])
def choose_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    factors: tl.tensor,
    picks: tl.tensor,
    shares: tl.tensor,
    height: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    PER_ROW: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZED: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    MEMBER_BLOCK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Top-k routing, a row for each program. Even NaN, as in a graph's padding, gets distinct experts."""
    await_inputs(EARLY)
    row = tl.program_id(0)
    groups, members = tl.arange(0, GROUP_BLOCK), tl.arange(0, MEMBER_BLOCK)[None, :]
    exists = (groups[:, None] < GROUPS) & (members < EXPERTS // GROUPS)
    experts = tl.where(exists, groups[:, None] * (EXPERTS // GROUPS) + members, _NO_NUMBER)
    scores = tl.load(logits + row * EXPERTS + experts, exists, _TAKEN)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores = scores / tl.sum(scores)
    scores = tl.where(scores >= 0, scores, 0.0)
    merits = scores
    if bias is not None:
        merits += tl.load(bias + experts, exists, 0.0)
    merits = tl.where(exists, tl.where(tl.abs(merits) < 1e30, merits, 0.0), _TAKEN)

    if KEPT_GROUPS < GROUPS:
        best = tl.max(merits, 1)
        leader = tl.min(tl.where(merits == best[:, None], members, _NO_NUMBER), 1)
        group_merits = best + tl.max(tl.where(members == leader[:, None], _TAKEN, merits), 1)
        for _ in tl.static_range(KEPT_GROUPS):
            group_merits = tl.where(groups == _best(group_merits, groups), _TAKEN, group_merits)
        merits = tl.where(group_merits[:, None] == _TAKEN, merits, _TAKEN)

    ranks = tl.arange(0, RANK_BLOCK)
    picked = ranks + (EXPERTS - CHOSEN)  # the shared experts follow the chosen ones
    weights = tl.zeros((RANK_BLOCK,), tl.float32)
    for rank in tl.static_range(CHOSEN):
        expert = _best(merits, experts)
        picked = tl.where(ranks == rank, expert, picked)
        weights = tl.where(ranks == rank, tl.sum(tl.where(experts == expert, scores, 0.0)), weights)
        merits = tl.where(experts == expert, _TAKEN, merits)
    if NORMALIZED:
        weights = weights / (tl.sum(weights) + 1e-20)
    if factors is not None:
        weights *= tl.load(factors + picked, ranks < CHOSEN, 0.0)
    tl.store(picks + ranks * height + row, picked, ranks < PER_ROW)
    tl.store(shares + ranks * height + row, tl.where(ranks < CHOSEN, weights * SCALE, 1.0), ranks < PER_ROW)


@triton.jit(do_not_specialize=["height", "tile_rows"])
def sort_by_expert(
    picks: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    height: tl.tensor,
    tile_rows: tl.tensor,
    PER_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Sort the pairs by expert and cut them into tiles. Each program does one expert, independently.

    An expert whose places are [start, end) owns the tiles from start // tile_rows + expert up to
    end // tile_rows + expert. Those are enough, at most one is empty, and the next expert's follow on.
    """
    await_inputs(EARLY)
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, height, BLOCK):
        for rank in tl.static_range(PER_ROW):
            pick = tl.load(picks + rank * height + first + lanes, first + lanes < height, _NO_NUMBER)
            earlier += (pick < expert).to(tl.int32)
    start = tl.sum(earlier)

    end = start
    for first in range(0, height, BLOCK):
        pairs = tl.full((BLOCK,), -1, tl.int32)
        for rank in tl.static_range(PER_ROW):
            pair = rank * height + first + lanes
            pairs = tl.where(tl.load(picks + pair, first + lanes < height, _NO_NUMBER) == expert, pair, pairs)
        mine = (pairs >= 0).to(tl.int32)
        tl.store(order + end + tl.cumsum(mine, 0) - 1, pairs, pairs >= 0)
        end += tl.sum(mine)

    count = end // tile_rows - start // tile_rows + 1
    for first in range(0, count, BLOCK):
        records = tiles + (start // tile_rows + expert + first + lanes) * _RECORD
        owned = first + lanes < count
        tl.store(records, expert, owned)
        tl.store(records + 1, start + (first + lanes) * tile_rows, owned)
        tl.store(records + 2, end, owned)


@triton.jit(do_not_specialize=["height"])
def add_shares(
    products: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    PER_ROW: tl.constexpr,
    BLOCK: tl.constexpr,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    total = tl.zeros((BLOCK,), tl.float32)
    if ADD:
        total = tl.load(out + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    for rank in tl.static_range(PER_ROW):
        pair = rank * height + row
        total += tl.load(shares + pair) * tl.load(products + pair * WIDTH + columns, inside, 0.0).to(
            tl.float32
        )
    tl.store(out + row * WIDTH + columns, total, inside)
