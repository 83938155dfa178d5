"""The LoRA operations in plain PyTorch."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from sangam.kernels.lora.tables import CHUNK, TILE_ROWS, AdapterScratch, AdapterStack, AdapterTiles
from sangam.kernels.matmul.epilogue import Activation
from sangam.kernels.matmul.reference import activate

Product = Callable[[Tensor, Tensor], Tensor]  # `x @ weight.T`


def shrink(
    x: Tensor,
    stack: AdapterStack,
    tiles: AdapterTiles,
    scratch: AdapterScratch,
    product: Product = functional.linear,
) -> None:
    """Multiply each row by its adapter's A, into `scratch.low`."""
    for rows, chunks in _groups(stack, tiles, len(x)):
        a = stack.a[chunks]
        low = product(x[rows], a.flatten(0, 2)).to(x.dtype)
        scratch.low[rows, : len(a), : a.shape[1]] = low.view(len(rows), len(a), -1, CHUNK)


def expand(
    scratch: AdapterScratch,
    stack: AdapterStack,
    tiles: AdapterTiles,
    out: Tensor,
    gated: Tensor | None = None,
    activation: Activation = "silu",
    product: Product = functional.linear,
    activate: Callable[[Tensor, Activation], Tensor] = activate,
) -> None:
    """Add each row's product with its adapter's B to `out`.

    With `gated`, the gated activation of that sum is stored there, and what `out` then holds is undefined.
    """
    for rows, chunks in _groups(stack, tiles, len(out)):
        b = stack.b[chunks]
        low = scratch.low[rows, : len(b)]
        change = out.new_empty(len(rows), out.shape[1])
        for part in range(stack.a.shape[1]):
            outputs = stack.outputs_of(part)
            change[:, outputs] = product(low[:, :, part].flatten(1), b.flatten(0, 1)[:, outputs].T)
        out.index_add_(0, rows, change)
    if gated is not None:
        gated.copy_(activate(out, activation))


def _groups(stack: AdapterStack, tiles: AdapterTiles, height: int) -> Iterator[tuple[Tensor, slice]]:
    """The rows and the chunks of each adapter that changes this layer."""
    table, starts = tiles.table[1:].view(-1, 1 + TILE_ROWS)[: int(tiles.table[0])], stack.starts.tolist()
    by_adapter = defaultdict(list)
    for adapter, rows in zip(table[:, 0].tolist(), table[:, 1:] - tiles.first_row, strict=True):
        if starts[adapter] < starts[adapter + 1]:
            by_adapter[adapter].append(rows)
    for adapter, each in by_adapter.items():
        rows = torch.cat(each).long()
        if len(rows := rows[(rows >= 0) & (rows < height)]):
            yield rows, slice(starts[adapter], starts[adapter + 1])
