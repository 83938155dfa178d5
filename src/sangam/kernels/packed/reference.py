"""The product with a packed matrix in plain PyTorch."""

import torch
from torch import Tensor

from sangam.kernels.matmul.epilogue import Epilogue
from sangam.kernels.matmul.reference import SLAB_WEIGHTS, finish, is_faster_widened, matmul_widened
from sangam.kernels.packed.matrix import PackedMatrix


def product(x: Tensor, weight: Tensor | PackedMatrix) -> Tensor:
    """`x @ weight.T`."""
    if isinstance(weight, PackedMatrix):
        return torch.cat([product(x, weight[slab].dequantize().to(x.dtype)) for slab in _slabs(weight)], 1)
    if not is_faster_widened(x):
        return x @ weight.T
    out = x.new_empty(len(x), len(weight))
    matmul_widened(x, weight, None, out, "store")
    return out


def unpack(weight: PackedMatrix, out: Tensor) -> None:
    for slab in _slabs(weight):
        out[slab] = weight[slab].dequantize()


def matmul_packed(
    x: Tensor, weight: PackedMatrix, bias: Tensor | None, out: Tensor, epilogue: Epilogue
) -> None:
    finish(product(x, weight) if bias is None else product(x, weight) + bias, out, epilogue)


def _slabs(weight: PackedMatrix) -> list[slice]:
    outputs = max(SLAB_WEIGHTS // weight.inputs, 1)
    return [slice(start, start + outputs) for start in range(0, weight.shape[0], outputs)]
