"""Allocates each of the layers' matrices in the format that the checkpoint or --quantization gives it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sangam.kernels.blocked.allocate import new_blocked
from sangam.kernels.blocked.matrix import BlockedMatrix
from sangam.kernels.experts.tables import Stack
from sangam.kernels.fp8 import FP8, FP8Matrix
from sangam.kernels.packed.codes import AT_LOAD, Scheme
from sangam.kernels.packed.matrix import PackedMatrix
from sangam.models.linear import BlockedGateUp, BlockedLinear, DenseLinear, FP8Linear, Linear, PackedLinear


@dataclass(frozen=True)
class WeightFormats:
    """How the checkpoint's matrices are quantized, by their names. By default none is.

    Matrices that are merged into one, as those of QKV are, stay quantized only if they have one scheme.
    """

    schemes: Mapping[str, Scheme] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # whole, however they are sharded
    w8a8: bool = False  # whether FP8 weights with a scale for each output get FP8 inputs too
    blocked: bool = False  # whether a CPU lays out plain and int8 matrices for oneDNN, where it can
    int8_terms: int = 3  # of a `BlockedInt8Matrix`

    def head(self, shape: tuple[int, int], like: Tensor) -> Tensor | BlockedMatrix:
        return self._new_blocked(None, shape, like) or like.new_empty(shape)

    def linear(
        self,
        merged: Sequence[str],
        shape: tuple[int, int],
        like: Tensor,
        bias: bool = False,
        gated: bool = False,
    ) -> Linear:
        """A layer of (outputs, inputs) for these matrices. `like` has the model's dtype and device."""
        scheme, biases = self.scheme([merged]), like.new_empty(shape[0]) if bias else None
        if blocked := self._new_blocked(scheme, shape, like):
            return (BlockedGateUp if gated else BlockedLinear)(blocked, biases)
        if scheme is None:
            return DenseLinear(like.new_empty(shape), biases)
        if self._rounds_inputs(scheme, shape):
            return FP8Linear(_new_fp8(shape, like), biases)
        return PackedLinear(PackedMatrix.new(scheme, shape, self.shapes[merged[0]][1], like.device), biases)

    def stack(self, experts: Sequence[Sequence[str]], shape: tuple[int, int], like: Tensor) -> Stack:
        """One matrix of `shape` for each expert, which merges the checkpoint's matrices of those names."""
        scheme = self.scheme(experts)
        if blocked := [one for _ in experts if (one := self._new_blocked(scheme, shape, like))]:
            return blocked
        if scheme is None:
            return like.new_empty(len(experts), *shape)
        if self._rounds_inputs(scheme, shape) and like.dtype != torch.float32:
            return _new_fp8((len(experts), *shape), like)
        return PackedMatrix.new(scheme, (len(experts), *shape), self.shapes[experts[0][0]][1], like.device)

    def scheme(self, stack: Sequence[Sequence[str]]) -> Scheme | None:
        """The scheme that these merged matrices share, if any. Each may order its inputs in its own way."""
        unordered, order = set(), None
        for merged in stack:
            scheme, *others = {self.schemes.get(name) for name in merged}
            if scheme is None or others:
                return None
            unordered.add(replace(scheme, order=None))
            order = order if scheme.order is None else scheme.order
        return replace(unordered.pop(), order=order) if len(unordered) == 1 else None

    def _new_blocked(
        self, scheme: Scheme | None, shape: tuple[int, int], like: Tensor
    ) -> BlockedMatrix | None:
        if not (self.blocked and like.is_cpu and scheme in (None, AT_LOAD["int8"])):
            return None
        return new_blocked(shape, like.dtype if scheme is None else torch.int8, self.int8_terms)

    def _rounds_inputs(self, scheme: Scheme, shape: tuple[int, int]) -> bool:
        return self.w8a8 and scheme == AT_LOAD["fp8"] and not (shape[0] % 16 or shape[1] % 16)


def _new_fp8(shape: tuple[int, ...], like: Tensor) -> FP8Matrix:
    return FP8Matrix(like.new_empty(shape, dtype=FP8), like.new_empty(shape[:-1], dtype=torch.float32))


UNQUANTIZED = WeightFormats()
