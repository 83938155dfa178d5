"""The activation buffers, which are allocated once so that no step can run out of memory."""

import torch
from torch import Tensor

from sangam.kernels.backend import Kernels
from sangam.kernels.experts.tables import ExpertScratch
from sangam.kernels.rowwise.reference import RMSNorm
from sangam.models.spec import ModelSpec

LOGIT_ROWS = 1024  # logits are computed for this many rows at a time


def _buffer_sizes(spec: ModelSpec, rows: int, sharded: bool) -> dict[str, int]:
    per_row = spec.gating.per_row if spec.gating else 0
    query_size = max(spec.heads * group.head_size for group in spec.kv_groups)
    qkv_size = max((spec.heads + 2 * group.kv_heads) * group.head_size for group in spec.kv_groups)
    mlp_size = spec.gemma.conditioning_size if spec.gemma else spec.mlp_size
    two_branches = 2 * rows * spec.hidden_size if spec.gemma else 0
    widest = max(2 * mlp_size, 2 * spec.expert_size, query_size, per_row * spec.hidden_size)
    return {
        "hidden": rows * spec.hidden_size,
        "head_hidden": rows * spec.hidden_size,
        # A norm's output, or any linear layer's input in FP8.
        "normed": rows * max(spec.hidden_size, mlp_size // 2, query_size // 2),
        "partial": rows * spec.hidden_size * sharded,  # one rank's term of a layer's output
        "qkv": rows * qkv_size,
        "branches": two_branches,  # the outputs of DiffusionGemma's sublayers, before their norms
        "expert_inputs": two_branches,  # of its experts and its router, or of self-conditioning
        # Attention's output, or SwiGLU's.
        "mixed": rows * max(query_size, mlp_size, per_row * spec.expert_size),
        # SwiGLU's input, the experts' outputs, the head's queries, or logits.
        "wide": max(rows * widest, min(rows, LOGIT_ROWS) * spec.vocab_size),
    }


def activation_bytes(spec: ModelSpec, rows: int, dtype: torch.dtype, sharded: bool = False) -> int:
    tables = ExpertScratch.bytes_for(spec.gating, rows) if spec.gating else 0
    return sum(_buffer_sizes(spec, rows, sharded).values()) * dtype.itemsize + tables


class Workspace:
    """What every layer computes with: the kernels, and buffers for a step of up to `rows` rows."""

    def __init__(self, spec: ModelSpec, kernels: Kernels, rows: int, like: Tensor, sharded: bool) -> None:
        self.kernels = kernels
        self.buffers = {
            name: like.new_empty(size, dtype=kernels.term_dtype if name == "branches" else None)
            for name, size in _buffer_sizes(spec, rows, sharded).items()
        }
        self.row_scales = like.new_empty(rows, dtype=torch.float32)
        self.expert_scratch = ExpertScratch.new(spec.gating, rows, like.device) if spec.gating else None

    def view(self, buffer: str, rows: int, width: int) -> Tensor:
        return self.buffers[buffer].as_strided((rows, width), (width, 1))

    def normed(self, x: Tensor, norm: RMSNorm) -> Tensor:
        out = self.view("normed", *x.shape)
        self.kernels.rms_norm(x, norm, out)
        return out
