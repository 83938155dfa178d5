"""The LoRA kernels and their reference, against each row's product with its own adapter's whole matrix."""

from itertools import accumulate

import numpy as np
import pytest
import torch
from fused_kernels import DEVICE, HALF, HAS_HOPPER, TOLERANCE, fused, poisoned, randn
from hypothesis import given
from hypothesis import strategies as st

from sangam.kernels.backend import Kernels
from sangam.kernels.lora.tables import CHUNK, TILE_ROWS, AdapterScratch, AdapterStack, AdapterTiles
from sangam.kernels.matmul.reference import activate


def table_for(adapters, count):
    table = np.zeros(AdapterTiles.table_size(len(adapters), count), np.int32)
    AdapterTiles.fill(np.array(adapters, np.int32), table)
    return torch.from_numpy(table).to(DEVICE)


def random_stack(chunks, parts, inputs, outputs, dtype):
    return AdapterStack(
        randn(sum(chunks), parts, CHUNK, inputs, dtype=dtype) / inputs**0.5,
        randn(sum(chunks), CHUNK, outputs, dtype=dtype) / 8,
        torch.tensor([0, 0, *accumulate(chunks)], dtype=torch.int32, device=DEVICE),
        max(chunks),
        (outputs // 2, outputs // 4 * 3) if parts == 3 else None,
    )


def change_of(stack, x, adapters):
    change, adapters = x.new_zeros(len(x), stack.b.shape[2]).double(), torch.tensor(adapters)
    for adapter in adapters.unique():
        rows, chunks = adapters == adapter, slice(*stack.starts[adapter : adapter + 2].tolist())
        for part in range(stack.a.shape[1]):
            a, b = stack.a[chunks, part].flatten(0, 1), stack.b[chunks].flatten(0, 1)
            outputs = stack.outputs_of(part)
            change[rows, outputs] = x[rows].double() @ a.double().T @ b.double()[:, outputs]
    return change


def check(kernels, chunks, parts, inputs, outputs, dtype, adapters, rows=slice(0, None)):
    """Twice, since a launch must leave its counters ready for the next."""
    torch.manual_seed(0)
    stack, own = random_stack(chunks, parts, inputs, outputs, dtype), adapters[rows]
    tiles = AdapterTiles(table_for(adapters, len(chunks)), rows.start)
    scratch = AdapterScratch.new(len(adapters), max(chunks) + 1, len(chunks), stack.a)
    scratch.low.fill_(torch.nan), scratch.partial.fill_(torch.nan)
    for _ in range(2):
        x, out = randn(len(own), inputs, dtype=dtype), randn(len(own), outputs, dtype=dtype)
        expected = out + change_of(stack, x, own)
        gated = poisoned(len(own), outputs // 2, dtype=dtype) if parts == 2 else None
        kernels.lora_shrink(x, stack, tiles, scratch)
        kernels.lora_expand(scratch, stack, tiles, out, gated, "gelu")
        result, expected = (out, expected) if gated is None else (gated, activate(expected, "gelu"))
        assert (result - expected).abs().max() <= TOLERANCE[dtype] * expected.abs().max()


# Runs of rows, as passes give them. The second adapter leaves the layer alone.
MIXED = [3] * 5 + [0] * 7 + [1] * 50 + [2] * 3 + [3] * 2 + [1] * 20


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize(
    ("chunks", "parts", "inputs", "outputs", "dtype", "rows"),
    [
        ([1, 0, 1], 3, 96, 160, HALF, slice(0, None)),
        ([1, 0, 3], 2, 40, 100, torch.float32, slice(0, None)),  # more ranks than one launch takes
        ([1, 0, 1], 1, 1100, 523, HALF, slice(10, 70)),  # as for a part of the logits
    ],
)
def test_each_row_gets_its_own_adapter(backend, chunks, parts, inputs, outputs, dtype, rows):
    kernels = Kernels() if backend == "reference" else fused(hopper=HAS_HOPPER)
    check(kernels, chunks, parts, inputs, outputs, dtype, MIXED, rows)


def test_a_step_may_have_more_tiles_than_programs():
    check(fused(), [1] * 4, 1, 16, 16, torch.float32, [4, 3, 2, 1, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("hopper", [False, True])
@pytest.mark.parametrize("chunks", [[1] * 8, [1, 0, 8, 2, 4, 1, 1, 5]], ids=["rank 16", "mixed ranks"])
@pytest.mark.parametrize(
    ("parts", "inputs", "outputs"), [(3, 4096, 12288), (2, 4096, 24576), (1, 12288, 4096)]
)
def test_at_the_shapes_of_llada(hopper, chunks, parts, inputs, outputs):
    adapters = [index % 9 for index in range(40) for _ in range(32)] + [3] * 1500
    check(fused(hopper=hopper), chunks, parts, inputs, outputs, HALF, adapters)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 150)), min_size=1, max_size=12))
def test_the_table_holds_every_row_once_under_its_adapter(runs):
    adapters = [adapter for adapter, rows in runs for _ in range(rows)]
    table = table_for(adapters, max(adapters))
    tiles = table[1:].view(-1, 1 + TILE_ROWS)[: table[0]].tolist()
    listed = [(row, adapter) for adapter, *rows in tiles for row in rows if row >= 0]
    assert sorted(listed) == list(enumerate(adapters))
