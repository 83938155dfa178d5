"""Attention with sliding windows, wide heads and long contexts."""

import math

import numpy as np
import pytest
import torch
from engines import FUSED_DEVICE as DEVICE
from fused_kernels import HALF, ON_GPU, TOLERANCE, fused

from sangam.kernels.attention import reference
from sangam.kernels.attention.tables import AttentionShape, AttentionWork, PagedKV, Span
from sangam.kernels.attention.tiling import RECORD, USUAL_PARTS
from sangam.kernels.backend import Kernels


def visible(rows, keys, block, window):
    """The mask, [rows, keys], of a span whose rows are its last positions."""
    at, key = torch.arange(keys - rows, keys)[:, None], torch.arange(keys)
    start = at // block * block if block else torch.full_like(at, keys - rows)
    return (key < start + (block or rows)) & (key > start - (window or keys + 1))


def problem(attention, lengths, page_size, dtype):
    """The arguments for spans of (rows, keys, block), and the exact result.

    Keys that no row sees are NaN, and pages of nothing else have an entry that is out of range.
    """
    torch.manual_seed(0)
    heads, kv_heads, head_size, scale, window = attention.shape
    width = max(math.ceil(keys / page_size) for _, keys, _ in lengths)
    table = torch.randperm(len(lengths) * width).int().view(-1, width)
    pool = torch.randn(2, 2, table.numel(), kv_heads, page_size, head_size).to(dtype)
    scale = scale or head_size**-0.5
    queries = torch.randn(sum(rows for rows, *_ in lengths), heads, head_size) * 2 / scale / head_size**0.5
    queries, spans, limits, expected = queries.to(dtype), [], [], []
    for slot, (rows, keys, block) in enumerate(lengths):
        seen, at = visible(rows, keys, block, window), torch.arange(width * page_size)
        pages, offsets = table[slot, at // page_size], at % page_size
        key, value = pool[1, :, pages, :, offsets][:keys].double().unbind(1)
        query = queries[len(limits) :][:rows].double().unflatten(1, (kv_heads, -1))
        scores = torch.einsum("rhgd,khd->hgrk", query, key).masked_fill(~seen, -math.inf) * scale
        expected.append(torch.einsum("hgrk,khd->rhgd", scores.softmax(-1), value).flatten(1))
        first = int(seen[0].int().argmax())
        unseen = (at < first) | (at >= keys)
        pool[1, 0, pages[unseen], :, offsets[unseen]] = math.nan
        table[slot, : first // page_size] = 1 << 20
        spans.append(Span(len(limits), rows, slot, keys, block))
        limits += [(row // block + 1) * block if block else keys for row in range(keys - rows, keys)]
    tiles = np.zeros(attention.table_size(len(limits), len(spans)), np.int32)
    attention.fill_table(spans, len(limits), tiles)
    work = AttentionWork(spans, torch.from_numpy(tiles).to(DEVICE), torch.tensor(limits).int().to(DEVICE))
    kv = PagedKV(pool.to(DEVICE), table.to(DEVICE))
    return (queries.flatten(1).to(DEVICE), work, kv, 1), torch.cat(expected)


def check(attention, lengths, page_size, dtype, tolerance):
    arguments, expected = problem(attention, lengths, page_size, dtype)
    out = torch.full_like(arguments[0], math.nan)
    attention.run(*arguments, out)
    torch.testing.assert_close(out.cpu().double(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("window", [0, 1, 24])
@pytest.mark.parametrize("mask_size", [300, 1 << 24])
def test_the_reference_sees_just_its_window(window, mask_size, monkeypatch):
    monkeypatch.setattr(reference, "_MASK_SIZE", mask_size)
    lengths = [(40, 40, 1), (30, 100, 1), (16, 87, 0), (16, 20, 0), (1, 64, 1), (10, 70, 4)]
    check(Kernels().attention_for(AttentionShape(4, 2, 16, 1.0, window)), lengths, 8, torch.float32, 1e-5)


@pytest.mark.parametrize(
    ("dtype", "hopper", "page_size"),
    [(HALF, True, 128), (HALF, False, 16), (torch.float32, False, 32)],
    ids=["tma", "small-pages", "float32"],
)
@pytest.mark.parametrize(("group", "head_size"), [(2, 256), (8, 512)])
def test_the_large_heads_of_diffusion_gemma(group, head_size, dtype, hopper, page_size):
    window = (1024 if ON_GPU else 150) if head_size == 256 else 0
    shape = (
        AttentionShape(16, 16 // group, head_size, 1.0, window)
        if ON_GPU
        else AttentionShape(2, 1, head_size, 1.0, window)
    )
    attention = fused(dtype=dtype, hopper=hopper, processors=132 if ON_GPU else 4).attention_for(shape)
    steps = [[(8, 300, 0)], [(70, 290, 1), (66, 210, 0), (3, 3, 1)]]  # split keys; wide tiles
    if ON_GPU:
        steps += [[(256, 1500, 0)], [(256, 900 + 150 * at, at % 2) for at in range(7)] + [(1500, 1500, 1)]]
    for lengths in steps:
        check(attention, lengths, page_size, dtype, 2 * TOLERANCE[dtype])


@pytest.mark.parametrize("window", [0, 1, 200])
def test_a_window_over_small_heads(window):
    shape = AttentionShape(4, 1, 128 if ON_GPU else 32, window=window)
    attention = fused(dtype=HALF, hopper=True, processors=4).attention_for(shape)
    check(attention, [(100, 400, 1), (32, 333, 1), (70, 300, 4), (5, 390, 0)], 128, HALF, TOLERANCE[HALF])


def test_a_lone_long_decode_has_more_parts_than_one_merge_reads_at_once():
    attention = fused(dtype=HALF, hopper=True).attention_for(AttentionShape(2, 1, 32))
    arguments, _ = problem(attention, [(4, 11_000, 1)], 128, HALF)
    assert arguments[1].tiles[RECORD + 7] == 10 > USUAL_PARTS
    check(attention, [(4, 11_000, 1)], 128, HALF, TOLERANCE[HALF])


@pytest.mark.gpu
@pytest.mark.parametrize("block", [0, 4])
def test_prefills_leave_multiprocessors_to_many_decodes(block):
    attention = fused(dtype=HALF, hopper=True).attention_for(AttentionShape(16, 16, 128))
    lengths = [(700, 700, block), (1100, 1100, block), *((32, 300 + 20 * at, block) for at in range(40))]
    arguments, _ = problem(attention, lengths, 128, HALF)
    assert 0 < arguments[1].tiles[attention.tiling.offsets(len(arguments[0]))[1] + 1] < 132
    check(attention, lengths, 128, HALF, TOLERANCE[HALF])
