"""The matrix products in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from sangam.kernels.fp8 import FP8Matrix
from sangam.kernels.matmul.epilogue import Activation, Epilogue, is_gated


def activate(gate_up: Tensor, activation: Activation, out: Tensor | None = None) -> Tensor:
    """Gate and up columns alternate, so that one tile of a kernel's product holds both."""
    # PyTorch's CPU kernels are vectorized only along adjacent columns.
    return gated(gate_up[:, 0::2].contiguous(), gate_up[:, 1::2].contiguous(), activation, out)


def gated(gate: Tensor, up: Tensor, activation: Activation, out: Tensor | None = None) -> Tensor:
    gate = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    return torch.mul(gate, up, out=out)


def matmul(x: Tensor, weight: Tensor, out: Tensor) -> None:
    torch.mm(x, weight.T, out=out)


def matmul_gated(x: Tensor, weight: Tensor, scratch: Tensor, out: Tensor, activation: Activation) -> None:
    """Store the gated activation of `x @ weight.T`. `scratch` has room for the product."""
    activate(torch.mm(x, weight.T, out=scratch), activation, out)


def matmul_fp8(x: FP8Matrix, weight: FP8Matrix, bias: Tensor | None, out: Tensor, epilogue: Epilogue) -> None:
    product = functional.linear(x.dequantize(), weight.dequantize(), None if bias is None else bias.float())
    finish(product, out, epilogue)


def finish(product: Tensor, out: Tensor, epilogue: Epilogue) -> None:
    if epilogue == "add":
        out += product
    elif is_gated(epilogue):
        activate(product.to(out.dtype), epilogue, out)
    else:
        out.copy_(product)
