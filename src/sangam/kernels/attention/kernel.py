"""Full, block-causal or sliding attention over paged KV, for the lists of tiles that `tiling` makes."""

import triton
import triton.language as tl

from sangam.kernels.dependent_launch import await_inputs, end_beside, start_beside


@triton.jit
def _load_keys(
    pool: tl.tensor,
    first_pool_row: tl.tensor,
    pages: tl.tensor,
    first: tl.tensor,
    first_key: tl.tensor,
    end_key: tl.tensor,
    column: tl.tensor,
    moved: tl.tuple,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """[KEYS, COLUMNS] of keys or values from `first` on.

    Those outside `first_key` to `end_key` are arbitrary rows of the pages that hold the others. With `moved`,
    the keys from its first number up to its second are stored further on, by its third.
    """
    if PAGE >= KEYS and moved is None:
        start = first_pool_row + tl.load(pages + first // PAGE) * (KV_HEADS * PAGE) + first % PAGE
        if TMA:
            block = pool.load([start, column])
        else:
            rows = (start + tl.arange(0, KEYS)).to(tl.int64)
            block = tl.load(pool + rows[:, None] * HEAD + column + tl.arange(0, COLUMNS)[None, :])
    else:
        key = tl.minimum(tl.maximum(first + tl.arange(0, KEYS), first_key), end_key - 1)
        if moved is not None:
            key += tl.where((key >= moved[0]) & (key < moved[1]), moved[2], 0)
        rows = (first_pool_row + tl.load(pages + key // PAGE) * (KV_HEADS * PAGE) + key % PAGE).to(tl.int64)
        block = tl.load(pool + rows[:, None] * HEAD + column + tl.arange(0, COLUMNS)[None, :])
    return block


@triton.jit
def _sum_weights(weights: tl.tensor, EXACTLY: tl.constexpr) -> tl.tensor:
    """Without tensor cores, the compiler is free to spread a row over threads in any way."""
    if EXACTLY:
        return tl.sum((weights * 2.0**40).to(tl.int64), 1).to(tl.float32) * 2.0**-40
    else:
        return tl.sum(weights, 1)


@triton.jit(do_not_specialize=["key_rows", "value_rows"])
def attend(
    queries: tl.tensor,
    query_stride: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    sliced_pool: tl.tensor,
    gathered_pool: tl.tensor,
    key_rows: tl.tensor,
    value_rows: tl.tensor,
    page_table: tl.tensor,
    tiles: tl.tensor,
    limits: tl.tensor,
    ranges: tl.tensor,
    part_outputs: tl.tensor,
    part_weights: tl.tensor,
    SCALE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SLIDING: tl.constexpr,
    TMA: tl.constexpr,
    SPLITS: tl.constexpr,
    BESIDE: tl.constexpr,
    EARLY: tl.constexpr,
    IN_ORDER: tl.constexpr,
) -> None:
    """FlashAttention over a list of tiles.

    `pool` is [rows, HEAD]; this layer's keys and values begin at `key_rows` and `value_rows`. A program
    takes VALUES of the values' columns. If those are not all, it reads them through `sliced_pool`.

    The grid is (any, KV_HEADS, HEAD // VALUES), so that a graph can be replayed for any number of tiles.
    SCALE is for base-2 exponentials. `limits` and `ranges` are those of `AttentionWork`. With BESIDE,
    nothing has cleared the L1 cache since the inputs were written, so they are read past it.

    With IN_ORDER, all rows of a tile have the same `ranges`, and their scratch keys take the place of those
    from their limit on. Runs that hold any are read key by key, through `gathered_pool`.
    """
    kv_head = tl.program_id(1)
    column = tl.program_id(2) * VALUES if VALUES < HEAD else 0
    value_pool = sliced_pool if VALUES < HEAD else pool
    dims, value_dims = tl.arange(0, HEAD)[None, :], column + tl.arange(0, VALUES)[None, :]
    items = tl.load(tiles)
    if BESIDE:
        start_beside()
    else:
        await_inputs(EARLY)
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        tile = tiles + (item + 1) * 8
        packed = tl.load(tile + 1) + tl.arange(0, ROWS)
        real = (packed < tl.load(tile + 2))[:, None]
        row = (tl.load(tile) + packed // GROUP).to(tl.int64)[:, None]
        head = (kv_head * GROUP + packed % GROUP)[:, None] * HEAD
        pages = page_table + tl.load(tile + 3) * TABLE_WIDTH
        first_key, end_key = tl.load(tile + 4), tl.load(tile + 5)
        query = tl.load(queries + row * query_stride + (head + dims), real, 0.0, cache_modifier=".cg")

        peak = tl.full([ROWS], -float("inf"), tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        mixed = tl.zeros([ROWS, VALUES], tl.float32)
        if limits is not None:
            limit = tl.load(limits + tl.load(tile) + packed // GROUP, packed < tl.load(tile + 2), end_key)
            if SLIDING:
                oldest = limit - tl.load(tile + 7)
                all_see_from = tl.max(oldest)
            limit = tl.minimum(limit, end_key)
            seen_by_all = tl.min(limit)
            # A row may see none of a part's keys. That part then weighs nothing, and must not give NaN.
            peak = tl.full([ROWS], -1e29, tl.float32)
            total = tl.full([ROWS], 1.0, tl.float32)
        begin, stop, last_key = first_key // KEYS * KEYS if SLIDING else first_key, end_key, end_key
        if ranges is not None:
            own = ranges + (tl.load(tile) + tl.minimum(packed, tl.load(tile + 2) - 1) // GROUP) * 3
            resume, own_first, own_end = tl.load(own), tl.load(own + 1), tl.load(own + 2)
            all_resume = tl.max(resume)
            if IN_ORDER:
                place, count = seen_by_all, tl.max(own_end - own_first)
                moved = (place, place + count, tl.max(own_first) - place)
                limit, seen_by_all = tl.minimum(limit + count, end_key), tl.minimum(place + count, end_key)
                low = tl.where(count > 0, place, end_key + KEYS - 1) // KEYS * KEYS
                edges = (low, tl.maximum(tl.cdiv(seen_by_all, KEYS) * KEYS, low), end_key)
            else:  # after its cached keys, a tile's first part goes on to the scratch keys of its rows
                last_key = tl.max(own_end)
                cached_stop = first_key + tl.cdiv(end_key - first_key, KEYS) * KEYS
                jump = tl.min(own_first) // KEYS * KEYS - cached_stop
                stop = tl.where(first_key == 0, last_key - jump, end_key)
        for PHASE in tl.static_range(1 if gathered_pool is None else 3):
            if gathered_pool is not None:
                begin, stop = begin if PHASE == 0 else stop, edges[PHASE]
            for step in range(begin, stop, KEYS):
                first = (
                    step if ranges is None or IN_ORDER else tl.where(step < cached_stop, step, step + jump)
                )
                key = _load_keys(
                    gathered_pool if PHASE == 1 else pool, key_rows + kv_head * PAGE, pages, first, first_key,
                    last_key, 0, moved if PHASE == 1 else None, KV_HEADS, HEAD, PAGE, KEYS, HEAD, TMA,
                )  # fmt: skip
                scores = tl.dot(query, key.T, input_precision="ieee")
                if SLIDING:
                    if (first < all_see_from) | (first + KEYS > seen_by_all):
                        at = (first + tl.arange(0, KEYS))[None, :]
                        visible = (at >= oldest[:, None]) & (at < limit[:, None])
                        scores = tl.where(visible, scores, -float("inf"))
                elif ranges is not None:
                    if (first + KEYS > seen_by_all) & ((first < all_resume) | (first + KEYS > end_key)):
                        at = (first + tl.arange(0, KEYS))[None, :]
                        visible = (at < limit[:, None]) | ((at >= resume[:, None]) & (at < end_key))
                        if not IN_ORDER:
                            visible = visible | ((at >= own_first[:, None]) & (at < own_end[:, None]))
                        scores = tl.where(visible, scores, -float("inf"))
                elif limits is not None:
                    if first + KEYS > seen_by_all:
                        visible = (first + tl.arange(0, KEYS))[None, :] < limit[:, None]
                        scores = tl.where(visible, scores, -float("inf"))
                elif first + KEYS > end_key:
                    scores = tl.where((first + tl.arange(0, KEYS) < end_key)[None, :], scores, -float("inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
                weights = tl.exp2(tl.fma(scores, SCALE, -new_peak[:, None]))
                decay = tl.exp2(peak - new_peak)
                total = tl.fma(total, decay, _sum_weights(weights, IN_ORDER and query.dtype.is_fp32()))
                value = _load_keys(
                    gathered_pool if PHASE == 1 else value_pool, value_rows + kv_head * PAGE, pages, first,
                    first_key, last_key, column, moved if PHASE == 1 else None,
                    KV_HEADS, HEAD, PAGE, KEYS, VALUES, TMA,
                )  # fmt: skip
                mixed = tl.dot(weights.to(query.dtype), value, mixed * decay[:, None], input_precision="ieee")
                peak = new_peak
        mixed = mixed * (1 / total)[:, None]

        part = tl.load(tile + 6)
        if SPLITS and part >= 0:
            part_rows = (part * KV_HEADS + kv_head) * ROWS + tl.arange(0, ROWS)
            tl.store(part_outputs + part_rows[:, None] * HEAD + value_dims, mixed, real)
            tl.store(part_weights + part_rows, peak + tl.log2(total))
        else:
            tl.store(out + row * (KV_HEADS * GROUP * HEAD) + (head + value_dims), mixed, real)
    if BESIDE:
        end_beside()


@triton.jit
def _add_parts(
    sums: tl.tuple,
    part_outputs: tl.tensor,
    part_weights: tl.tensor,
    first_rows: tl.tensor,
    real: tl.tensor,
    parts: tl.tensor,
    STRIDE: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tuple:
    """Everything is [SLICE, HEAD] and unrolled, so that all loads go out at once and no threads exchange."""
    peak, total, mixed = sums
    HEAD: tl.constexpr = mixed.shape[1]
    for part in tl.static_range(AT_ONCE):
        rows, wanted = first_rows + part * STRIDE, tl.where(part < parts, real, False)
        log_weight = tl.load(part_weights + rows, wanted, -1e30)
        output = tl.load(part_outputs + rows * HEAD + tl.arange(0, HEAD)[None, :], wanted, 0.0)
        new_peak = tl.maximum(peak, log_weight)
        decay, weight = tl.exp2(peak - new_peak), tl.exp2(log_weight - new_peak)
        total, mixed, peak = total * decay + weight, mixed * decay + output * weight, new_peak
    return peak, total, mixed


@triton.jit
def merge(
    out: tl.tensor,
    merges: tl.tensor,
    part_outputs: tl.tensor,
    part_weights: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    SLICE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Join the parts of split tiles. The grid is (any, KV_HEADS, ROWS // SLICE)."""
    kv_head = tl.program_id(1)
    in_tile = tl.program_id(2) * SLICE + tl.arange(0, SLICE)
    dims = tl.arange(0, HEAD)
    STRIDE: tl.constexpr = KV_HEADS * ROWS
    items = tl.load(merges)
    await_inputs(EARLY)
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        record = merges + (item + 1) * 8
        packed = tl.load(record + 1) + in_tile
        real = (packed < tl.load(record + 2))[:, None]
        first_part, parts = tl.load(record + 6), tl.load(record + 7)
        part_rows = ((first_part * KV_HEADS + kv_head) * ROWS + in_tile)[:, None]
        row = (tl.load(record) + packed // GROUP).to(tl.int64)
        starts = (row * (KV_HEADS * GROUP) + kv_head * GROUP + packed % GROUP) * HEAD
        zeros = tl.zeros([SLICE, HEAD], tl.float32)
        sums = (zeros - 1e30, zeros, zeros)
        # The usual case has no loop, whose sums the compiler would pass through shared memory.
        if parts <= AT_ONCE:
            joined = _add_parts(sums, part_outputs, part_weights, part_rows, real, parts, STRIDE, AT_ONCE)
            tl.store(out + starts[:, None] + dims[None, :], joined[2] / joined[1], real)
        else:
            for done in range(0, parts, AT_ONCE):
                rows = part_rows + done * STRIDE
                sums = _add_parts(sums, part_outputs, part_weights, rows, real, parts - done, STRIDE, AT_ONCE)
            tl.store(out + starts[:, None] + dims[None, :], sums[2] / sums[1], real)
