"""The product with a packed matrix in plain PyTorch."""

import torch
from torch import Tensor

from sangam.kernels.matmul.epilogue import Epilogue
from sangam.kernels.matmul.reference import finish
from sangam.kernels.packed.matrix import PackedMatrix

_SLAB_WEIGHTS = 2**20  # so many at a time stay in a CPU's cache


def product(x: Tensor, weight: Tensor | PackedMatrix) -> Tensor:
    """`x @ weight.T`."""
    if isinstance(weight, Tensor):
        return x @ weight.T
    return torch.cat([x @ weight[slab].dequantize().to(x.dtype).T for slab in _slabs(weight)], 1)


def unpack(weight: PackedMatrix, out: Tensor) -> None:
    for slab in _slabs(weight):
        out[slab] = weight[slab].dequantize()


def matmul_packed(
    x: Tensor, weight: PackedMatrix, bias: Tensor | None, out: Tensor, epilogue: Epilogue
) -> None:
    finish(product(x, weight) if bias is None else product(x, weight) + bias, out, epilogue)


def _slabs(weight: PackedMatrix) -> list[slice]:
    outputs = max(_SLAB_WEIGHTS // weight.inputs, 1)
    return [slice(start, start + outputs) for start in range(0, weight.shape[0], outputs)]
