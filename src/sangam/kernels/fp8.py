"""The FP8 format of weights and activations: E4M3 values, with a scale for each row."""

from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_PEAK = 1e-12  # keeps the scale of a row of zeros above zero


class FP8Matrix(NamedTuple):
    values: Tensor
    scales: Tensor  # [rows], float32

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def at(self, index: int | slice) -> "FP8Matrix":
        """A view of one matrix of a stack, or of some rows of a matrix."""
        return FP8Matrix(self.values[index], self.scales[index])

    def store(self, x: Tensor) -> None:
        """Quantize `x` into this matrix, scaling each row to fill FP8's range."""
        x = x.to(self.values.device, torch.float32)
        self.scales.copy_(x.abs().amax(1).clamp(min=SMALLEST_PEAK) / FP8_MAX)
        self.values.copy_(x / self.scales[:, None])

    def dequantize(self) -> Tensor:
        return self.values.float() * self.scales[:, None]
