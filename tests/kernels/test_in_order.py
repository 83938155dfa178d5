"""The operations of --deterministic give a row the same bits in a step of any shape."""

import numpy as np
import pytest
import torch
from engines import FUSED_DEVICE as DEVICE
from fused_kernels import HALF, ON_GPU, fused, randn
from invariance import check_attention, check_experts, check_product, check_sampler, differing_counts

from sangam.kernels.attention.tables import AttentionShape
from sangam.kernels.exact.backend import ExactKernels
from sangam.kernels.experts.gating import Gating
from sangam.kernels.experts.tables import Experts
from sangam.kernels.rowwise.reference import unit_rows

COUNTS = (1, 8, 32, 100, 300, 1500) if ON_GPU else (1, 40)
SHAPES = {
    "full": (AttentionShape(2, 1, 32), 0),
    "block-causal": (AttentionShape(2, 1, 32), 4),
    "sliding": (AttentionShape(2, 1, 32, 1.0, 150), 1),
}
ON_A_GPU = pytest.mark.gpu


@pytest.fixture(autouse=True)
def interpreted_products_in_float64(monkeypatch):
    """Unlike a GPU's, the rounding of NumPy's products depends on a row's place in its tile."""
    matmul = np.matmul
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: matmul(a, b, dtype=np.float64).astype(dtype))


@pytest.mark.parametrize(
    ("kind", "dtype", "hopper", "page_size"),
    [
        *((kind, HALF, True, 128) for kind in SHAPES),
        pytest.param("full", HALF, False, 16, marks=ON_A_GPU),
        pytest.param("full", torch.float32, True, 128, marks=ON_A_GPU),
        pytest.param("block-causal", torch.float32, False, 16, marks=ON_A_GPU),
    ],
)
def test_fused_attention(kind, dtype, hopper, page_size):
    (shape, block), kernels = SHAPES[kind], fused(dtype=dtype, hopper=hopper, deterministic=True)
    assert check_attention(kernels.attention_for(shape), randn(0, dtype=dtype), block, page_size) == []


@ON_A_GPU
def test_the_fastest_attention_does_depend_on_the_step():
    attention = fused(hopper=True, dtype=HALF).attention_for(SHAPES["full"][0])
    assert "a branch at 116" in check_attention(attention, randn(0, dtype=HALF))


@pytest.mark.parametrize(("epilogue", "biased"), [("store", True), ("add", False), ("silu", False)])
@pytest.mark.parametrize(("dtype", "outputs"), [(HALF, 128), (HALF, 134), (torch.float32, 70)])
def test_fused_products(dtype, outputs, epilogue, biased):
    kernels = fused(dtype=dtype, hopper=True, deterministic=True)
    weight = randn(outputs, 200, dtype=dtype) / 14
    assert check_product(kernels, weight, weight, epilogue, COUNTS, biased) == []


def test_a_fused_product_with_transposed_weights():
    weight = randn(260, 64, dtype=HALF).T / 16
    assert not weight.is_contiguous()
    assert check_product(fused(hopper=True, deterministic=True), weight, weight, "store", COUNTS) == []


def mixture(dtype, device):
    gating = Gating(experts=12, chosen=3, shared=1, sigmoid=True, normalized=True)
    shapes = (12, 272), (13, 2 * 40, 272), (13, 272, 40)
    scorer, *stacks = (torch.randn(shape, device=device).to(dtype) / 8 for shape in shapes)
    return Experts(gating, scorer, None, *stacks)


@ON_A_GPU
@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_fused_experts_and_sampler(dtype):
    kernels = fused(dtype=dtype, hopper=True, deterministic=True)
    assert check_experts(kernels, mixture(dtype, DEVICE), COUNTS) == []
    assert check_sampler(kernels, randn(0, dtype=dtype), 50_001, (1, 7, 64)) == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_cpus_operations_on_several_threads(dtype, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(3)
    kernels, weight, counts = ExactKernels(), torch.randn(310, 1000).to(dtype) / 30, (1, 2, 7, 40, 300)
    for epilogue in ("store", "add", "silu", "gelu"):
        assert check_product(kernels, weight, weight, epilogue, counts) == []
    assert check_experts(kernels, mixture(dtype, "cpu"), counts) == []
    hidden = torch.randn(max(counts), 4100).to(dtype)
    assert differing_counts(lambda rows: unit_rows(hidden[rows].clone(), 1e-6), counts) == []
    assert check_sampler(kernels, weight, 40_001, (1, 5)) == []
    for shape, block in SHAPES.values():
        assert check_attention(kernels.attention_for(shape), weight, block, 16) == []
