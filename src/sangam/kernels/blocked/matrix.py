"""Weight matrices in oneDNN's blocked layout, which it would otherwise copy them into for every product.

The outputs are cut into blocks. A block holds one 4-byte word of inputs for each of its outputs, then the
next word for each, and so on. PyTorch keeps such a tensor opaque, so its memory is read and written through a
view of our own. That needs no second copy, whether to load weights or to look up a tied embedding.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from sangam.kernels.fp8 import SMALLEST_PEAK

USUAL_ROWS = 32  # of a product, for which oneDNN chooses the layout
_SLAB_WEIGHTS = 2**18  # so many at a time are transposed in the cache
_WIDENED_OUTPUTS = 256  # whose weights are converted to float32 at a time
_LARGEST_PRODUCT = 2**21  # oneDNN allocates each result, and larger ones would be fresh pages every time
_FEWEST_ROWS = 64  # that a product is cut into, since fewer would wait for the weights
_ROTATED_INPUTS = 32  # are mixed with each other; more would hardly be more exact
_NO_ZERO_POINT = torch.zeros(1, dtype=torch.int64)
_POINTWISE = [1, 1], [0, 0], [1, 1], 1  # the stride, padding, dilation and groups of a 1x1 convolution
_FINER = 254  # each int8 term of an input counts in steps that are so many times finer than the last one's


@dataclass(frozen=True)
class BlockedMatrix:
    """A matrix of [outputs, inputs], or a view of some of its outputs, which can be read and written."""

    opaque: Tensor  # the whole matrix, as oneDNN takes it
    words: Tensor  # the same memory: int32 [blocks, outputs of a block, words of an output]
    rows: range  # the outputs in this view

    @classmethod
    def prepack(cls, plain: Tensor) -> Tensor:
        """A copy in the layout that oneDNN chooses."""
        opaque: Tensor = torch.ops.mkldnn._reorder_linear_weight(plain, USUAL_ROWS)
        return opaque

    @property
    def dtype(self) -> torch.dtype:
        return self.opaque.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.words.shape[2] * self.words.itemsize // self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return len(self.rows) * self.words.shape[2] * self.words.itemsize

    @property
    def rows_at_once(self) -> int:
        """The most rows to give `multiply`."""
        return max(_LARGEST_PRODUCT // len(self.rows), _FEWEST_ROWS)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, rows=self.rows[rows])

    def copy_(self, weights: Tensor) -> None:
        assert weights.shape == self.shape
        at_once, block = max(_SLAB_WEIGHTS // self.shape[1], 1), self.words.shape[1]
        for rows, slab in zip(self._numbers().split(at_once), weights.split(at_once), strict=True):
            self.words[rows // block, rows % block] = slab.to(self.dtype).contiguous().view(torch.int32)

    def read(self, index: Tensor | slice = slice(None)) -> Tensor:
        """A plain copy of these outputs' weights."""
        rows, block = self._numbers()[index], self.words.shape[1]
        return self.words[rows // block, rows % block].contiguous().view(self.dtype)

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ weights.T`, for the whole matrix."""
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.opaque, None, "none", [], "")
        return product

    def _numbers(self) -> Tensor:
        return torch.arange(self.rows.start, self.rows.stop, self.rows.step)


@dataclass(frozen=True)
class BlockedInt8Matrix(BlockedMatrix):
    """int8 weights with a scale for each output, for the CPU's integer dot products (VNNI).

    Those take int8 inputs too. So a row of inputs is written as a sum of `terms` rows of int8, each of which
    rounds what the ones before have left. Three are as exact as a product in float32.

    One term is W8A8, where a few large inputs would leave the others hardly any codes. So the inputs and the
    weights are then both rotated, which spreads those out and leaves the product the same.
    """

    negated_sums: Tensor  # int32 [outputs], which oneDNN keeps after the blocks, for the inputs' zero point
    row_scales: Tensor  # float32 [outputs], as they were given
    held_scales: Tensor  # the same after any rotation
    terms: int = 3

    PEAK: ClassVar = 127  # the largest code of an input

    @classmethod
    def prepack(cls, plain: Tensor) -> Tensor:
        opaque: Tensor = torch.ops.onednn.qlinear_prepack(plain, [USUAL_ROWS, plain.shape[1]])
        return opaque

    @property
    def nbytes(self) -> int:
        return super().nbytes + 12 * len(self.rows)

    def with_terms(self, terms: int) -> Self:
        """Call it before any weights are stored."""
        return replace(self, terms=terms)

    def store(self, codes: Tensor, row_scales: Tensor) -> None:
        """`codes` are uint8, with 128 for zero."""
        rows, weights = self._numbers(), (codes ^ 128).view(torch.int8)
        self.row_scales[rows] = row_scales
        if self.terms == 1:
            rotated = _rotated(weights.float())
            steps = rotated.abs().amax(1).clamp_(min=SMALLEST_PEAK).div_(127)
            weights, row_scales = rotated.div_(steps[:, None]).round_().to(torch.int8), row_scales * steps
        self.copy_(weights)
        self.negated_sums[rows] = -weights.sum(1, dtype=torch.int32)
        self.held_scales[rows] = row_scales

    def multiply(self, x: Tensor) -> Tensor:
        rest = _rotated(x.float()) if self.terms == 1 else x.to(torch.float32, copy=True)
        peaks = torch.maximum(rest.amax(1, keepdim=True), rest.amin(1, keepdim=True).neg_())
        rest /= (steps := peaks.clamp_(min=SMALLEST_PEAK).div_(self.PEAK))
        signed = torch.empty(self.terms, *x.shape, dtype=torch.int8)  # converting to uint8 is not vectorized
        for term in signed[:-1]:
            term.copy_(rounded := rest.round())
            rest.sub_(rounded).mul_(_FINER)
        signed[-1].copy_(rest.round_())
        codes = signed.view(torch.uint8).add_(self.PEAK + 1)
        *coarser, total = self.multiply_codes(codes.flatten(0, 1)).chunk(self.terms)
        for product in reversed(coarser):
            total = product.add_(total, alpha=1 / _FINER)
        return total.mul_(steps).to(x.dtype)

    def multiply_codes(self, codes: Tensor) -> Tensor:
        """`(codes - PEAK - 1) @ weights.T`, in float32."""
        weights = self.opaque, self.held_scales, _NO_ZERO_POINT
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            codes, 1.0, self.PEAK + 1, *weights, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return product


@dataclass(frozen=True)
class ConvolvedInt8Matrix(BlockedInt8Matrix):
    """The same for CPUs without VNNI, where oneDNN keeps int8 weights blocked only for a convolution.

    They add pairs of products in 16 bits, so a term has only 7 bits. Enough terms would be slower than
    float32, so finer inputs are multiplied in that.
    """

    PEAK: ClassVar = 63

    @classmethod
    def prepack(cls, plain: Tensor) -> Tensor:
        outputs, inputs = plain.shape
        scales, image = (torch.ones(outputs), 1.0, cls.PEAK + 1), [1, inputs, USUAL_ROWS, 1]
        opaque: Tensor = torch.ops.onednn.qconv_prepack(plain[..., None, None], *scales, *_POINTWISE, image)
        return opaque

    def with_terms(self, terms: int) -> Self:
        """oneDNN never reads the weights of finer inputs, so that memory holds them in plain rows."""
        _, block, depth = self.words.shape
        plain = self.words.as_strided(self.words.shape, (block * depth, depth, 1))
        return replace(self, terms=terms, words=self.words if terms == 1 else plain)

    def multiply(self, x: Tensor) -> Tensor:
        if self.terms == 1:
            return super().multiply(x)
        weights, columns = self.words.flatten(0, 1)[: len(self)].view(torch.int8), x.float().T
        total = torch.cat([slab.float() @ columns for slab in weights.split(_WIDENED_OUTPUTS)])
        return torch.mul(total.T, self.held_scales, out=x.new_empty(len(x), len(self)))

    def multiply_codes(self, codes: Tensor) -> Tensor:
        image = codes[None, :, None].permute(0, 3, 1, 2)  # a pixel for each row, with its channels adjacent
        weights = self.opaque, self.held_scales, _NO_ZERO_POINT
        product: Tensor = torch.ops.onednn.qconv_pointwise(
            image, 1.0, self.PEAK + 1, *weights, None, *_POINTWISE, 1.0, 0, torch.float32, "none", [], ""
        )
        return product[0, :, :, 0].T


def _rotated(rows: Tensor) -> Tensor:
    size = math.gcd(rows.shape[1], _ROTATED_INPUTS)
    return (rows.reshape(-1, size) @ _hadamard(size)).view(rows.shape)


@functools.cache
def _hadamard(size: int) -> Tensor:
    """The orthogonal matrix whose entries differ only in sign. `size` is a power of two."""
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs) / math.sqrt(size)
