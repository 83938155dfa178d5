"""RPCs, as in vLLM's `collective_rpc`: what every rank of a worker is told to do while no request runs.

An update takes two. The first checks its source and changes nothing; then comes `Write` or `Discard`.
"""

from dataclasses import dataclass, field
from typing import Literal

Tag = Literal["weights", "kv_cache"]
Backend = Literal["nccl", "gloo"]


@dataclass
class TensorInfo:
    """A trainer's tensor. Its bytes are at `offset` in the GPU allocation `handle`, or else in a file."""

    name: str
    dtype: str
    shape: list[int]
    offset: int = 0
    handle: bytes | None = None


@dataclass
class FromFolder:
    path: str
    stamp: str  # of its files, when the update was asked for


@dataclass
class FromTensors:
    tensors: list[TensorInfo]
    machine: str  # on which they lie
    file: str


@dataclass
class FromGroup:
    """The trainer is about to broadcast these, in order."""

    tensors: list[TensorInfo]
    first: bool  # of the parts of one update


@dataclass
class Write:
    """Write the update that has been checked."""


@dataclass
class Discard:
    """Drop the update that has been checked, and leave the trainer's group if that was its source."""


@dataclass
class JoinTrainer:
    host: str
    port: int
    rank: int  # of the worker's rank 0
    size: int
    backend: Backend | None
    timeout: float


@dataclass
class Sleep:
    keep_weights: bool


@dataclass
class Wake:
    tags: list[Tag]


Update = FromFolder | FromTensors | FromGroup
Rpc = Update | Write | Discard | JoinTrainer | Sleep | Wake


@dataclass
class RpcResult:
    error: str | None = None
    names: list[str] = field(default_factory=list)  # of the model's tensors that an update has
