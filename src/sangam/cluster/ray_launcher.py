"""Places workers on a Ray cluster that the user runs. Tokens and KV never go through Ray."""

import asyncio
import ipaddress
import math
import os
from dataclasses import replace
from typing import Any

import msgspec

from sangam.cluster.launch import WorkerOptions, gpus_to_use, roles_for, run_worker_process
from sangam.core.errors import ConfigError
from sangam.core.settings import Settings


def _run_on_node(encoded: bytes, token: str) -> str:
    """A Ray task. The worker is its child, so that cancelling the task kills even a stopped worker."""
    options = replace(msgspec.json.decode(encoded, type=WorkerOptions), parent=os.getpid())
    return asyncio.run(run_worker_process(options, token))


class RayLauncher:
    def __init__(self, settings: Settings) -> None:
        try:
            import ray
        except ImportError:
            raise ConfigError("--launcher ray needs Ray: install Sangam with its ray extra") from None
        if ":" in settings.device:
            raise ConfigError("--launcher ray chooses the GPUs, so --device must be auto, cuda or cpu")
        self._ray: Any = ray
        self._settings = settings
        self._attached = False

    async def plan(self) -> list[WorkerOptions]:
        ray, settings = self._ray, self._settings
        if not ray.is_initialized():
            try:  # "auto" finds a running cluster, and never starts one
                await asyncio.to_thread(
                    ray.init, os.environ.get("RAY_ADDRESS") or "auto", logging_level="warning"
                )
            except (ConnectionError, ValueError, RuntimeError) as error:
                cause = " ".join(str(error).split())
                raise ConfigError(
                    f"--launcher ray cannot attach to a Ray cluster (RAY_ADDRESS): {cause}"
                ) from None
            self._attached = True
        hosts = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
        if len(hosts) > 1 and _is_local_only(settings.cluster_host):
            raise ConfigError(
                "the Ray cluster has several hosts: set --cluster-host to an address that they reach"
            )
        gpus = gpus_to_use(settings, int(ray.available_resources().get("GPU", 0)), "the Ray cluster")
        roles = roles_for(settings, gpus)
        # Ray does not say which workers share a CPU host, so each assumes that all of them do.
        share = 1 / math.ceil(len(roles) / max(gpus, 1))
        device, threads = ("cuda", None) if gpus else ("cpu", max(1, (os.cpu_count() or 1) // len(roles)))
        return [
            WorkerOptions(role=role, device=device, memory_share=share, threads=threads) for role in roles
        ]

    async def run(self, options: WorkerOptions, token: str) -> str:
        ray = self._ray
        on_gpu = options.device == "cuda"
        task = ray.remote(
            num_cpus=0,
            num_gpus=math.floor(options.memory_share * 1000) / 1000 if on_gpu else 0,
            max_calls=1,
            max_retries=0,  # the supervisor restarts it, with back-off
            scheduling_strategy="DEFAULT" if on_gpu else "SPREAD",
        )(_run_on_node).remote(msgspec.json.encode(options), token)
        try:
            return str(await task)
        except ray.exceptions.RayError as error:
            return f"was lost by Ray ({type(error).__name__})"
        finally:
            ray.cancel(task, force=True)

    def close(self) -> None:
        if self._attached:
            self._ray.shutdown()


def _is_local_only(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
