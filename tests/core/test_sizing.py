"""A worker's Capacity, from round numbers: a row of a step takes 1 byte, and a token's KV 10."""

import pytest

from sangam.core.errors import ConfigError
from sangam.core.scheduling.capacity import Capacity
from sangam.core.scheduling.sizing import GIB, MemoryBudget, SlidingLayers, fit_capacity
from sangam.core.settings import Settings


def fit(available, role="colocated", pool_share=1.0, most_tokens=10**6, **changes):
    options = {"page_size": 16, "max_num_seqs": 8, "token_budget": 300, "prefill_token_budget": 460}
    memory = MemoryBudget("cpu", available, pool_share)
    return fit_capacity(Settings(**options | changes), role, 100, memory, lambda rows: rows, 10, most_tokens)


def test_the_pool_gets_what_the_roles_largest_step_leaves():
    assert fit(400 + 20 * 160) == Capacity(20, 16, 8, 300, 100)
    assert fit(400 + 20 * 160, "prefill") == Capacity(19, 16, 8, 460, 100)


@pytest.mark.parametrize(
    ("options", "pages", "max_length"),
    [
        ({"available": 10**6}, 8 * 7, 100),  # no more than all slots can fill
        ({"available": 3600, "pool_share": 0.5}, 10, 100),
        ({"available": 3600, "pool_share": 0.1}, 7, 100),  # but always the longest request
        ({"available": 3600, "kv_cache_tokens": 40}, 3, 48),
        ({"available": 3600, "most_tokens": 140}, 8, 100),
    ],
)
def test_the_pools_bounds(options, pages, max_length):
    capacity = fit(**options)
    assert (capacity.pages, capacity.max_length) == (pages, max_length)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"available": 399}, "lower --token-budget"),
        ({"available": 400 + 7 * 160 - 1}, "lower --max-model-len"),
        ({"available": 3600, "kv_cache_tokens": 321}, "lower --kv-cache-tokens"),
    ],
)
def test_too_little_memory_names_the_flag_to_lower(options, remedy):
    with pytest.raises(ConfigError, match=remedy):
        fit(**options)


def fit_causal(gib, own=2**18, kv_kib=144, sliding=None, pool_share=1.0, **options):
    """`gib` are left after the activations."""
    memory, length = MemoryBudget("cuda", int(gib * GIB), pool_share), options.get("max_model_len", own)
    sizes = {"chunked": True, "position_bytes": 2048, "sliding": sliding}
    return fit_capacity(Settings(**options), "colocated", length, memory, lambda _: 0, kv_kib * 1024, **sizes)


def test_a_block_causal_step_is_the_same_whatever_the_context():
    assert {fit_causal(60, own).step_rows for own in (4096, 2**15, 2**18)} == {12288}


@pytest.mark.parametrize(
    ("gib", "pool_share", "context"), [(60, 1, 2**18), (5, 1, 30720), (5, 0.5, 15360), (0.7, 0.5, 4096)]
)
def test_the_default_context_shrinks_to_fit_memory_and_then_fits_a_little_less(gib, pool_share, context):
    assert fit_causal(gib, pool_share=pool_share).max_length == context
    assert fit_causal(0.9 * gib, pool_share=pool_share, max_model_len=context).max_length == context


@pytest.mark.parametrize(("gib", "context"), [(0.58, 4096), (0.1, 640)])
def test_a_short_context_may_take_all_the_memory(gib, context):
    assert fit_causal(gib, pool_share=0.5).max_length == context


def test_a_context_that_was_asked_for_does_not_shrink():
    with pytest.raises(ConfigError, match="lower --max-model-len"):
        fit_causal(5, max_model_len=2**18)


@pytest.mark.parametrize(
    ("gib", "options", "context", "requests"),
    [
        (18, {}, 2**17, 64),
        (18, {"max_model_len": 2**18}, 2**18, 50),
        (18, {"kv_cache_tokens": 2**18}, 2**18, 50),
        (18, {"max_num_seqs": 8}, 2**18, 8),
        (2, {}, 2**14, 7),
    ],
)
def test_diffusion_gemmas_pools_hold_a_long_context_and_many_short_requests(gib, options, context, requests):
    capacity = fit_causal(gib, kv_kib=20, sliding=SlidingLayers(1024, 256, 200 * 1024), **options)
    assert capacity.max_length >= context
    assert min(capacity.pages, capacity.sliding.pages) >= requests * capacity.pages_for(1100)
    assert (20 * capacity.pages + 200 * capacity.sliding.pages) * 128 + 2 * capacity.max_length <= gib * 2**20
