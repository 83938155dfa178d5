"""The matrix products in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from sangam.kernels.fp8 import FP8Matrix
from sangam.kernels.matmul.epilogue import Activation, Epilogue, is_gated

SLAB_WEIGHTS = 2**20  # so many at a time stay in a CPU's cache
_FEWEST_WIDENED_ROWS = 3  # for fewer, converting the weights costs more than it saves


def activate(gate_up: Tensor, activation: Activation, out: Tensor | None = None) -> Tensor:
    """Gate and up columns alternate, so that one tile of a kernel's product holds both."""
    # PyTorch's CPU kernels are vectorized only along adjacent columns.
    return gated(gate_up[:, 0::2].contiguous(), gate_up[:, 1::2].contiguous(), activation, out)


def gated(gate: Tensor, up: Tensor, activation: Activation, out: Tensor | None = None) -> Tensor:
    gate = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    return torch.mul(gate, up, out=out)


def matmul_gated(x: Tensor, weight: Tensor, scratch: Tensor, out: Tensor, activation: Activation) -> None:
    """Store the gated activation of `x @ weight.T`. `scratch` has room for the product."""
    activate(torch.mm(x, weight.T, out=scratch), activation, out)


def is_faster_widened(x: Tensor) -> bool:
    """Whether these rows had better be multiplied in float32. Without oneDNN, 16 bits are 7 times slower."""
    if not x.is_cpu or x.itemsize != 2 or len(x) < _FEWEST_WIDENED_ROWS:
        return False
    name = "bf16" if x.dtype == torch.bfloat16 else "fp16"
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return not (has_onednn and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())


def matmul_widened(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, epilogue: Epilogue) -> None:
    """Multiplies in float32, to which the weights are converted a slab at a time."""
    at_once, per_column = max(SLAB_WEIGHTS // x.shape[1] // 2, 1) * 2, 2 if is_gated(epilogue) else 1
    # MKL is fastest with the weights on the left, and a multiple of 8 columns on the right.
    columns = functional.pad(x.float(), (0, 0, 0, -len(x) % 8)).T
    wide = columns.new_empty(weight[:at_once].shape)
    for start in range(0, len(weight), at_once):
        slab = slice(start, start + at_once)
        product = (wide[: len(weight) - start].copy_(weight[slab]) @ columns)[:, : len(x)]
        if bias is not None:
            product += bias[slab, None]
        finish(product.T, out[:, start // per_column : slab.stop // per_column], epilogue)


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
