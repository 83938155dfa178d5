"""The sizes of a worker's buffers, graphs, KV pools and guesses, for the engine and the simulator alike.

Needs no torch.
"""

from collections.abc import Callable
from dataclasses import replace

from sangam.core.layout import Role
from sangam.core.request.branches import DUMMY_GUESSES, SMALL_BLOCK
from sangam.core.scheduling.capacity import USUAL_BLOCK, Capacity, GuessLimits
from sangam.core.scheduling.sizing import MemoryBudget, SlidingLayers, fit_capacity
from sangam.core.settings import LARGEST_AUTO_BUDGET, Settings
from sangam.models.spec import KVGroup, ModelSpec

LOGIT_ROWS = 1024  # logits are computed for this many rows at a time
_MAX_POOL_ROWS = 2**31 - 1  # the attention kernel numbers the pool's rows in 32 bits
_FEW_EXPERT_ROWS = 256  # with so many, an expert's arithmetic takes about as long as reading it
_SPARE_SHARE = 1 / 16  # of the memory, which longer steps may take from the KV pool
TOO_BIG = "spread the model over more GPUs with --tensor-parallel-size, or shrink it with --quantization"

# In rows. From 512 on, the sizes are whole GEMM tiles, so the padding is nearly free.
_GRAPH_SIZES = (8, 16, *range(32, 512, 32), *range(512, 2048, 128), *range(2048, 12289, 256))
_USUAL_ROWS = 2048
# A GPU does so many in about the time that launching a layer's kernels takes.
_LAUNCH_MULTIPLICATIONS = 4.5e11

_AUTO_ROWS = 256
_NEARLY_FREE = 1.15  # times the smallest forward
_HOST_WAIT_S = 0.001  # about how long the device idles when the host must see one step to schedule the next


def buffer_sizes(spec: ModelSpec, rows: int, sharded: bool) -> dict[str, int]:
    per_row = spec.gating.per_row if spec.gating else 0
    query_size = max(spec.heads * group.head_size for group in spec.kv_groups)
    qkv_size = max((spec.heads + 2 * group.kv_heads) * group.head_size for group in spec.kv_groups)
    mlp_size = spec.gemma.conditioning_size if spec.gemma else spec.mlp_size
    two_branches = 2 * rows * spec.hidden_size if spec.gemma else 0
    widest = max(2 * mlp_size, 2 * spec.expert_size, query_size, per_row * spec.hidden_size)
    return {
        "hidden": rows * spec.hidden_size,
        "head_hidden": rows * spec.hidden_size,
        # A norm's output, or any linear layer's input in FP8.
        "normed": rows * max(spec.hidden_size, mlp_size // 2, query_size // 2),
        "partial": rows * spec.hidden_size * sharded,  # one rank's term of a layer's output
        "qkv": rows * qkv_size,
        "branches": two_branches,  # the outputs of DiffusionGemma's sublayers, before their norms
        "expert_inputs": two_branches,  # of its experts and its router, or of self-conditioning
        # Attention's output, or SwiGLU's.
        "mixed": rows * max(query_size, mlp_size, per_row * spec.expert_size),
        # SwiGLU's input, the experts' outputs, the head's queries, or logits.
        "wide": max(rows * widest, min(rows, LOGIT_ROWS) * spec.vocab_size),
    }


def kept_signals(spec: ModelSpec, slots: int) -> int:
    """The rows of DiffusionGemma's table of self-conditioning signals."""
    assert spec.block_length is not None
    return 1 + slots * spec.block_length if spec.vocab_size else 0


def graph_sizes(spec: ModelSpec, step_rows: int) -> tuple[int, ...]:
    """The rows of a model's graphs. A larger step runs for longer than its launches take, so needs none."""
    rows = max(_USUAL_ROWS, _LAUNCH_MULTIPLICATIONS * spec.layers / spec.active_projection_parameters)
    return tuple(size for size in _GRAPH_SIZES if spec.routing_block <= size <= min(rows, step_rows))


def fit_worker(
    settings: Settings,
    role: Role,
    spec: ModelSpec,
    max_length: int,
    memory: MemoryBudget,
    step_bytes: Callable[[int], int],
    itemsize: int,
    limits: GuessLimits | None,
) -> Capacity:
    """`fit_capacity` for one rank's part of a model, in the `memory` that its weights leave."""
    if spec.gemma:
        size = kept_signals(spec, settings.max_num_seqs) * spec.hidden_size * itemsize
        memory = memory.take(size, "self-conditioning", "lower --max-num-seqs")
    scratch_tokens = -(-limits.rows // settings.page_size) * settings.page_size if limits else 0
    token_bytes = spec.kv_groups[0].token_size * itemsize
    return fit_capacity(
        settings,
        role,
        max_length,
        memory.take(scratch_tokens * token_bytes, "the KV of guesses", "give --speculation off"),
        step_bytes,
        token_bytes,
        _most_tokens(spec.kv_groups[0]) - scratch_tokens,
        chunked=spec.causal_block is not None,
        position_bytes=_position_bytes(spec, settings, itemsize),
        sliding=sliding_layers(spec, itemsize),
    )


def with_mixture_budget(
    settings: Settings, spec: ModelSpec, step_bytes: Callable[[int], int], memory: MemoryBudget
) -> Settings:
    """Double the default token budget where it gives each expert too few rows to pay for reading it."""
    gating, doubled = spec.gating, 2 * LARGEST_AUTO_BUDGET
    if settings.token_budget is not None or gating is None:
        return settings
    starved = LARGEST_AUTO_BUDGET * gating.chosen <= _FEW_EXPERT_ROWS * gating.experts
    affordable = step_bytes(doubled) <= memory.available * _SPARE_SHARE
    return replace(settings, token_budget=doubled) if starved and affordable else settings


def sliding_layers(spec: ModelSpec, itemsize: int) -> SlidingLayers | None:
    if (layers := spec.sliding) is None:
        return None
    assert layers.window and spec.block_length
    return SlidingLayers(layers.window, spec.block_length, layers.token_size * itemsize, _most_tokens(layers))


def _most_tokens(layers: KVGroup) -> int:
    return _MAX_POOL_ROWS // (layers.token_size // layers.head_size)


def _position_bytes(spec: ModelSpec, settings: Settings, itemsize: int) -> int:
    """For each position of the context: every slot's token and share of a page number, and RoPE's angles."""
    pages = -(-len(spec.kv_groups) * settings.max_num_seqs // settings.page_size)
    angles = sum(one.head_size for one in spec.kv_groups) - spec.unrotated_size
    return 4 * (settings.max_num_seqs + pages) + angles * (4 if spec.rope_in_float32 else itemsize)


def choose_limits(settings: Settings, spec: ModelSpec, on_gpu: bool) -> GuessLimits | None:
    """The limits before anything is measured, or None if the worker will never run branches."""
    if settings.speculation in ("off", 0) or spec.method != "unmask" or spec.routing_block > 1:
        return None
    acceptance, auto = settings.dummy_acceptance, not isinstance(settings.speculation, int)
    only_ahead = settings.load_format == "dummy" and acceptance is None
    if only_ahead and not (auto and spec.causal_block and spec.causal_block <= SMALL_BLOCK):
        return None
    if isinstance(guesses := settings.speculation, int):
        guesses = guesses if acceptance is None else max(guesses, DUMMY_GUESSES)
        return GuessLimits(LOGIT_ROWS, guesses, acceptance=acceptance)
    if not on_gpu and acceptance is None:
        return None  # a CPU is bound by arithmetic from a few rows on
    keys_per_row = spec.active_projection_parameters // (2 * spec.layers * spec.query_size)
    return GuessLimits(_AUTO_ROWS, None, 0, keys_per_row, acceptance, only_ahead)


def branch_sizes(spec: ModelSpec, limits: GuessLimits) -> list[int]:
    """The rows of the graphs of speculative forwards."""
    block = spec.block_length or spec.causal_block or USUAL_BLOCK
    return [size for size in graph_sizes(spec, limits.rows) if size >= min(block, USUAL_BLOCK)]


def cheap_rows(seconds: dict[int, float]) -> tuple[int, int]:
    """`free_rows` and `ahead_rows`, from the time of a forward of each size, smallest first.

    Small blocks that go on without the host always run the block before too, which ordinary passes do about
    half as often. So those would have three quarters of the rows.
    """
    free = ahead = 0
    for size, own in seconds.items():
        ordinary = next(seconds[fewer] for fewer in seconds if 4 * fewer >= 3 * size)
        free = size if own <= _NEARLY_FREE * seconds[min(seconds)] else free
        ahead = size if own <= ordinary + _HOST_WAIT_S else ahead
    return free, ahead
