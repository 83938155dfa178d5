"""Allocates blocked matrices, where this CPU and this build of PyTorch can multiply them.

oneDNN chooses the layout and does not tell it. So the first matrix of each shape is written through our view
and multiplied by oneDNN, and that shape is blocked only if the product is exactly right.
"""

import ctypes
from dataclasses import replace

import torch
from torch import Tensor

from sangam.kernels.blocked.matrix import BlockedInt8Matrix, BlockedMatrix, TransposedInt8Matrix

SHORTEST_SIDE = 256  # for smaller matrices, a call to oneDNN costs more than it saves
_TRANSPOSED = -1
_BLOCKS = 64, 48, 32, 24, 16, _TRANSPOSED  # the outputs in a block, on various CPUs
_USUAL_ROWS = 32
_PROBED_OUTPUTS = 67
_found: dict[tuple[tuple[int, int], torch.dtype], int | None] = {}  # the block, by shape and dtype


def has_onednn() -> bool:
    on_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return on_x86 and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def new_blocked(shape: tuple[int, int], dtype: torch.dtype, terms: int = 1) -> BlockedMatrix | None:
    """An unfilled matrix, or None if it had better be a plain one. `terms` is for int8."""
    key = shape, dtype
    if min(shape) < SHORTEST_SIDE or shape[1] % 4 or not has_onednn() or _found.get(key, True) is None:
        return None
    try:
        opaque = _new_opaque(shape, dtype)
        if key not in _found:
            views = ((block, _view(opaque, shape, block)) for block in _BLOCKS)
            _found[key] = next((block for block, view in views if view and _multiplies_right(view)), None)
    except (RuntimeError, AttributeError):  # this CPU lacks the dtype, or this PyTorch the operation
        _found[key] = None
    block = _found[key]
    matrix = None if block is None else _view(opaque, shape, block)
    return replace(matrix, terms=terms) if isinstance(matrix, BlockedInt8Matrix) else matrix


def _new_opaque(shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    plain = torch.empty(shape, dtype=dtype)  # never written, so it takes no memory
    opaque: Tensor = (
        torch.ops.onednn.qlinear_prepack(plain, [_USUAL_ROWS, shape[1]])
        if dtype == torch.int8
        else torch.ops.mkldnn._reorder_linear_weight(plain, _USUAL_ROWS)
    )
    return opaque


def _view(opaque: Tensor, shape: tuple[int, int], block: int) -> BlockedMatrix | None:
    """None if the memory has the wrong size for blocks of so many outputs. Both sides may be padded."""
    size, address = torch.ops.mkldnn._nbytes(opaque), torch.ops.mkldnn.data_ptr(opaque)
    memory = torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.int32)
    rows, scales = range(shape[0]), (torch.ones(shape[0]), torch.ones(shape[0]))
    if block == _TRANSPOSED:
        if opaque.dtype != torch.int8 or size != shape[0] * shape[1]:
            return None
        words, unread_sums = memory.view(torch.int8).view(1, shape[1], -1).mT, memory.new_empty(shape[0])
        return TransposedInt8Matrix(opaque, words, rows, unread_sums, *scales)
    blocks, used, has_sums = (
        -(-shape[0] // block),
        shape[1] * opaque.itemsize // 4,
        opaque.dtype == torch.int8,
    )
    depth, left_over = divmod(len(memory), blocks * block)
    depth -= has_sums
    if left_over or depth < used:
        return None
    body, sums = memory.tensor_split([blocks * block * depth])
    fields = opaque, body.view(blocks, depth, block)[:, :used].transpose(1, 2), rows
    return BlockedInt8Matrix(*fields, sums, *scales) if has_sums else BlockedMatrix(*fields)


def _multiplies_right(matrix: BlockedMatrix) -> bool:
    """Tries whole numbers, whose sums are exact unless they overflow."""
    outputs, inputs = matrix.shape
    rows, generator = slice(None, None, outputs // _PROBED_OUTPUTS | 1), torch.Generator().manual_seed(0)
    peaks = (matrix.PEAK, 127) if isinstance(matrix, BlockedInt8Matrix) else (3, 3)
    x, weights = (
        torch.randint(-peak, peak + 1, (count, inputs), generator=generator)
        for count, peak in zip((2, len(matrix[rows])), peaks, strict=True)
    )
    if isinstance(matrix, BlockedInt8Matrix):
        matrix[rows].store((weights + 128).byte(), torch.ones(len(weights)))
        product = matrix.multiply_codes((x + matrix.PEAK + 1).byte())
    else:
        matrix[rows].copy_(weights)
        product = matrix.multiply(x.to(matrix.dtype))
    return torch.equal(product[:, rows], (x @ weights.T).to(product.dtype))
