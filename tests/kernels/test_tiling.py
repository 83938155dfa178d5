"""The host's lists of attention tiles, at an H100's size."""

import random

import numpy as np
import pytest
import torch

pytest.importorskip("triton")
from sangam.kernels.attention.launch import choose_tiling
from sangam.kernels.attention.tables import AttentionShape, Span
from sangam.kernels.attention.tiling import RECORD
from sangam.kernels.gpu import GPU

SLIDING, FULL = AttentionShape(16, 8, 256, 1.0, 1024), AttentionShape(16, 2, 512, 1.0)


def tiles_for(shape, lengths):
    """`lengths` are each span's rows, its keys and perhaps its block."""
    tiling = choose_tiling(shape, torch.bfloat16, GPU(hopper=True, processors=132))
    starts = np.cumsum([0] + [rows for rows, *_ in lengths]).tolist()
    spans = [Span(starts[slot], rows, slot, *rest) for slot, (rows, *rest) in enumerate(lengths)]
    table = np.zeros(tiling.table_size(starts[-1], len(spans)), np.int32)
    tiling.fill_table(spans, starts[-1], table)
    lists = (table[at + RECORD :][: table[at] * RECORD] for at in tiling.offsets(starts[-1]))
    return tiling, *(records.reshape(-1, RECORD).tolist() for records in lists)


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 32), (28, 4), (32, 8), (9, 3)])
def test_every_row_meets_each_of_its_keys_once(heads, kv_heads):
    rng = random.Random(0)
    for _ in range(200):
        lengths = [(length, length) for length in rng.sample(range(1, 4000), rng.choice([0, 1, 1, 2]))]
        lengths += [(rng.choice([4, 32, 64]), rng.randrange(64, 4000)) for _ in range(rng.choice([1, 2, 9]))]
        tiling, merges, wide, narrow = tiles_for(AttentionShape(heads, kv_heads, 128), lengths)
        reached = [np.zeros(rows * tiling.group, int) for rows, _ in lengths]
        for tiles, shape in ((wide, tiling.wide), (narrow, tiling.narrow)):
            for _, begin, end, slot, first_key, end_key, _, _ in tiles:
                rows = reached[slot][begin:end][: shape.rows]
                assert (rows == first_key).all()
                rows[:] = end_key
        assert all((rows == keys).all() for rows, (_, keys) in zip(reached, lengths, strict=True))
        merged = [(*merge[:3], merge[6] + part) for merge in merges for part in range(merge[7])]
        assert merged == [(*tile[:3], tile[6]) for tile in narrow if tile[6] >= 0]
        assert [part for *_, part in merged] == list(range(len(merged))) and len(merged) <= tiling.parts


@pytest.mark.parametrize(("rows", "wide_tiles"), [(600, 33), (620, 33), (1824, 99), (2200, 121)])
def test_a_lone_prefill_leaves_no_last_wave_of_a_few_wide_tiles(rows, wide_tiles):
    _, _, wide, _ = tiles_for(AttentionShape(28, 4, 128), [(rows, rows)])
    assert len(wide) == wide_tiles


@pytest.mark.parametrize("shape", [SLIDING, FULL, AttentionShape(32, 8, 128)], ids=["sliding", "full", "gqa"])
def test_tiles_cover_each_window_and_nothing_before_it(shape):
    rng = random.Random(0)
    for _ in range(60):
        sizes = rng.choices([1, 32, 65, 256, 700], k=rng.choice([1, 2, 3, 8]))
        lengths = [
            (rows, rows + rng.randrange(rng.choice([9, 2000, 262_144])), rng.randrange(2)) for rows in sizes
        ]
        tiling, _, wide, narrow = tiles_for(shape, lengths)
        for slot, (rows, keys, causal) in enumerate(lengths):
            at = keys - rows + np.arange(rows).repeat(tiling.group)
            starts, limits = (at, at + 1) if causal else (np.full_like(at, at[0]), np.full_like(at, keys))
            needed = np.maximum(starts + 1 - (shape.window or keys), 0)
            covered = np.zeros_like(needed)
            for tiles, size in ((wide, tiling.wide.rows), (narrow, tiling.narrow.rows)):
                for _, begin, end, _, first_key, end_key, _, _ in (one for one in tiles if one[3] == slot):
                    own = slice(begin, min(begin + size, end))
                    assert needed[0] <= first_key < end_key <= keys
                    covered[own] += (
                        np.minimum(limits[own], end_key) - np.maximum(needed[own], first_key)
                    ).clip(0)
            assert (covered == limits - needed).all()
        assert sum(tile[6] >= 0 for tile in narrow) <= tiling.parts


@pytest.mark.parametrize(
    ("shape", "rows", "keys"),
    [
        (SLIDING, 256, 1279),
        (FULL, 256, 800),
        (AttentionShape(32, 8, 128), 4, 262_144),
        (AttentionShape(32, 8, 128), 128, 32_000),
    ],
)
def test_a_lone_pass_has_work_for_the_whole_gpu(shape, rows, keys):
    tiling, _, wide, narrow = tiles_for(shape, [(rows, keys)])
    assert not wide and len(narrow) * tiling.narrow.slices * shape.kv_heads >= 128
