"""One rank's side of updates and sleep. It runs in the thread of the steps, while there are none."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from sangam.cluster.weights.group import TrainerGroup
from sangam.cluster.weights.messages import (
    Discard,
    FromFolder,
    FromGroup,
    FromTensors,
    JoinTrainer,
    Rpc,
    RpcResult,
    Sleep,
    Wake,
    Write,
)
from sangam.cluster.weights.sharing import AttachedTensors
from sangam.core.errors import ConfigError
from sangam.engine.startup import Loaded
from sangam.models.lora.merging import open_reader
from sangam.models.named import NamedUpdate, float_type
from sangam.models.spec import ModelSpec
from sangam.models.updates import open_update, stamp_of

logger = logging.getLogger(__name__)


class RpcHandler:
    def __init__(self, loaded: Loaded, spec: ModelSpec, rank: int) -> None:
        self._weights, self._regions, self._spec, self._rank = loaded.weights, loaded.regions, spec, rank
        self._device = loaded.weights.like.device
        self._write: Callable[[], None] | None = None  # of the update that has been checked
        self._attached: AttachedTensors | None = None
        self._group: TrainerGroup | None = None
        self._broadcast: NamedUpdate | None = None  # the update whose parts come over the group
        self._receiving = False  # the trainer has announced tensors, and they have not all arrived

    def do(self, rpc: Rpc) -> RpcResult:
        try:
            done = RpcResult(names=self._do(rpc) or [])
        except Exception as error:  # the front process decides whether the worker may serve on
            if not isinstance(error, ConfigError | OSError | RuntimeError):
                logger.exception("%s failed", type(rpc).__name__)
            done = RpcResult(" ".join(str(error).split()) or repr(error))
        if done.error or isinstance(rpc, Write | Discard):
            self._end_update()
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        return done

    def _do(self, rpc: Rpc) -> list[str] | None:
        match rpc:
            case FromFolder():
                return self._check_folder(rpc)
            case FromTensors():
                return self._check_tensors(rpc)
            case FromGroup():
                return self._expect(rpc)
            case Write():
                assert self._write is not None
                self._write()
            case JoinTrainer(host, port, rank, size, backend, timeout):
                self._leave_group()
                on_gpu = self._device.type == "cuda"
                if backend == "nccl" and not on_gpu:
                    raise ConfigError("NCCL needs a GPU, and this worker is on the CPU: use gloo")
                backend = backend or ("nccl" if on_gpu else "gloo")
                self._group = TrainerGroup(backend, host, port, rank + self._rank, size, timeout)
            case Sleep(keep_weights):
                self._regions.sleep(keep_weights)
            case Wake(tags):
                if "weights" in tags:
                    self._regions.weights.wake()
                if "kv_cache" in tags:
                    self._regions.buffers.wake()
                    self._regions.kv.wake()
        return None

    def _check_folder(self, source: FromFolder) -> list[str]:
        checkpoint = open_update(Path(source.path), self._spec)

        def require_unchanged() -> None:
            if stamp_of(checkpoint) != source.stamp:
                raise ConfigError(f"the files in {source.path} are not as they were when the update began")

        def write() -> None:
            self._weights.load(checkpoint.folder, lambda _: None, open_reader(checkpoint))
            require_unchanged()

        require_unchanged()
        self._weights.rehearse(open_reader(checkpoint))
        self._write = write
        return list(self._weights.by_checkpoint_name())

    def _check_tensors(self, source: FromTensors) -> list[str]:
        update = NamedUpdate(self._weights, self._spec)
        names = [name for info in source.tensors for name in update.names_in(info.name, info.shape)]
        self._attached = attached = AttachedTensors(source, self._device)
        for info in source.tensors:
            update.check(info.name, attached.read(info))

        def write() -> None:
            for info in source.tensors:
                update.write(info.name, attached.read(info))

        self._write = write
        return names

    def _expect(self, source: FromGroup) -> list[str]:
        self._receiving = True
        if source.first or self._broadcast is None:
            self._broadcast = NamedUpdate(self._weights, self._spec)
        update, dtypes = self._broadcast, [float_type(info.name, info.dtype) for info in source.tensors]

        def write() -> None:
            assert self._group is not None
            for info, dtype in zip(source.tensors, dtypes, strict=True):
                self._group.broadcast(
                    tensor := torch.empty(info.shape, dtype=dtype, device=self._group.device)
                )
                update.check(info.name, tensor)
                update.write(info.name, tensor)
            self._receiving = False

        self._write = write
        return [name for info in source.tensors for name in update.names_in(info.name, info.shape)]

    def _end_update(self) -> None:
        if self._attached is not None:
            self._attached.close()
        if self._receiving:  # a broadcast that is left over would be taken for a later tensor
            self._leave_group()
        self._write, self._attached, self._receiving = None, None, False

    def _leave_group(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.close()
