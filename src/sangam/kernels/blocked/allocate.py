"""Allocates blocked matrices, where this CPU and this build of PyTorch can multiply them.

oneDNN chooses the layout and does not tell it. So a trial matrix of each shape is written through our view
and multiplied by oneDNN, and that shape is blocked only if the product is exactly right.
"""

import ctypes
import functools
from contextlib import suppress

import torch
from torch import Tensor

from sangam.kernels.blocked.matrix import USUAL_ROWS, BlockedInt8Matrix, BlockedMatrix, ConvolvedInt8Matrix

SHORTEST_SIDE = 256  # for smaller matrices, a call to oneDNN costs more than it saves
# The outputs in a block, on various CPUs. Blocks of 1 are plain rows, and a block of all is their transpose.
_BLOCKS = 64, 48, 32, 24, 16, 8, 1, None
_PROBED_OUTPUTS = 67


def has_onednn() -> bool:
    on_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return on_x86 and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def new_blocked(shape: tuple[int, int], dtype: torch.dtype, terms: int = 1) -> BlockedMatrix | None:
    """An unfilled matrix, or None if it had better be a plain one. `terms` is for int8."""
    if min(shape) < SHORTEST_SIDE or shape[1] % 4 or not has_onednn():
        return None
    if (layout := _find_layout(shape, dtype, torch.get_num_threads())) is None:
        return None
    kind, block = layout
    plain = torch.empty(shape, dtype=dtype)  # never written, so it takes no memory
    matrix = _view(kind, kind.prepack(plain), shape, block)
    return matrix.with_terms(terms) if isinstance(matrix, BlockedInt8Matrix) else matrix


@functools.cache
def _find_layout(
    shape: tuple[int, int], dtype: torch.dtype, threads: int
) -> tuple[type[BlockedMatrix], int] | None:
    """The class and the block that give the right product. oneDNN's choice may depend on the `threads`."""
    for kind in (BlockedInt8Matrix, ConvolvedInt8Matrix) if dtype == torch.int8 else (BlockedMatrix,):
        with suppress(RuntimeError, AttributeError):  # this CPU lacks the dtype, or PyTorch the operation
            opaque = kind.prepack(torch.empty(shape, dtype=dtype))
            for block in (one or shape[0] for one in _BLOCKS):
                if (view := _view(kind, opaque, shape, block)) and _multiplies_right(view):
                    return kind, block
    return None


def _view(
    kind: type[BlockedMatrix], opaque: Tensor, shape: tuple[int, int], block: int
) -> BlockedMatrix | None:
    """None if the memory has the wrong size for blocks of so many outputs. Both sides may be padded."""
    size, address = torch.ops.mkldnn._nbytes(opaque), torch.ops.mkldnn.data_ptr(opaque)
    memory = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.int32)
    blocks, used = -(-shape[0] // block), shape[1] * opaque.itemsize // 4
    depth, left_over = divmod(len(memory), blocks * block)
    depth -= issubclass(kind, BlockedInt8Matrix)  # its sums follow the blocks
    if left_over or depth < used:
        return None
    body, sums = memory.tensor_split([blocks * block * depth])
    fields = opaque, body.view(blocks, depth, block)[:, :used].transpose(1, 2), range(shape[0])
    if issubclass(kind, BlockedInt8Matrix):
        return kind(*fields, sums, torch.ones(shape[0]), torch.ones(shape[0]))
    return kind(*fields)


def _multiplies_right(matrix: BlockedMatrix) -> bool:
    """Tries whole numbers, whose sums are exact unless they overflow."""
    outputs, inputs = matrix.shape
    rows, generator = slice(None, None, outputs // _PROBED_OUTPUTS | 1), torch.Generator().manual_seed(0)
    peaks = (matrix.PEAK, 127) if isinstance(matrix, BlockedInt8Matrix) else (3, 3)
    x, weights = (
        torch.randint(-peak, peak + 1, (count, inputs), generator=generator)
        for count, peak in zip((USUAL_ROWS, len(matrix[rows])), peaks, strict=True)
    )
    if isinstance(matrix, BlockedInt8Matrix):
        matrix[rows].store((weights + 128).byte(), torch.ones(len(weights)))
        product = matrix.multiply_codes((x + matrix.PEAK + 1).byte())
    else:
        matrix[rows].copy_(weights)
        product = matrix.multiply(x.to(matrix.dtype))
    return torch.equal(product[:, rows], (x @ weights.T).to(product.dtype))
