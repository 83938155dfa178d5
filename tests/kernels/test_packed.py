"""Packing quantized matrices, and their fused product against the dequantized weights."""

import pytest
import torch
from engines import FUSED_DEVICE as DEVICE
from fused_kernels import HALF, TOLERANCE, fused, poisoned, randn

from sangam.kernels.backend import Kernels
from sangam.kernels.experts.gating import Gating
from sangam.kernels.experts.reference import mix_experts
from sangam.kernels.experts.tables import Experts, ExpertScratch
from sangam.kernels.matmul.epilogue import is_gated
from sangam.kernels.matmul.reference import finish
from sangam.kernels.packed.codes import AT_LOAD, Codes, Scheme, quantize
from sangam.kernels.packed.matrix import PackedMatrix

SCHEMES = AT_LOAD | {
    "symmetric": Scheme("int4", 32, torch.float16),
    "shuffled": Scheme("int4", 32, torch.float16, zeros=True, order=1),
    "grouped int8": Scheme("int8", 64, torch.float16, zeros=True),
    "nvfp4": Scheme("fp4", 16, torch.float8_e4m3fn),
    "block fp8": Scheme("fp8", 128),
}
each_scheme = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_codes(scheme, outputs, inputs):
    def integers(*shape):
        return torch.randint(2**scheme.bits, shape, dtype=torch.uint8, device=DEVICE)

    codes, groups = integers(outputs, inputs), -(-inputs // (scheme.group or inputs))
    if scheme.kind == "fp8":
        codes[codes % 128 == 127] = 0  # NaN
    spread = {"int4": 6, "int8": 100, "fp4": 3, "fp8": 100}[scheme.kind]
    return Codes(
        scheme,
        codes,
        randn(outputs, groups, dtype=scheme.scale_dtype) if scheme.group else None,
        integers(outputs, groups) if scheme.zeros else None,
        (1 + torch.rand(outputs, device=DEVICE)) / spread / inputs**0.5,
        torch.randperm(inputs, device=DEVICE) // scheme.group if scheme.order else None,
    )


def packed(codes):
    matrix = PackedMatrix.new(codes.scheme, codes.codes.shape, codes.codes.shape[1], DEVICE)
    matrix.store(codes)
    return matrix


def test_float_codes_have_their_standard_values():
    codes = torch.arange(256, dtype=torch.uint8)[None]
    fp8 = codes.view(torch.float8_e4m3fn).float()
    assert Codes(Scheme("fp8"), codes).dequantize()[fp8.isfinite()].equal(fp8[fp8.isfinite()])
    positive = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert Codes(Scheme("fp4"), codes[:, :16]).dequantize().tolist() == [positive + [-v for v in positive]]


@pytest.mark.parametrize(("name", "error"), [("int4", 0.11), ("int8", 0.009), ("fp8", 0.03)])
def test_quantizing_loses_no_more_than_its_bits_explain(name, error):
    weights = randn(40, 300) * torch.logspace(-6, 3, 40, device=DEVICE)[:, None]
    weights[0] = 0
    restored = quantize(weights, AT_LOAD[name]).dequantize()
    assert not restored[0].any()
    assert ((restored - weights).norm(dim=1) / weights.norm(dim=1))[1:].mean() < error


@each_scheme
@pytest.mark.parametrize(("inputs", "ranks"), [(512, 1), (512, 2), (192, 2), (200, 1), (72, 3)])
def test_each_rank_packs_its_inputs_without_loss(scheme, inputs, ranks):
    codes, own = random_codes(scheme, 6, inputs), inputs // ranks
    for start in range(0, inputs, own):
        merged = PackedMatrix.new(scheme, (12, own), inputs, DEVICE)
        merged[1::2].store(codes, slice(start, start + own))
        assert merged[1::2].dequantize().equal(codes.dequantize()[:, start : start + own])


@each_scheme
@pytest.mark.parametrize(("inputs", "dtype"), [(200, torch.float32), (256, HALF)])
def test_unpacking(scheme, inputs, dtype):
    codes = random_codes(scheme, 72, inputs)
    for kernels in (Kernels(), fused()):
        kernels.unpack(packed(codes), out := poisoned(72, inputs, dtype=dtype))
        torch.testing.assert_close(out.float(), codes.dequantize(), rtol=TOLERANCE[dtype], atol=1e-7)


def assert_like_the_dequantized_product(kernels, codes, rows, dtype, epilogue):
    outputs, inputs = codes.codes.shape
    x, bias = randn(rows, inputs, dtype=dtype), randn(outputs, dtype=dtype) if epilogue == "store" else None
    width, weight = outputs // 2 if is_gated(epilogue) else outputs, packed(codes)
    start = randn(rows, width, dtype=dtype) if epilogue == "add" else poisoned(rows, width, dtype=dtype)
    expected, results = start.double(), [start.clone(), start.clone()]
    finish(x.double() @ codes.dequantize().double().T + (0 if bias is None else bias), expected, epilogue)
    for out in results:
        kernels.matmul_packed(x, weight, bias, out, epilogue)
    assert ((results[0] - expected).norm(dim=1) / expected.norm(dim=1)).max() < TOLERANCE[dtype]
    assert results[0].equal(results[1])


@each_scheme
@pytest.mark.parametrize(
    ("rows", "inputs", "dtype", "epilogue"),
    [(1, 512, HALF, "add"), (19, 200, torch.float32, "store"), (70, 160, HALF, "gelu")],
)
def test_uneven_sizes(scheme, rows, inputs, dtype, epilogue):
    for kernels in (Kernels(), fused()):
        assert_like_the_dequantized_product(kernels, random_codes(scheme, 72, inputs), rows, dtype, epilogue)


@pytest.mark.gpu
@each_scheme
@pytest.mark.parametrize("hopper", [True, False], ids=["hopper", "portable"])
def test_real_sizes(scheme, hopper):
    kernels, codes = fused(hopper=hopper), random_codes(scheme, 4096, 3584)
    for rows, epilogue in (4, "silu"), (13, "add"), (32, "add"), (100, "store"), (1100, "gelu"):
        assert_like_the_dequantized_product(kernels, codes, rows, HALF, epilogue)
    assert_like_the_dequantized_product(kernels, codes, 7, torch.float16, "store")
    assert_like_the_dequantized_product(kernels, random_codes(scheme, 6144, 1024), 8, HALF, "store")


@pytest.mark.parametrize(
    ("name", "rows", "dtype"),
    [("int4", 3, HALF), ("shuffled", 9, torch.float32), ("nvfp4", 40, HALF), ("fp8", 90, HALF)],
)
def test_experts(name, rows, dtype):
    gating, hidden, width, stacks, dense = Gating(experts=3, chosen=2, shared=1), 128, 176, [], []
    for shape in (2 * width, hidden), (hidden, width):
        each = [random_codes(SCHEMES[name], *shape) for _ in range(gating.all_experts)]
        stacks.append(PackedMatrix.new(SCHEMES[name], (len(each), *shape), shape[1], DEVICE))
        dense.append(torch.stack([codes.dequantize() for codes in each]))
        for expert, codes in enumerate(each):
            stacks[-1][expert].store(codes)
    x, scorer = randn(rows, hidden, dtype=dtype), randn(gating.experts, hidden, dtype=dtype) * hidden**-0.5
    expected = torch.zeros(rows, hidden, device=DEVICE)
    mix_experts(x.float(), x, Experts(gating, scorer, None, *dense), None, None, None, expected, "add")
    for kernels in (Kernels(), fused(hopper=True)):
        out, scratch = torch.zeros_like(x), ExpertScratch.new(gating, rows, DEVICE)
        buffers = (poisoned(rows * gating.per_row, size, dtype=dtype) for size in (width, hidden))
        kernels.mix_experts(x, x, Experts(gating, scorer, None, *stacks), scratch, *buffers, out, "add")
        assert ((out - expected).norm(dim=1) / expected.norm(dim=1)).max() < TOLERANCE[dtype]
