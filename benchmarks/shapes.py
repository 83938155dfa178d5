"""The two real model shapes, and the figures that the benchmarks print beside their own."""

from dataclasses import dataclass
from pathlib import Path

from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint

CONFIGS = Path(__file__).parents[1] / "tests" / "data" / "configs"
LONGEST_ARXIV_ROW = 4480


@dataclass(frozen=True)
class Shape:
    folder: Path
    workload: str
    baseline: dict  # the paper's authors' release on an H100, by the same protocol

    @property
    def spec(self):
        return open_checkpoint(Settings(model=str(self.folder)), warn=False).spec


SHAPES = {
    "llada": Shape(
        CONFIGS / "llada-8b-instruct", "sharegpt", {"saturate": 1.30, "open": 5.76, "single": 1.87}
    ),
    "dream": Shape(CONFIGS / "dream-7b-instruct", "arxiv", {"saturate": 1.59, "open": 4.11, "single": 1.89}),
}
