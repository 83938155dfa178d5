"""Attention for wide tiles on Hopper, in Gluon, which lets us overlap copies, products and softmax.

Each program has one warp that copies KV and two warpgroups that take 64 query rows each. A warpgroup
issues the next block's scores together with the last block's weighted sum, and does its softmax while
they run. Programs stay resident and take tiles in turn, so the copies run ahead across tiles.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# These were renamed after Triton 3.6.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_load_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_load_tile_async = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared

_GROUP_ROWS = gl.constexpr(64)
_TILE_ROWS = gl.constexpr(128)
_AWAIT_INPUTS = gl.constexpr("griddepcontrol.wait; griddepcontrol.launch_dependents; // $0")
_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)


def describe_pool(rows: Tensor, keys: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(rows, [keys, rows.shape[1]], _LAYOUT)


@gluon.jit
def _programs(tiles: gl.tensor) -> gl.tensor:
    """How many take part. The others end at once, and leave their multiprocessors to the narrow tiles."""
    return gl.load(tiles + 1)


@gluon.jit
def _works(tiles: gl.tensor, KV_HEADS: gl.constexpr) -> gl.tensor:
    return gl.where(gl.program_id(0) < _programs(tiles), gl.load(tiles) * KV_HEADS, 0)


@gluon.jit
def _locate(tiles: gl.tensor, work: gl.tensor, KV_HEADS: gl.constexpr, MASKED: gl.constexpr) -> gl.tuple:
    """The record, KV head and first packed row of a piece of work.

    Within a span, neighbouring pieces share a head, so that its KV stays in the L2 cache. But MASKED tiles
    differ in length, and come longest first. Every other round takes them backwards, to even out the load.
    """
    if MASKED:
        start = work - gl.program_id(0)
        if start // _programs(tiles) % 2 == 1:
            work = gl.minimum(start + _programs(tiles), gl.load(tiles) * KV_HEADS) - 1 - gl.program_id(0)
        tile = tiles + (work // KV_HEADS + 1) * 8
        kv_head, first = work % KV_HEADS, gl.load(tile + 1)
    else:
        tile = tiles + (work // KV_HEADS + 1) * 8
        in_span = gl.load(tile + 1) // _TILE_ROWS * KV_HEADS + work % KV_HEADS
        span_tiles = (gl.load(tile + 2) + _TILE_ROWS - 1) // _TILE_ROWS
        kv_head, first = in_span // span_tiles, in_span % span_tiles * _TILE_ROWS
    return tile, kv_head, first


@gluon.jit
def _copy_kv(
    pool: gl.tensor,
    key_rows: gl.tensor,
    value_rows: gl.tensor,
    page_table: gl.tensor,
    tiles: gl.tensor,
    ring: gl.tuple,
    TABLE_WIDTH: gl.constexpr,
    KV_HEADS: gl.constexpr,
    PAGE: gl.constexpr,
    MASKED: gl.constexpr,
) -> None:
    """Keys and values alternate in the ring, from the last block to the first."""
    blocks, filled, emptied = ring
    SLOTS: gl.constexpr = blocks.shape[0]
    KEYS: gl.constexpr = blocks.shape[1]
    turn = 0
    for work in range(gl.program_id(0), _works(tiles, KV_HEADS), _programs(tiles)):
        tile, kv_head, _ = _locate(tiles, work, KV_HEADS, MASKED)
        pages = page_table + gl.load(tile + 3) * TABLE_WIDTH
        last = (gl.load(tile + 5) - 1) // KEYS
        for block in range(last + 1 - (gl.load(tile + 4) // KEYS if MASKED else 0)):
            first = (last - block) * KEYS
            row = (gl.load(pages + first // PAGE) * KV_HEADS + kv_head) * PAGE + first % PAGE
            for is_value in gl.static_range(2):
                slot = turn % SLOTS
                mbarrier.wait(emptied.index(slot), turn // SLOTS & 1 ^ 1)
                mbarrier.expect(filled.index(slot), pool.block_type.nbytes)
                start = row + (value_rows if is_value else key_rows)
                _load_tile_async(pool, [start, 0], filled.index(slot), blocks.index(slot))
                turn += 1


@gluon.jit
def _await_block(ring: gl.tuple, turn: gl.tensor) -> gl.shared_memory_descriptor:
    blocks, filled, _ = ring
    mbarrier.wait(filled.index(turn % blocks.shape[0]), turn // blocks.shape[0] & 1)
    return blocks.index(turn % blocks.shape[0])


@gluon.jit
def _free_block(ring: gl.tuple, turn: gl.tensor) -> None:
    _barrier()  # one thread arrives for all four warps
    mbarrier.arrive(ring[2].index(turn % ring[0].shape[0]))


@gluon.jit
def _rows_of(
    tiles: gl.tensor,
    work: gl.tensor,
    HALF: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEAD: gl.constexpr,
    LAYOUT: gl.constexpr,
    MASKED: gl.constexpr,
) -> gl.tuple:
    """A warpgroup's rows and columns in the queries and the output, and which of them are real."""
    tile, kv_head, first = _locate(tiles, work, KV_HEADS, MASKED)
    packed = first + HALF * _GROUP_ROWS + gl.arange(0, _GROUP_ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = (kv_head * GROUP + packed % GROUP) * HEAD + gl.arange(0, HEAD, gl.SliceLayout(0, LAYOUT))[
        None, :
    ]
    return (gl.load(tile) + packed // GROUP).to(gl.int64), columns, packed < gl.load(tile + 2)


@gluon.jit
def _mask(scores: gl.tensor, first: gl.tensor, oldest: gl.tensor, limit: gl.tensor) -> gl.tensor:
    """Each row keeps its scores from its `oldest` key up to its `limit`."""
    at = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    return gl.where(
        (at >= (oldest - first)[:, None]) & (at < (limit - first)[:, None]), scores, -float("inf")
    )


@gluon.jit
def _compute(
    tensors: gl.tuple,
    limits: gl.tensor,
    ring: gl.tuple,
    query: gl.shared_memory_descriptor,
    HALF: gl.constexpr,
    SCALE: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    MASKED: gl.constexpr,
) -> None:
    queries, query_stride, out, tiles = tensors
    KEYS: gl.constexpr = ring[0].shape[1]
    HEAD: gl.constexpr = ring[0].shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    MIXED: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, MIXED, 2)
    PER_ROW: gl.constexpr = gl.SliceLayout(1, MIXED)
    MEMORY: gl.constexpr = gl.BlockedLayout([1, 8], [256 // HEAD, HEAD // 8], [4, 1], [1, 0])
    no_scores = gl.zeros([_GROUP_ROWS, KEYS], gl.float32, SCORES)

    works = _works(tiles, KV_HEADS)
    if gl.program_id(0) < works:
        rows, columns, real = _rows_of(tiles, gl.program_id(0), HALF, KV_HEADS, GROUP, HEAD, MEMORY, MASKED)
        _load_async(query, queries + rows * query_stride + columns, real)
        async_copy.commit_group()
    turn = 0
    for work in range(gl.program_id(0), works, _programs(tiles)):
        tile, _kv_head, first = _locate(tiles, work, KV_HEADS, MASKED)
        end_key = gl.load(tile + 5)
        last = (end_key - 1) // KEYS
        if MASKED:
            packed = first + HALF * _GROUP_ROWS + gl.arange(0, _GROUP_ROWS, gl.SliceLayout(1, SCORES))
            limit = gl.load(limits + gl.load(tile) + packed // GROUP, packed < gl.load(tile + 2), end_key)
            oldest = limit - gl.load(tile + 7)
            limit = gl.minimum(limit, end_key)
            all_see_from, seen_by_all = gl.max(oldest, 0), gl.min(limit, 0)
        async_copy.wait_group(0)
        fence_async_shared()
        _barrier()

        # The last block comes first, so that the loop needs no mask unless rows have their own limits.
        key = _await_block(ring, turn)
        scores = warpgroup_mma(query, key.permute((1, 0)), no_scores, use_acc=False, is_async=True)
        scores = warpgroup_mma_wait(0, deps=[scores])
        _free_block(ring, turn)
        if MASKED:
            scores = _mask(scores, last * KEYS, oldest, limit)
            peak = gl.maximum(gl.max(scores, 1) * SCALE, -1e29)  # a row may see none of this block
        else:
            inside = last * KEYS + gl.arange(0, KEYS, gl.SliceLayout(0, SCORES)) < end_key
            scores = gl.where(inside[None, :], scores, -float("inf"))
            peak = gl.max(scores, 1) * SCALE
        exact = gl.exp2(scores * SCALE - peak[:, None])
        total = gl.sum(exact, 1)
        weights = gl.convert_layout(exact.to(query.dtype), WEIGHTS)
        mixed = gl.zeros([_GROUP_ROWS, HEAD], gl.float32, MIXED)

        for block in range(last - (gl.load(tile + 4) // KEYS if MASKED else 0)):
            key = _await_block(ring, turn + 2)
            next_scores = warpgroup_mma(query, key.permute((1, 0)), no_scores, use_acc=False, is_async=True)
            next_mixed = warpgroup_mma(weights, _await_block(ring, turn + 1), mixed, is_async=True)
            scores = warpgroup_mma_wait(1, deps=[next_scores])
            _free_block(ring, turn + 2)
            if MASKED:
                start = (last - 1 - block) * KEYS
                if (start < all_see_from) | (start + KEYS > seen_by_all):
                    scores = _mask(scores, start, oldest, limit)
            new_peak = gl.maximum(peak, gl.max(scores, 1) * SCALE)
            exact = gl.exp2(scores * SCALE - new_peak[:, None])
            decay = gl.exp2(peak - new_peak)
            total = total * decay + gl.sum(exact, 1)
            peak = new_peak
            # This wait is already over, but its branch keeps ptxas from putting the next before the softmax.
            _await_block(ring, turn + 1)
            mixed, weights, exact = warpgroup_mma_wait(0, deps=[next_mixed, weights, exact])
            _free_block(ring, turn + 1)
            weights = gl.convert_layout(exact.to(query.dtype), WEIGHTS)
            mixed = mixed * gl.convert_layout(decay, PER_ROW)[:, None]
            turn += 2

        if work + _programs(tiles) < works:
            rows, columns, real = _rows_of(
                tiles, work + _programs(tiles), HALF, KV_HEADS, GROUP, HEAD, MEMORY, MASKED
            )
            _load_async(query, queries + rows * query_stride + columns, real)
            async_copy.commit_group()
        next_mixed = warpgroup_mma(weights, _await_block(ring, turn + 1), mixed, is_async=True)
        out_rows, out_columns, out_real = _rows_of(tiles, work, HALF, KV_HEADS, GROUP, HEAD, MIXED, MASKED)
        mixed, weights = warpgroup_mma_wait(0, deps=[next_mixed, weights])
        _free_block(ring, turn + 1)
        turn += 2
        mixed = mixed * gl.convert_layout(1 / total, PER_ROW)[:, None]
        gl.store(out + out_rows * (KV_HEADS * GROUP * HEAD) + out_columns, mixed.to(query.dtype), out_real)


@gluon.jit(do_not_specialize=["key_rows", "value_rows"])
def attend_wide(
    queries: gl.tensor,
    query_stride: gl.tensor,
    out: gl.tensor,
    pool: gl.tensor,
    key_rows: gl.tensor,
    value_rows: gl.tensor,
    page_table: gl.tensor,
    tiles: gl.tensor,
    limits: gl.tensor,
    SCALE: gl.constexpr,
    TABLE_WIDTH: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    PAGE: gl.constexpr,
    SLOTS: gl.constexpr,
    MASKED: gl.constexpr,
) -> None:
    """The arguments are those of `kernel.attend`. Launch one program for each multiprocessor.

    `limits` is read only if MASKED.
    """
    KEYS: gl.constexpr = pool.block_type.shape[0]
    HEAD: gl.constexpr = pool.block_type.shape[1]
    blocks = gl.allocate_shared_memory(pool.dtype, [SLOTS, KEYS, HEAD], pool.layout)
    query = gl.allocate_shared_memory(pool.dtype, [2, _GROUP_ROWS, HEAD], pool.layout)
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), count=1)
        mbarrier.init(emptied.index(slot), count=2)
    fence_async_shared()
    # As `dependent_launch.await_inputs` does. The other warps start only after this.
    gl.inline_asm_elementwise(_AWAIT_INPUTS, "=r", [], dtype=gl.int32, is_pure=False, pack=1)
    ring, tensors = (blocks, filled, emptied), (queries, query_stride, out, tiles)
    UPPER: gl.constexpr = 0
    LOWER: gl.constexpr = 1
    gl.warp_specialize(
        [
            (_compute, (tensors, limits, ring, query.index(0), UPPER, SCALE, KV_HEADS, GROUP, MASKED)),
            (_compute, (tensors, limits, ring, query.index(1), LOWER, SCALE, KV_HEADS, GROUP, MASKED)),
            (
                _copy_kv,
                (pool, key_rows, value_rows, page_table, tiles, ring, TABLE_WIDTH, KV_HEADS, PAGE, MASKED),
            ),
        ],
        [4, 1],
        [232, 40],
    )
