"""Decides which device each worker gets, and starts workers as local processes."""

import asyncio
import contextlib
import ctypes
import logging
import os
import shutil
import signal
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import msgspec

from sangam.core.errors import ConfigError
from sangam.core.layout import Role, first_roles
from sangam.core.settings import TOKEN_VARIABLE, Settings

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    """What a worker needs to join. Settings that are None are taken from the server."""

    role: Role
    device: str = "auto"
    rank_devices: tuple[str, ...] = ()  # by default, `device` and the GPUs after it
    host: str = "127.0.0.1"
    port: int = 0
    launch: int | None = None
    parent: int | None = None  # the process that it must not outlive
    memory_share: float = 1.0
    threads: int | None = None
    model: str | None = None
    tokenizer: str | None = None
    sampler_file: str | None = None
    dtype: str | None = None
    kv_cache_tokens: int | None = None
    gpu_memory_utilization: float | None = None
    deterministic: bool = False  # whether it insists that the server is
    kv_host: str | None = None
    kv_port: int = 0
    log_level: int = logging.WARNING


class Launcher(Protocol):
    async def assign_devices(self) -> list[WorkerOptions]:
        """The role and the device of each worker."""

    async def run(self, options: WorkerOptions, token: str) -> str:
        """Run a worker until it exits, and say how it did. Cancelling kills it."""

    def close(self) -> None: ...


def gpus_to_use(settings: Settings, visible: int, where: str) -> int:
    if settings.device == "cpu":
        if settings.gpus is not None:
            raise ConfigError(
                "--gpus cannot go with --device cpu; --layout sets the number of workers, as in 4C or auto:4"
            )
        return 0
    if settings.device != "auto" and visible == 0:
        raise ConfigError(f"--device {settings.device}: {where} has no GPU that PyTorch can use")
    if (settings.gpus or 0) > visible:
        raise ConfigError(f"--gpus {settings.gpus}: {where} has {visible} GPUs that PyTorch can use")
    return settings.gpus or visible


def check_transport(settings: Settings, workers: Sequence[WorkerOptions]) -> None:
    """Refuse a --kv-transport that these workers cannot use, before they load the model."""
    transport = settings.kv_transport
    if transport in ("ipc", "nccl") and any(worker.device == "cpu" for worker in workers):
        raise ConfigError(f"--kv-transport {transport} needs GPUs, and the workers are on the CPU")
    if transport == "ipc" and settings.enable_sleep_mode:
        raise ConfigError("--kv-transport ipc cannot map the memory of workers that can sleep; leave it out")
    senders = [worker for worker in workers if worker.role == "prefill" or settings.auto_layout]
    if transport == "nccl" and any(worker.memory_share < 1 for worker in senders):
        raise ConfigError("--kv-transport nccl cannot link workers that share a GPU; ipc and gloo can")


def place_ranks(options: WorkerOptions, settings: Settings, visible: int) -> WorkerOptions:
    """Give devices to the ranks of a worker that was started by hand: its --device and the GPUs after it.

    Under Slurm, the first GPU follows by default from the task's number on the node. That number wraps
    around, so a task that Slurm has bound to its own GPUs takes those.
    """
    size, task = settings.tensor_parallel_size, os.environ.get("SLURM_LOCALID", "")
    first = int(task) * size % visible if visible and task.isdecimal() else 0
    first = int(settings.device.partition(":")[2] or first)
    options = spread_ranks(options, size, [f"cuda:{n}" for n in range(first, visible)] or [settings.device])
    return replace(options, threads=max(1, cores() // size)) if size > 1 else options


def spread_ranks(options: WorkerOptions, size: int, devices: Sequence[str]) -> WorkerOptions:
    """The ranks take the devices in turn, and those on one device split the worker's memory there."""
    taken = tuple(devices[rank % len(devices)] for rank in range(size))
    share = options.memory_share / taken.count(taken[0])
    return replace(options, device=taken[0], rank_devices=taken, memory_share=share)


class LocalLauncher:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self._settings = settings
        self._folder = folder

    async def assign_devices(self) -> list[WorkerOptions]:
        settings = self._settings
        visible = 0 if settings.device == "cpu" else await _count_gpus()
        gpus = gpus_to_use(settings, visible, "this machine")
        first = int(settings.device.partition(":")[2] or 0)
        if ":" in settings.device:
            gpus = settings.gpus or max(min(settings.tensor_parallel_size, visible - first), 1)
        if first + gpus > visible:
            raise ConfigError(f"--device {settings.device}: this machine has {visible} GPUs")
        size = settings.tensor_parallel_size
        roles = first_roles(settings.layout, gpus // size)
        devices = [f"cuda:{first + index % gpus}" if gpus else "cpu" for index in range(len(roles) * size)]
        groups = [tuple(devices[start : start + size]) for start in range(0, len(devices), size)]
        sharers = Counter(devices)
        return [
            WorkerOptions(
                role=role,
                device=group[0],
                rank_devices=group,
                memory_share=1 / max(sharers[device] for device in group),
                threads=max(1, cores() // len(devices)) if len(devices) > 1 else None,
                model=str(self._folder),
                parent=os.getpid(),
            )
            for role, group in zip(roles, groups, strict=True)
        ]

    async def run(self, options: WorkerOptions, token: str) -> str:
        return await run_worker_process(options, token)

    def close(self) -> None:
        """Each process ends with the call that runs it."""


def python_module(name: str, *arguments: object) -> tuple[list[str], dict[str, str]]:
    """The command and the environment that run a module of this very copy of Sangam."""
    package_root = str(Path(__file__).resolve().parents[2])
    paths = [] if package_root.endswith("-packages") else [package_root]
    paths += filter(None, [os.environ.get("PYTHONPATH")])
    # -P keeps the user's folder, whose files could shadow modules, off the import path.
    command = [sys.executable, "-P", "-m", name, *map(str, arguments)]
    return command, {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}


async def run_worker_process(options: WorkerOptions, token: str) -> str:
    command, environment = python_module("sangam.cluster.worker", msgspec.json.encode(options).decode())
    process = await asyncio.create_subprocess_exec(
        *command,
        env=environment | {TOKEN_VARIABLE: token},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=2,  # standard output may be carrying a reply
        start_new_session=True,  # Ctrl-C is for the server, which then stops its workers in good order
    )
    try:
        return how_it_ended(await process.wait())
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


def how_it_ended(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", perhaps for lack of host memory" if -status == signal.SIGKILL else ""
    return f"was ended by a signal ({signal.strsignal(-status)}){hint}"


def die_with(parent: int) -> None:
    """Covers a process that is stopped or hung, and so cannot notice that its connection closed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)


async def _count_gpus() -> int:
    """Asked of another process, because the front process never touches CUDA."""
    if not (shutil.which("nvidia-smi") or any(map(os.path.exists, _GPU_DEVICE_FILES))):
        return 0
    script = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-c", script, stdout=asyncio.subprocess.PIPE
    )
    words = (await process.communicate())[0].split()
    if process.returncode != 0 or not words or not words[-1].isdigit():
        raise ConfigError("PyTorch failed while looking for GPUs; --device cpu does without them")
    return int(words[-1])


_GPU_DEVICE_FILES: Sequence[str] = ("/dev/nvidiactl", "/dev/dxg")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
