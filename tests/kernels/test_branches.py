"""Speculation's kernels against their references: drafting, attention in ranges, and verifying."""

import math
import random

import numpy as np
import pytest
import torch
from engines import FUSED_DEVICE as DEVICE
from fused_kernels import HALF, ON_GPU, TOLERANCE, fused, poisoned, randn

from sangam.core.request.branches import WIDEST_BLOCK
from sangam.core.request.state import MASKED, pinned
from sangam.core.step import NOT_FINITE
from sangam.kernels.attention.tables import AttentionWork, PagedKV, Span
from sangam.kernels.backend import Kernels
from sangam.kernels.sampling.tables import Candidates, PassCounts, PassRule
from sangam.kernels.speculation.tables import RANK_SETS, BranchRecord, BranchTables, Guessing

SLOTS, LENGTH, PAGE, RULES = 6, 256, 16, 12


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def random_requests(draw):
    """Their tokens, their records with an unused one after them, and the sampler's tables."""
    tokens, records, counts, rules, row = [], [], [], [], 0
    for slot in range(SLOTS):
        crosses = slot % 2
        width = draw.choice([1, 4, 4, 8] if crosses else [5, 32, WIDEST_BLOCK])
        start = width * draw.randrange(2)
        end = start + width * (draw.randint(1, 4) if crosses else 1)
        settled = draw.randint(start, min(end, start + 2 * width))
        open_end = settled + (start - settled) % width
        kinds = [MASKED, MASKED, MASKED, pinned(1), 2]
        own = [draw.choice(kinds) if at < open_end else MASKED for at in range(settled, LENGTH)]
        tokens.append([3] * settled + own)
        copies, beyond, fewest = draw.randint(1, 5), crosses * draw.randrange(2), draw.choice([1, 1, 2])
        part, assumed = 8 if width == 32 else width, draw.choice([0, 0, 0, 2])
        shape = width, start, end, part, end, crosses, copies, beyond
        records.append(BranchRecord(slot, row, *shape, len(rules), RULES, 4, slot > 2, fewest > 1, assumed))
        row += width * (crosses + copies + 2 * beyond)
        rule = PassRule(draw.choice([0.95, math.inf]), draw.choice([0, 0, 0.2]), draw.choice([0, 1]))
        most = fewest + (slot == 4)
        counts += [PassCounts(0, 0, fewest, most, draw.randrange(99), 7, 0) for _ in range(RULES)]
        rules += [rule] * RULES
    records.append([0] * len(BranchRecord._fields))
    sampler = Candidates(None, None, None, ints(counts), torch.tensor(rules, device=DEVICE))
    return ints(tokens), ints(records), sampler, row


def draft_and_verify(kernels, seed):
    """All that the two write. The model's predictions are those that the guesses came from, or nearly."""
    torch.manual_seed(seed)
    tokens, records, sampler, rows = random_requests(random.Random(seed))
    pages = torch.randperm(SLOTS * 256).int().view(SLOTS, -1).to(DEVICE)
    kv = PagedKV(torch.empty(1, 2, 1, 1, PAGE, 1), pages)
    choices, confidences = torch.randint(5, 9, (SLOTS, WIDEST_BLOCK)), torch.rand(SLOTS, WIDEST_BLOCK)
    kept = Guessing(ints([6] * SLOTS), choices.int().to(DEVICE), confidences.round(decimals=2).to(DEVICE))
    by_row = {name: ints([0] * rows) for name in ("tokens", "position", "kv_row", "limits", "rule")}
    by_row["ranges"] = ints([[0] * 3] * rows)
    tables = BranchTables(records, ints(RANK_SETS), LENGTH, **by_row)
    kernels.draft(tokens, kv, kept, tables, sampler)

    slots = (torch.arange(rows, device=DEVICE)[:, None] >= records[:-1, 1]).sum(1) - 1
    choice, confidence = (table[slots, tables.position % WIDEST_BLOCK] for table in kept[1:])
    confidence[(torch.rand(rows) < 0.03).to(DEVICE)] = 0.9
    confidence[(torch.rand(rows) < 0.01).to(DEVICE)] = math.nan
    out = ints([[0] * 4] * rows)
    kernels.verify(tokens, kept, tables, sampler, choice, confidence, out)
    return by_row | kept._asdict() | {"out": out, "canvas": tokens}


def test_drafting_and_verifying():
    passes = set()
    for seed in range(200 if ON_GPU else 4):
        expected = draft_and_verify(Kernels(), seed)
        torch.testing.assert_close(draft_and_verify(fused(), seed), expected, atol=0, rtol=0, equal_nan=True)
        passes.update(expected["out"][:, 3].tolist())
    assert passes >= {NOT_FINITE, 1, 2, 3}


@pytest.mark.parametrize(
    ("dtype", "hopper", "page_size"),
    [(HALF, True, 128), (HALF, False, 16), (torch.float32, False, 32)],
    ids=["tma", "small-pages", "float32"],
)
@pytest.mark.parametrize("group", [1, 4] if ON_GPU else [2])
def test_a_branch_sees_itself_and_the_cached_keys_outside_its_block(group, dtype, hopper, page_size):
    torch.manual_seed(0)
    kv_heads, head_size, first_scratch = (8, 128, 2048) if ON_GPU else (1, 32, 384)
    kernels = fused(group * kv_heads, kv_heads, head_size, dtype, hopper, 264 if ON_GPU else 16)
    width = (first_scratch + 128) // page_size
    table = torch.randperm(2 * width).int().view(2, -1).to(DEVICE)
    kv = PagedKV(randn(1, 2, 2 * width, kv_heads, page_size, head_size, dtype=dtype), table)
    keys = first_scratch - 9
    # For each block of rows: its slot, its rows, its limit, where the cached keys resume, and its own keys.
    blocks = [(0, 24, 100, 124, 24)] * 3 + [
        (1, 4, 8, 16, 0),
        (1, 4, 8, 16, 4),
        (1, 4, 12, 16, 0),
        (1, 4, 12, 16, 4),
    ]
    spans = [Span(0, 64, 0, keys), Span(64, 8, 0, keys), Span(72, 16, 1, 16)]
    queries, limits, ranges, expected = randn(88, group * kv_heads * head_size, dtype=dtype), [], [], []
    for slot, rows, limit, resume, own in blocks:
        first = first_scratch + len(limits)
        at = ints([*range(limit), *range(resume, 16 if slot else keys), *range(first, first + own)])
        key, value = kv.pool[0, :, table[slot, at // page_size], :, at % page_size].double().unbind(1)
        query = queries[len(limits) :][:rows].double().view(rows, kv_heads, group, -1)
        weights = (torch.einsum("rhgd,khd->hgrk", query, key) / head_size**0.5).softmax(-1)
        expected.append(torch.einsum("hgrk,khd->rhgd", weights, value).flatten(1))
        limits += [limit] * rows
        ranges += [(resume, first, first + own)] * rows
    hidden = ints([*range(100, 124), *range(keys, first_scratch)])
    kv.pool[0, 0, table[0, hidden // page_size], :, hidden % page_size] = math.nan

    tiles = np.zeros(kernels.attention_table_size(88, len(spans)), np.int32)
    kernels.fill_attention_table(spans, 88, tiles)
    assert tiles[0] > 0  # some tile's keys are split
    work = AttentionWork(spans, ints(tiles), ints(limits), ints(ranges))
    for backend in (Kernels(), kernels):
        backend.attention(queries, work, kv, 0, out := poisoned(*queries.shape, dtype=dtype))
        torch.testing.assert_close(
            out.double(), torch.cat(expected), atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype]
        )
