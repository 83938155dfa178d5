"""The kernels that route rows to experts and add up the results. `ExpertScratch` describes their tables.

Their grids depend only on the number of rows, and they use no atomics. So a graph can replay them, and a
row's result is the same every time.
"""

import triton
import triton.language as tl

from sangam.kernels.dependent_launch import await_inputs
from sangam.kernels.experts.tables import TILE_RECORD

_RECORD = tl.constexpr(TILE_RECORD)
_TAKEN = tl.constexpr(float("-inf"))
_NO_NUMBER = tl.constexpr(2**30)
_POOLED_TOGETHER = tl.constexpr(32)


@triton.jit(do_not_specialize=["height"])
def score_experts(
    x: tl.tensor,
    scorer: tl.tensor,
    logits: tl.tensor,
    height: tl.tensor,
    EXPERTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The router's product in float32, as SPLITS terms: a few rows make too few tiles to fill a GPU."""
    await_inputs(EARLY)
    STEPS: tl.constexpr = (DEPTH + SPLITS * STEP - 1) // (SPLITS * STEP)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    experts, split = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.program_id(2)
    term = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(STEPS):
        depths = (split * STEPS + step) * STEP + tl.arange(0, STEP)
        across, down = depths[None, :], depths[:, None]
        left = tl.load(x + rows * DEPTH + across, (rows < height) & (across < DEPTH), 0.0)
        right = tl.load(scorer + experts * DEPTH + down, (experts < EXPERTS) & (down < DEPTH), 0.0)
        term = tl.dot(left, right, term, input_precision="ieee")
    tl.store(
        logits + (rows * SPLITS + split) * EXPERTS + experts, term, (rows < height) & (experts < EXPERTS)
    )


@triton.jit
def _logits(
    terms: tl.tensor,
    rows: tl.tensor,
    experts: tl.tensor,
    exists: tl.tensor,
    EXPERTS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    terms += rows * (SPLITS * EXPERTS) + experts
    logits = tl.load(terms, exists, _TAKEN)
    for split in tl.static_range(1, SPLITS):
        logits += tl.load(terms + split * EXPERTS, exists, 0.0)
    return logits


@triton.jit(do_not_specialize=["height"])
def pool_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    pools: tl.tensor,
    height: tl.tensor,
    EXPERTS: tl.constexpr,
    CAPACITY: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Block routing: mark the CAPACITY experts that a block's rows score highest."""
    await_inputs(EARLY)
    block, experts = tl.program_id(0), tl.arange(0, EXPERT_BLOCK)
    exists, end = experts < EXPERTS, tl.minimum((block + 1) * BLOCK_ROWS, height)
    best = tl.full((EXPERT_BLOCK,), _TAKEN, tl.float32)
    for first in range(block * BLOCK_ROWS, end, _POOLED_TOGETHER):
        rows = first + tl.arange(0, _POOLED_TOGETHER)[:, None]
        some = _logits(logits, rows, experts[None, :], (rows < end) & exists[None, :], EXPERTS, SPLITS)
        best = tl.maximum(best, tl.max(tl.where(some > _TAKEN, some, _TAKEN), 0))  # without NaN
    merits = tl.sigmoid(best)
    if bias is not None:
        merits += tl.load(bias + experts, exists, 0.0)
    merits = tl.where(exists, tl.where(tl.abs(merits) < 1e30, merits, 0.0), _TAKEN)
    own, other = merits[None, :], merits[:, None]
    ahead = (other > own) | ((other == own) & (experts[:, None] < experts[None, :]))
    tl.store(pools + block * EXPERTS + experts, tl.sum(ahead.to(tl.int32), 0) < CAPACITY, exists)


@triton.jit
def _best(merits: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """An argmax: the entry of `numbers` with the highest merit, and the lowest such one in a tie."""
    return tl.min(tl.where(merits == tl.max(merits), numbers, _NO_NUMBER))


@triton.jit(do_not_specialize=["height"])
def choose_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    factors: tl.tensor,
    pools: tl.tensor,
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
    BLOCK_ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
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
    scores = _logits(logits, row, experts, exists, EXPERTS, SPLITS)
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

    if pools is not None:
        merits = tl.where(
            tl.load(pools + row // BLOCK_ROWS * EXPERTS + experts, exists, 0) != 0, merits, _TAKEN
        )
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
