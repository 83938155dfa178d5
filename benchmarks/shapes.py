"""The two real model shapes, and the figures that the benchmarks print beside their own."""

from dataclasses import dataclass
from pathlib import Path

from sangam.core.settings import Settings
from sangam.models.checkpoint import open_checkpoint

CONFIGS = Path(__file__).parents[1] / "tests" / "data" / "configs"
LONGEST_ARXIV_ROW = 4480
FLOPS_PER_S, BYTES_PER_S = 690e12, 3.0e12  # an H100's


@dataclass(frozen=True)
class Shape:
    folder: Path
    workload: str
    # On an H100, by scenario:
    baseline: dict  # the paper's authors' release, by the same protocol
    target: dict
    limit: dict  # the needed arithmetic at 690 TFLOP/s, and decodes at memory speed

    @property
    def spec(self):
        return open_checkpoint(Settings(model=str(self.folder)), warn=False).spec


SHAPES = {
    "llada": Shape(
        CONFIGS / "llada-8b-instruct",
        "sharegpt",
        baseline={"saturate": 1.30, "open": 5.76, "single": 1.87},
        target={"saturate": 1.77, "open": 3.0, "single": 1.2, "fp8": 2.8, "all lossy": 4.4},
        limit={"saturate": 2.04, "single": 1.0},
    ),
    "dream": Shape(
        CONFIGS / "dream-7b-instruct",
        "arxiv",
        baseline={"saturate": 1.59, "open": 4.11, "single": 1.89},
        target={"saturate": 2.14, "open": 2.1, "single": 1.2, "fp8": 3.5, "all lossy": 6.0},
        limit={"saturate": 2.33, "single": 0.95},
    ),
}
