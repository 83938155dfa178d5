"""The activation buffers, which are allocated once so that no step can run out of memory."""

import torch
from torch import Tensor

from sangam.kernels.backend import Kernels
from sangam.kernels.experts.tables import ExpertScratch
from sangam.kernels.rowwise.reference import RMSNorm
from sangam.models.sizes import buffer_sizes
from sangam.models.spec import ModelSpec


def activation_bytes(spec: ModelSpec, rows: int, dtype: torch.dtype, sharded: bool = False) -> int:
    tables = ExpertScratch.bytes_for(spec.gating, rows) if spec.gating else 0
    return sum(buffer_sizes(spec, rows, sharded).values()) * dtype.itemsize + tables


class Workspace:
    """What every layer computes with: the kernels, and buffers for a step of up to `rows` rows."""

    def __init__(self, spec: ModelSpec, kernels: Kernels, rows: int, like: Tensor, sharded: bool) -> None:
        self.kernels = kernels
        self.buffers = {
            name: like.new_empty(size, dtype=kernels.term_dtype if name == "branches" else None)
            for name, size in buffer_sizes(spec, rows, sharded).items()
        }
        self.row_scales = like.new_empty(rows, dtype=torch.float32)
        self.expert_scratch = ExpertScratch.new(spec.gating, rows, like.device) if spec.gating else None

    def view(self, buffer: str, rows: int, width: int) -> Tensor:
        return self.buffers[buffer].as_strided((rows, width), (width, 1))

    def normed(self, x: Tensor, norm: RMSNorm) -> Tensor:
        out = self.view("normed", *x.shape)
        self.kernels.rms_norm(x, norm, out)
        return out
