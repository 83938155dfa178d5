"""The grouped products of a mixture of experts against their reference."""

import math
from dataclasses import replace

import pytest
import torch
from engines import FUSED_DEVICE as DEVICE
from fused_kernels import HALF, ON_GPU, TOLERANCE, fused, poisoned, randn
from triton.runtime import interpreter

from sangam.kernels.experts.gating import Gating
from sangam.kernels.experts.kernel import sort_by_expert
from sangam.kernels.experts.product_kernel import pack_tiles
from sangam.kernels.experts.reference import choose_experts, mix_experts
from sangam.kernels.experts.tables import TILE_RECORD, Experts, ExpertScratch
from sangam.kernels.fp8 import FP8, FP8Matrix

GROUPED = {"sigmoid": True, "biased": True, "normalized": True, "scale": 2.5, "shared": 1}
SOFTMAX = Gating(experts=5, chosen=3)
SIGMOID = Gating(experts=9, chosen=3, groups=3, kept_groups=2, **GROUPED)
LLADA_MOE = Gating(experts=64, chosen=8)
LLADA2 = Gating(experts=256, chosen=8, groups=8, kept_groups=4, **GROUPED)
RESCALED = Gating(experts=3, chosen=2, normalized=True, rescaled=True)
GEMMA = replace(RESCALED, experts=128, chosen=8)
POOLED = Gating(experts=9, chosen=2, capacity=3, block=4, **GROUPED)
LLADA2_2 = Gating(experts=256, chosen=8, capacity=48, block=32, **GROUPED)
needs_fp8 = pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 9), reason="needs FP8")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_experts(gating, hidden, width, dtype):
    return Experts(
        gating,
        scorer=randn(gating.experts, hidden, dtype=dtype) * hidden**-0.5,
        bias=0.1 * randn(gating.experts) if gating.biased else None,
        gate_up=randn(gating.all_experts, 2 * width, hidden, dtype=dtype) * hidden**-0.5,
        down=randn(gating.all_experts, hidden, width, dtype=dtype) * width**-0.5,
        activation="gelu" if gating.rescaled else "silu",
        factors=1 + randn(gating.experts).abs() if gating.rescaled else None,
    )


def in_fp8(experts):
    stacks = {}
    for name in ("gate_up", "down"):
        dense = getattr(experts, name)
        stacks[name] = FP8Matrix(dense.to(FP8), dense[..., 0].float())
        for expert, matrix in enumerate(dense):
            stacks[name].at(expert).store(matrix)
    return replace(experts, **stacks)


class Mixture:
    """The fused path, with buffers in which anything that is read before it is written shows."""

    def __init__(self, experts, rows, hopper=False):
        (_, hidden, width), dtype, pairs = (
            experts.down.shape,
            experts.scorer.dtype,
            rows * experts.gating.per_row,
        )
        self.kernels, self.experts = fused(hopper=hopper), experts
        self.scratch = ExpertScratch.new(experts.gating, rows, DEVICE)
        for buffer in vars(self.scratch).values():
            buffer.fill_(math.nan if buffer.is_floating_point() else 0)
        self.buffers = poisoned(pairs, width, dtype=dtype), poisoned(pairs, hidden, dtype=dtype)

    def add(self, x, out, scored=None, epilogue="add"):
        scored = x if scored is None else scored
        self.kernels.mix_experts(x, scored, self.experts, self.scratch, *self.buffers, out, epilogue)
        return out

    def picks(self):
        return self.scratch.picks.view(self.experts.gating.per_row, -1).T


def assert_like_the_reference(experts, rows, hopper):
    x, scored, start = randn(3, rows, experts.scorer.shape[1], dtype=experts.scorer.dtype)
    rounds, epilogue = isinstance(experts.down, FP8Matrix), "store" if experts.gating.rescaled else "add"
    mixture, expected = Mixture(experts, rows, hopper), 0.1 * start.float()
    actual = mixture.add(x, 0.1 * start, scored, epilogue)
    exact = (
        experts if rounds else replace(experts, gate_up=experts.gate_up.float(), down=experts.down.float())
    )
    mix_experts(x.float(), scored, exact, None, None, None, expected, epilogue)
    # Among thousands of rows, rounding tips a close call between two experts.
    alike = (mixture.picks().sort().values == choose_experts(scored, experts)[0].sort().values).all(1)
    assert (~alike).sum() <= (1 + rows // 500) * experts.gating.block * ON_GPU
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    # Where the inputs of the second product differ a little, some round to the next code.
    assert errors[alike].max() < (0.05 if rounds else TOLERANCE[x.dtype])


@pytest.mark.parametrize(
    ("gating", "rows", "dtype", "hopper"),
    [
        (SOFTMAX, 1, HALF, True),
        (SOFTMAX, 11, torch.float32, False),
        (SOFTMAX, 81, HALF, True),
        (SIGMOID, 19, HALF, False),
        (SIGMOID, 26, HALF, True),
        (POOLED, 14, HALF, True),
        (RESCALED, 7, torch.float32, False),
    ],
)
def test_uneven_sizes(gating, rows, dtype, hopper):
    assert_like_the_reference(random_experts(gating, 144, 48, dtype), rows, hopper)


@needs_fp8
@pytest.mark.parametrize(("rows", "hopper"), [(3, True), (17, True), (17, False), (100, True)])
def test_fp8_inputs(rows, hopper, monkeypatch):
    def convert(values, source, target, rounding, plain=interpreter._convert_float):
        """The interpreter's own rounding loses the carry into the exponent."""
        if target.is_fp8():
            return torch.tensor(values).to(FP8).view(torch.uint8).numpy()
        return plain(values, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    assert_like_the_reference(in_fp8(random_experts(RESCALED, 144, 176, HALF)), rows, hopper)


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", [True, False], ids=["hopper", "portable"])
@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=needs_fp8)], ids=["half", "fp8"])
@pytest.mark.parametrize(
    ("gating", "hidden", "width"),
    [(LLADA_MOE, 2048, 1024), (LLADA2, 2048, 512), (LLADA2_2, 2048, 512), (GEMMA, 2816, 704)],
    ids=["llada-moe", "llada2", "llada2.2", "gemma"],
)
def test_the_real_sizes(gating, hidden, width, fp8, hopper):
    experts = random_experts(gating, hidden, width, HALF)
    for rows in (32, 300, 700, 1300, 8191):
        assert_like_the_reference(in_fp8(experts) if fp8 else experts, rows, hopper)


def test_a_block_keeps_to_its_pool_whatever_the_padding_holds():
    experts, x = random_experts(POOLED, 64, 32, HALF), randn(12, 64, dtype=HALF)
    x[8:] = math.nan
    mixture = Mixture(experts, len(x))
    mixture.add(x, torch.zeros_like(x))
    picks = mixture.picks()[:, : POOLED.chosen].long()
    assert torch.equal(picks, choose_experts(x, experts)[0][:, : POOLED.chosen])
    free = choose_experts(x, replace(experts, gating=replace(POOLED, capacity=0)))[0][:, : POOLED.chosen]
    for block in (slice(4), slice(4, 8)):
        assert len(picks[block].unique()) <= POOLED.capacity < len(free[block].unique())


@pytest.mark.parametrize("gating", [SOFTMAX, SIGMOID], ids=["softmax", "sigmoid"])
def test_a_row_of_garbage_gets_real_experts_and_harms_no_other(gating):
    experts, x = random_experts(gating, 64, 32, HALF), randn(5, 64, dtype=HALF)
    clean = Mixture(experts, 5).add(x, torch.zeros_like(x))
    x[1], x[2, 0], x[3] = math.nan, math.inf, 0
    mixture = Mixture(experts, 5)
    assert torch.equal(mixture.add(x, torch.zeros_like(x))[[0, 4]], clean[[0, 4]])
    for picks in mixture.picks().tolist():
        assert len(set(picks).intersection(range(gating.all_experts))) == gating.per_row
    assert torch.equal(mixture.picks()[3].long(), choose_experts(x[3:4], experts)[0][0])  # all scores tie


@pytest.mark.parametrize("shares", [[1, 1, 1, 1, 1], [0, 50, 0, 1, 1], [0, 0, 0, 1, 1]], ids=str)
def test_the_tiles_cover_each_pair_once_however_the_rows_crowd(shares):
    rows, tile_rows = 70, 2  # so that every loop of the kernel goes round more than once
    picks = torch.multinomial(torch.tensor(shares).float().expand(rows, -1), 2).T.flatten().int().to(DEVICE)
    order = torch.zeros_like(picks)
    tiles = picks.new_full((len(picks) // tile_rows + len(shares) + 1, TILE_RECORD), -1)
    sort_by_expert[len(shares),](picks, order, tiles, rows, tile_rows, 2, 32, False)
    *records, beyond = tiles.tolist()
    assert beyond == [-1] * TILE_RECORD and min(record[0] for record in records) == 0
    covered = [
        (pair, expert) for expert, first, end, _ in records for pair in order[first:end][:tile_rows].tolist()
    ]
    assert sorted(covered) == list(enumerate(picks.tolist()))
    packed = torch.full_like(tiles, -1)
    pack_tiles[1,](tiles, packed, len(records), 32, False)
    filled = [record for record in records if record[1] < record[2]]
    assert packed[0, 0] == len(filled) < len(records) and packed[1 : 1 + len(filled)].tolist() == filled


@pytest.mark.gpu
def test_a_graph_follows_new_rows_to_the_bit():
    experts, x = random_experts(LLADA_MOE, 2048, 1024, HALF), randn(512, 2048, dtype=HALF)
    mixture = Mixture(experts, len(x), hopper=torch.cuda.get_device_capability()[0] == 9)
    out, graph = mixture.add(x, torch.zeros_like(x)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mixture.add(x, out.zero_())
    x.normal_()
    graph.replay()
    assert torch.equal(out, mixture.add(x, torch.zeros_like(x)))
