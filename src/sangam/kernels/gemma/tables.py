"""What the operations between DiffusionGemma's matrix products read and write."""

from typing import NamedTuple

from torch import Tensor

from sangam.kernels.fp8 import FP8Matrix


class Branch(NamedTuple):
    """A sublayer's output, with the weight of the RMSNorm that follows it."""

    rows: Tensor
    gain: Tensor


class NormedCopy(NamedTuple):
    """Where an RMSNorm of the new hidden states goes, in the form in which the next product reads it."""

    gain: Tensor
    out: Tensor | FP8Matrix
