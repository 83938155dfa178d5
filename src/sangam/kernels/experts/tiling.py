"""The tile shapes of a mixture's grouped products. `python -m benchmarks.experts --tiles` times others."""

import math
from typing import NamedTuple

from sangam.kernels.experts.tables import FEWEST_TILE_ROWS
from sangam.kernels.gpu import GPU


class ExpertTile(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    warps: int
    stages: int
    turned: bool = False  # computed as its transpose: Hopper's tensor cores need 64 rows, but only 8 columns
    halved: bool = False  # where half of it is empty, only the other half is computed
    resident: int = 0  # so many programs stay on each multiprocessor and take tile after tile; needs TMA


Tiles = tuple[ExpertTile, ExpertTile]  # of the gated product and of the down product, with equal rows


def _both(tile: ExpertTile) -> Tiles:
    return tile, tile


# Keyed by the most rows that the average expert gets. With few rows the time goes in reading weights,
# which many small programs do best; with many it goes in arithmetic, which large tiles do best.
_FEW_ROWS = _both(ExpertTile(FEWEST_TILE_ROWS, 64, 256, 4, 4))
_HOPPER_TILES = {
    4: _both(ExpertTile(FEWEST_TILE_ROWS, 64, 256, 4, 3, turned=True)),
    20: _both(ExpertTile(32, 64, 256, 4, 3, turned=True)),
    48: _both(ExpertTile(64, 128, 128, 4, 4)),
    128: _both(ExpertTile(128, 256, 128, 8, 4, halved=True)),
    math.inf: (ExpertTile(128, 256, 128, 8, 4, halved=True), ExpertTile(128, 256, 128, 8, 4, resident=1)),
}
_HOPPER_FP8_TILES = {
    4: _both(ExpertTile(FEWEST_TILE_ROWS, 64, 256, 4, 3, turned=True)),
    20: (ExpertTile(32, 64, 256, 4, 3, turned=True), ExpertTile(32, 128, 128, 4, 4, turned=True)),
    48: _both(ExpertTile(64, 128, 128, 4, 4)),
    96: _both(ExpertTile(128, 256, 128, 8, 4, halved=True)),
    math.inf: (ExpertTile(128, 256, 128, 8, 4, halved=True), ExpertTile(128, 128, 64, 4, 5, resident=2)),
}
_PORTABLE_TILES = {
    8: _FEW_ROWS,
    48: _both(ExpertTile(64, 128, 128, 4, 3)),
    math.inf: _both(ExpertTile(128, 128, 128, 8, 3)),
}
_FLOAT32_TILES = _both(ExpertTile(32, 64, 64, 4, 2))  # without tensor cores, larger ones only compile slowly


def choose_tiles(rows_per_expert: float, itemsize: int, gpu: GPU) -> Tiles:
    """`itemsize` is that of the numbers which are multiplied."""
    if itemsize > 2:
        return _FLOAT32_TILES
    table = _PORTABLE_TILES if not gpu.hopper else _HOPPER_FP8_TILES if itemsize == 1 else _HOPPER_TILES
    return next(tiles for most, tiles in table.items() if rows_per_expert <= most)
