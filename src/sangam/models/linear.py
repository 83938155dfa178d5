"""Linear layers: one class for each weight format, which allocates and multiplies in that format."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from sangam.kernels.blocked.matrix import BlockedMatrix
from sangam.kernels.fp8 import FP8, FP8Matrix
from sangam.kernels.matmul.epilogue import Epilogue, is_gated
from sangam.kernels.matmul.reference import finish, gated
from sangam.kernels.packed.matrix import PackedMatrix
from sangam.kernels.rowwise.reference import RMSNorm
from sangam.models.workspace import Workspace

# The view of the weights into which one stored tensor goes.
LoadTarget = Tensor | FP8Matrix | PackedMatrix | BlockedMatrix


class Linear(ABC):
    """`x @ weight.T + bias`, with an RMSNorm before it and an epilogue after it that a format may fuse in."""

    def __init__(self, outputs: int, inputs: int, bias: Tensor | None) -> None:
        self.outputs, self.inputs, self.bias = outputs, inputs, bias

    @abstractmethod
    def target(self, rows: slice = slice(None)) -> LoadTarget:
        """Where a checkpoint's matrix goes. A merged layer, such as QKV, holds several in its rows."""

    @abstractmethod
    def apply(
        self, space: Workspace, x: Tensor, out: Tensor, epilogue: Epilogue, norm: RMSNorm | None = None
    ) -> None:
        """Multiply `x`, normed first if `norm` is given. Only the "store" epilogue takes a bias."""

    def staged(self, space: Workspace, rows: int) -> Tensor | FP8Matrix:
        """Where another kernel may put the inputs of `apply_staged`, in the form that the product reads."""
        return space.view("normed", rows, self.inputs)

    def apply_staged(self, space: Workspace, out: Tensor, epilogue: Epilogue) -> None:
        self.apply(space, space.view("normed", len(out), self.inputs), out, epilogue)


class DenseLinear(Linear):
    """Its weights have the model's own dtype."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.shape[0], weight.shape[1], bias)
        self.weight = weight

    def target(self, rows: slice = slice(None)) -> LoadTarget:
        return self.weight[rows]

    def apply(
        self, space: Workspace, x: Tensor, out: Tensor, epilogue: Epilogue, norm: RMSNorm | None = None
    ) -> None:
        if norm is not None:
            x = space.normed(x, norm)
        space.kernels.linear(x, self.weight, self.bias, space.buffers["wide"], out, epilogue)


class BlockedLinear(Linear):
    """On a CPU: its weights, in the model's dtype or in int8, are laid out for oneDNN."""

    def __init__(self, weight: BlockedMatrix, bias: Tensor | None) -> None:
        super().__init__(*weight.shape, bias)
        self.weight, self._rows_at_once = weight, weight.rows_at_once

    def target(self, rows: slice = slice(None)) -> LoadTarget:
        return self.weight[rows]

    def apply(
        self, space: Workspace, x: Tensor, out: Tensor, epilogue: Epilogue, norm: RMSNorm | None = None
    ) -> None:
        if (parts := -(-len(x) // self._rows_at_once)) > 1:
            for rows, result in zip(x.chunk(parts), out.chunk(parts), strict=True):
                self.apply(space, rows, result, epilogue, norm)
            return
        product = self.weight.multiply(x if norm is None else space.normed(x, norm))
        self._finish(product if self.bias is None else product.add_(self.bias), out, epilogue)

    def _finish(self, product: Tensor, out: Tensor, epilogue: Epilogue) -> None:
        finish(product, out, epilogue)


class BlockedGateUp(BlockedLinear):
    """Its gate and up outputs alternate, as in every format, but are held as two halves, for SIMD."""

    def target(self, rows: slice = slice(None)) -> LoadTarget:
        assert rows.step == 2
        return self.weight[rows.start * self.outputs // 2 :][: self.outputs // 2]

    def _finish(self, product: Tensor, out: Tensor, epilogue: Epilogue) -> None:
        gate, up = product.chunk(2, 1)
        if is_gated(epilogue):
            gated(gate, up, epilogue, out)
        else:
            finish(torch.stack((gate, up), 2).flatten(1), out, epilogue)


def head_linear(weight: Tensor | BlockedMatrix) -> Linear:
    return DenseLinear(weight, None) if isinstance(weight, Tensor) else BlockedLinear(weight, None)


class FP8Linear(Linear):
    """W8A8: weights have a scale for each output, and inputs are rounded with one for each token."""

    def __init__(self, weight: FP8Matrix, bias: Tensor | None) -> None:
        super().__init__(weight.shape[0], weight.shape[1], bias)
        self.weight = weight

    def target(self, rows: slice = slice(None)) -> LoadTarget:
        return self.weight.at(rows)

    def apply(
        self, space: Workspace, x: Tensor, out: Tensor, epilogue: Epilogue, norm: RMSNorm | None = None
    ) -> None:
        quantized = self.staged(space, len(x))
        space.kernels.quantize(x, norm, quantized)
        space.kernels.matmul_fp8(quantized, self.weight, self.bias, out, epilogue)

    def staged(self, space: Workspace, rows: int) -> FP8Matrix:
        values = space.buffers["normed"].view(FP8).as_strided((rows, self.inputs), (self.inputs, 1))
        return FP8Matrix(values, space.row_scales[:rows])

    def apply_staged(self, space: Workspace, out: Tensor, epilogue: Epilogue) -> None:
        space.kernels.matmul_fp8(self.staged(space, len(out)), self.weight, self.bias, out, epilogue)


class PackedLinear(Linear):
    """Weight-only quantization: 4-bit or 8-bit codes, which the product unpacks. Inputs are not rounded."""

    # The fused product unpacks the weights again for each tile of rows. From here on, once is faster.
    UNPACK_FROM_ROWS = 512
    _UNPACK_FP4_FROM_ROWS = 128  # whose codes take the most work

    def __init__(self, weight: PackedMatrix, bias: Tensor | None) -> None:
        super().__init__(weight.shape[0], weight.shape[1], bias)
        self.weight = weight
        is_fp4 = weight.scheme.kind == "fp4"
        self._unpack_from = self._UNPACK_FP4_FROM_ROWS if is_fp4 else self.UNPACK_FROM_ROWS

    def target(self, rows: slice = slice(None)) -> LoadTarget:
        return self.weight[rows]

    def apply(
        self, space: Workspace, x: Tensor, out: Tensor, epilogue: Epilogue, norm: RMSNorm | None = None
    ) -> None:
        if norm is not None:
            x = space.normed(x, norm)
        if len(x) < self._unpack_from or space.kernels.deterministic:  # the two ways round differently
            space.kernels.matmul_packed(x, self.weight, self.bias, out, epilogue)
        else:
            dense = space.view("unpacked", self.outputs, self.inputs)
            space.kernels.unpack(self.weight, dense)
            DenseLinear(dense, self.bias).apply(space, x, out, epilogue)
