"""What every rank of a worker has: its part of the model, a runner, and an endpoint for KV transfer."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from sangam.cluster.launch import WorkerOptions
from sangam.cluster.process import shorten_spinning
from sangam.cluster.wire import is_loopback
from sangam.core.settings import Settings
from sangam.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class RankSetup:
    rank: int
    settings: Settings  # with this rank's device
    options: WorkerOptions
    checkpoint: Checkpoint
    token_limit: int
    token: str
    kv_host: str
    meeting_place: str  # a file, in which the ranks find each other. Rank 0 then removes it


@dataclass(frozen=True)
class RankReady:
    fingerprint: str
    kv_port: int


def import_torch() -> None:
    """Done late, so that a refusal or the server's death is noticed without waiting for it."""
    shorten_spinning()
    gc.disable()  # the import would set off many full collections
    import sangam.cluster.transfer.endpoint
    import sangam.engine.startup  # noqa: F401

    gc.freeze()
    gc.enable()


class Rank:
    """One process's part of a worker. A worker without tensor parallelism has only rank 0."""

    def __init__(
        self,
        setup: RankSetup,
        report: Callable[[object], None],
        fail: Callable[[str], object],
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Load, together with the other ranks. Run the steps in the calling thread."""
        import torch

        from sangam.cluster.transfer.endpoint import TransferEndpoint
        from sangam.cluster.weights.handler import RpcHandler
        from sangam.engine.groups import keep_nccl_on_loopback
        from sangam.engine.rendezvous import join_ranks
        from sangam.engine.startup import load, open_device

        settings, options, group = setup.settings, setup.options, None
        if options.threads is not None:
            torch.set_num_threads(options.threads)
        if is_loopback(setup.kv_host):
            keep_nccl_on_loopback()
        if (size := settings.tensor_parallel_size) > 1:
            try:
                device, graphs = open_device(settings.device), not settings.enforce_eager
                group = join_ranks(setup.meeting_place, setup.rank, size, device, graphs, fail)
            finally:
                if setup.rank == 0:  # now, or a worker that is killed while it loads would leave it behind
                    Path(setup.meeting_place).unlink(missing_ok=True)
            progress(f"{size} ranks are joined by {'NCCL' if group.capturable else 'Gloo'}")
        self.loaded = load(
            settings,
            setup.checkpoint,
            setup.token_limit,
            options.memory_share,
            progress,
            role=options.role,
            group=group,
        )
        self.runner = self.loaded.runner
        self.rpc_handler = RpcHandler(self.loaded, setup.checkpoint.spec, setup.rank)
        sliding = setup.checkpoint.spec.sliding
        self.transfers = TransferEndpoint(
            self.runner.slots.kv.pool,
            self.runner.model.kernels,
            (setup.kv_host, options.kv_port and options.kv_port + setup.rank),
            setup.token,
            settings.worker_timeout,
            report,
            settings.kv_transport,
            (self.runner.slots.kv_groups[1].pool, sliding.layers) if sliding else None,
        )

    def ready(self) -> RankReady:
        return RankReady(self.loaded.weights.fingerprint(), self.transfers.address[1])
