"""Launches the kernels of a mixture of experts, stage by stage."""

from typing import Literal

from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from sangam.kernels.experts import kernel, product_kernel
from sangam.kernels.experts.gating import Gating
from sangam.kernels.experts.tables import MOST_SPLIT_ROWS, SCORE_SPLITS, Experts, ExpertScratch, Stack
from sangam.kernels.experts.tiling import ExpertTile, Tiles, choose_tiles
from sangam.kernels.fp8 import FP8, FP8Matrix
from sangam.kernels.gpu import GPU
from sangam.kernels.matmul.epilogue import Activation, Epilogue
from sangam.kernels.packed import launch as packed
from sangam.kernels.packed.matrix import PackedMatrix

_SORT_BLOCKS = 512, 2048
_PACK_BLOCK = 512
_SUM_BLOCK = 1024
_ROUNDED_TOGETHER = 4096  # numbers, by one program


def mix_experts(
    gpu: GPU,
    x: Tensor | FP8Matrix,
    scored: Tensor,
    experts: Experts,
    scratch: ExpertScratch,
    gated: Tensor,
    products: Tensor,
    out: Tensor,
    epilogue: Literal["store", "add"],
) -> None:
    mixture = MixtureLaunch(gpu, experts.gating, scratch, len(out))
    first, second = mixture.tiles(experts, out.itemsize)
    mixture.route(scored, experts)
    mixture.sort(first.rows)
    # Rounded inputs go where the later products will, and then over the rows that they are made from.
    rows = (
        mixture.rounded(x, products)
        if isinstance(experts.gate_up, FP8Matrix) and isinstance(x, Tensor)
        else x
    )
    mixture.multiply(rows, experts.gate_up, gated, experts.activation, first)
    rows = mixture.rounded(gated, gated) if isinstance(experts.down, FP8Matrix) else gated
    mixture.multiply(rows, experts.down, products, "down", second)
    mixture.add_up(products, out, epilogue)


class MixtureLaunch:
    """The stages of a mixture over `height` rows."""

    def __init__(self, gpu: GPU, gating: Gating, scratch: ExpertScratch, height: int) -> None:
        self._gpu, self._gating, self._scratch, self._height = gpu, gating, scratch, height
        self._early = gpu.native_hopper

    def tiles(self, experts: Experts, itemsize: int) -> Tiles:
        rows_per_expert = self._height * self._gating.chosen / self._gating.experts
        in_fp8 = isinstance(experts.gate_up, FP8Matrix) or isinstance(experts.down, FP8Matrix)
        return choose_tiles(rows_per_expert, 1 if in_fp8 else itemsize, self._gpu)

    def route(self, scored: Tensor, experts: Experts) -> None:
        gating, scratch, height, early = self._gating, self._scratch, self._height, self._early
        rows, columns, step, splits = 64, 128, 64, 1
        if scored.itemsize > 2:  # in float32 a row's sums never depend on how many other rows there are
            rows, columns, step = 32, 64, 16
        elif height <= MOST_SPLIT_ROWS:
            columns, step, splits = (32, 128, 1) if self._gpu.deterministic else (64, 64, SCORE_SPLITS)
        kernel.score_experts[cdiv(height, rows), cdiv(gating.experts, columns), splits](
            scored, experts.scorer, scratch.logits, height, *experts.scorer.shape, rows, columns, step,
            splits, early, num_stages=4, launch_pdl=early,
        )  # fmt: skip
        if gating.capacity:
            kernel.pool_experts[cdiv(height, gating.block),](
                scratch.logits, experts.bias, scratch.pools, height, gating.experts, gating.capacity,
                gating.block, splits, next_power_of_2(gating.experts), early, num_warps=8, launch_pdl=early,
            )  # fmt: skip
        kernel.choose_experts[height,](
            scratch.logits, experts.bias, experts.factors, scratch.pools if gating.capacity else None,
            scratch.picks, scratch.shares, height, gating.experts, gating.chosen, gating.per_row,
            gating.groups, gating.kept_groups, gating.sigmoid, gating.normalized, gating.scale, gating.block,
            splits, *map(next_power_of_2, (gating.groups, gating.experts // gating.groups, gating.per_row)),
            early, num_warps=1, launch_pdl=early,
        )  # fmt: skip

    def sort(self, tile_rows: int) -> None:
        gating, scratch, early = self._gating, self._scratch, self._early
        kernel.sort_by_expert[gating.all_experts,](
            scratch.picks, scratch.order, scratch.tiles, self._height, tile_rows, gating.per_row,
            _SORT_BLOCKS[self._height > _SORT_BLOCKS[0]], early, num_warps=8, launch_pdl=early,
        )  # fmt: skip

    def rounded(self, x: Tensor, room: Tensor) -> FP8Matrix:
        """`x` in FP8, each row at the start of its row of `room`."""
        (height, width), block = x.shape, next_power_of_2(x.shape[1])
        out = FP8Matrix(room.view(FP8)[:height, :width], self._scratch.scales)
        rows = max(_ROUNDED_TOGETHER // block, 1)
        product_kernel.round_rows[cdiv(height, rows),](
            x, *out, height, width, out.values.stride(0), rows, block, self._early, launch_pdl=self._early
        )
        return out

    def multiply(
        self,
        x: Tensor | FP8Matrix,
        weights: Stack,
        out: Tensor,
        mode: Literal["down"] | Activation,
        tile: ExpertTile,
    ) -> None:
        """One grouped product, after a `sort` for this tile's rows."""
        gpu, scratch, height, early = self._gpu, self._scratch, self._height, self._early
        row_tiles = height * self._gating.per_row // tile.rows + self._gating.all_experts
        x, x_scales = x if isinstance(x, FP8Matrix) else (x, None)
        assert not isinstance(weights, list)  # only a CPU holds them so
        if isinstance(weights, PackedMatrix):
            epilogue: Epilogue = "store" if mode == "down" else mode
            packed.multiply_by_expert(gpu, x, weights, out, epilogue, scratch, height, tile.rows, row_tiles)
            return
        weights, weight_scales = weights if isinstance(weights, FP8Matrix) else (weights, None)
        (width, depth), step = weights.shape[1:], tile.depth_bytes // x.itemsize
        tables, sizes = (
            (scratch.order, x_scales, weight_scales),
            (height, width, depth, x.stride(0), tile.rows),
        )
        options = {"num_warps": tile.warps, "num_stages": tile.stages, "launch_pdl": early}
        if tile.resident and depth * x.itemsize % 16 == 0:  # as TMA needs
            product_kernel.pack_tiles[1,](
                scratch.tiles, scratch.packed, row_tiles, _PACK_BLOCK, early, launch_pdl=early
            )
            product_kernel.multiply_resident[tile.resident * gpu.processors,](
                TensorDescriptor.from_tensor(x, [tile.rows, step]) if mode == "down" else x,
                TensorDescriptor.from_tensor(weights.view(-1, depth), [tile.columns, step]),
                out, *tables, scratch.packed, *sizes, mode, early, **options,
            )  # fmt: skip
        else:
            product_kernel.multiply_by_expert[row_tiles * cdiv(width, tile.columns),](
                x, weights, out, *tables, scratch.tiles, *sizes, tile.columns, step, tile.turned, tile.halved,
                mode, early, **options,
            )  # fmt: skip

    def add_up(self, products: Tensor, out: Tensor, epilogue: Literal["store", "add"]) -> None:
        height, hidden, early = self._height, out.shape[1], self._early
        kernel.add_shares[height, cdiv(hidden, _SUM_BLOCK)](
            products, self._scratch.shares, out, height, hidden, self._gating.per_row, _SUM_BLOCK,
            epilogue == "add", early, launch_pdl=early,
        )  # fmt: skip
