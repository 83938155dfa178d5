"""Works out a worker's Capacity from the settings and its device's memory, real or simulated."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from sangam.core.errors import ConfigError
from sangam.core.layout import Role
from sangam.core.scheduling.capacity import Capacity, WindowPool
from sangam.core.settings import Settings

GIB = 2**30
_CUDA_CONTEXT = GIB // 2
_GPU_RESERVE = GIB  # for graphs, cuBLAS, kernels loaded late and transfer buffers
_MAX_TABLE_SIZE = 2**31 - 1  # the slots' tokens are numbered in 32 bits
# The sliding layers' part of the KV memory. With DiffusionGemma, both pools then fill up together when
# requests have about 3,000 tokens.
_WINDOW_SHARE = 0.8
# A context that memory limits leaves this much room, so that a worker that replaces this one can hold it too.
_CONTEXT_SHARE = 7 / 8


@dataclass(frozen=True)
class MemoryBudget:
    """The bytes that one worker may still allocate on its device."""

    device: str
    available: int
    pool_share: float = 1.0  # how much of what is left the KV pool takes, without --kv-cache-tokens
    advice: str = ""  # added to the remedy in each error

    def take(self, size: int, what: str, remedy: str) -> "MemoryBudget":
        """What is left after `size` bytes."""
        if size > self.available:
            raise ConfigError(
                f"too little memory on {self.device}: {size / GIB:.2f} GiB are needed for {what}, and "
                f"{self.available / GIB:.2f} GiB are available; {remedy}{self.advice}"
            )
        return replace(self, available=self.available - size)


def usable_gpu_bytes(allowed: int, free: int) -> int:
    """What CUDA and its libraries leave of the bytes that a worker is allowed, of which some are `free`."""
    return max(min(allowed - _CUDA_CONTEXT, free) - _GPU_RESERVE, 0)


class SlidingLayers(NamedTuple):
    """What sizing needs to know of the layers that have a window."""

    window: int
    block_length: int  # the longest that a request can have
    token_bytes: int
    most_tokens: float = math.inf


def fit_capacity(
    settings: Settings,
    role: Role,
    max_length: int,
    memory: MemoryBudget,
    step_bytes: Callable[[int], int],
    kv_token_bytes: int,
    most_tokens: float = math.inf,
    *,
    chunked: bool = False,
    position_bytes: int = 0,
    sliding: SlidingLayers | None = None,
) -> Capacity:
    """Reserve `step_bytes(rows)` for the largest step, and make the rest a KV pool of up to `most_tokens`.

    The runner's tables take `position_bytes` for each position of the context. Without --max-model-len, a
    `chunked` model's context shrinks to what memory holds. `kv_token_bytes` leaves out the `sliding` layers.
    """
    size, slots = settings.page_size, settings.max_num_seqs
    page_bytes, max_length = size * kv_token_bytes, min(max_length, _MAX_TABLE_SIZE // slots)
    capacity = Capacity(0, size, slots, settings.token_budget_of(role), max_length, chunked)
    rows, remedy = capacity.step_rows, "lower --token-budget, --max-num-seqs or --max-model-len"
    memory = memory.take(step_bytes(rows), f"a step of {rows} rows", remedy)
    given = capacity.pages_for(settings.kv_cache_tokens or 0)
    if given:
        max_length = min(max_length, given * size)
    elif chunked and settings.max_model_len is None:
        max_length = _context_that_fits(capacity, memory, kv_token_bytes + position_bytes, sliding)
    capacity = replace(capacity, max_length=max_length)

    remedy = "lower --kv-cache-tokens" if given else "lower --max-model-len"
    memory = memory.take(max_length * position_bytes, f"a context of {max_length} tokens", remedy)
    pages = given or capacity.pages_for(max_length)
    left = memory.take(
        pages * page_bytes, "the KV pool" if given else f"the KV of {max_length} tokens", remedy
    )
    for_pools = int(memory.available * memory.pool_share)
    if sliding is not None:
        window_bytes = size * sliding.token_bytes
        fair = min(for_pools * _WINDOW_SHARE / window_bytes, for_pools / (window_bytes + page_bytes))
        pool = _window_pool(capacity, sliding, min(given or int(fair), left.available // window_bytes))
        left.take(pool.pages * window_bytes, "the KV of the sliding layers", remedy)
        capacity, for_pools = replace(capacity, sliding=pool), for_pools - pool.pages * window_bytes
    if not given:
        pages = min(max(for_pools // page_bytes, pages), slots * pages)
    pages = int(min(pages, most_tokens / size))
    return replace(capacity, pages=pages, max_length=min(max_length, pages * size))


def _context_that_fits(
    capacity: Capacity, memory: MemoryBudget, token_bytes: int, sliding: SlidingLayers | None
) -> int:
    room, available = memory.available * memory.pool_share, memory.available
    if sliding is not None:
        page_bytes = capacity.page_size * sliding.token_bytes
        least, most = (_window_pool(capacity, sliding, pages).pages * page_bytes for pages in (0, 2**31))
        room, available = room - max(min(room * _WINDOW_SHARE, most), least), available - least
    tokens = int(room / token_bytes * _CONTEXT_SHARE)
    if tokens >= capacity.max_length:
        return capacity.max_length
    # A short context is worth all the memory that there is.
    short = min(
        capacity.prefill_rows, max(available // (token_bytes * capacity.page_size), 1) * capacity.page_size
    )
    return max(tokens - tokens % max(capacity.page_size, 1024), short)


def _window_pool(capacity: Capacity, sliding: SlidingLayers, pages: int) -> WindowPool:
    """A pool of about `pages`: enough for any one request, and no more than all the slots can use."""
    block, size, whole = sliding.block_length, capacity.page_size, capacity.pages_for(capacity.max_length)
    share = min(capacity.pages_for(sliding.window + 2 * block) + 1, whole)
    least = min(share + capacity.pages_for(block), whole)  # a chunk of one block joins the last pass's rows
    most = capacity.slots * share + min(2 * capacity.pages_for(capacity.token_budget), capacity.slots * whole)
    pages = max(int(min(pages, most, sliding.most_tokens / size)), least)
    # Two chunks can be in flight, and should leave at least half of the pool to other requests.
    chunk = min(capacity.token_budget, pages * size // 4, (pages - share * (pages < whole)) * size)
    return WindowPool(pages, sliding.window, share, max(chunk, block))
