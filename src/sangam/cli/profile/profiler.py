"""Loads a model, times its steps, and makes its profile."""

from collections.abc import Callable

import torch

from sangam import __version__
from sangam.cli.profile.timing import StepTimer
from sangam.core.settings import Settings, flag_of
from sangam.engine.memory import measure_memory
from sangam.engine.startup import load
from sangam.models.checkpoint import open_checkpoint
from sangam.models.sizes import graph_sizes
from sangam.models.workspace import activation_bytes
from sangam.sim.fit import fit_step_cost
from sangam.sim.profiles import DescribedModel, ModelProfile
from sangam.sim.sources import usual_tokens_per_pass

_COSTLY_SETTINGS = (
    "revision",
    "attention",
    "dtype",
    "quantization",
    "gpu_memory_utilization",
    "enforce_eager",
    "deterministic",
)


def measure(
    settings: Settings, seconds: float, link_bytes_per_s: float, log: Callable[[str], None]
) -> ModelProfile:
    checkpoint = open_checkpoint(settings, warn=False)
    spec = checkpoint.spec
    loaded = load(settings, checkpoint, spec.vocab_size, progress=log)
    timer = StepTimer(loaded, checkpoint)
    pool = loaded.runner.slots.kv.pool
    device = torch.cuda.get_device_name(pool.device) if pool.is_cuda else "CPU"
    rows = loaded.capacity.step_rows
    activations = activation_bytes(spec, rows, pool.dtype)
    pools_bytes = sum(group.pool.nbytes for group in loaded.runner.slots.kv_groups)
    unused = measure_memory(pool.device, settings.gpu_memory_utilization)

    log(f"timing steps on {device} for {seconds:g} s")
    samples = timer.time_phases(seconds, log)
    graphed = pool.is_cuda and not settings.enforce_eager and loaded.runner.model.kernels.capturable
    weights = "random" if settings.load_format == "dummy" else "real"
    return ModelProfile(
        checkpoint=settings.model,
        serve_flags=_serve_flags(settings),
        device=device,
        described=DescribedModel.of(checkpoint),
        source=f"sangam profile {__version__}: {len(samples)} steps in {samples[-1].end_s:.0f} s, "
        f"{str(pool.dtype).removeprefix('torch.')}, {weights} weights. The link's speed is assumed.",
        tokens_per_pass=usual_tokens_per_pass(spec),
        schedules_ahead=pool.is_cuda,
        memory_bytes=pools_bytes + activations + int(unused.available * unused.pool_share),
        kv_token_bytes=spec.kv_groups[0].token_size * pool.itemsize,
        step_row_bytes=activations // rows,
        link_bytes_per_s=link_bytes_per_s,
        step=fit_step_cost(samples, graph_sizes(spec, rows) if graphed else ()),
        samples=tuple(samples),
    )


def _serve_flags(settings: Settings) -> tuple[str, ...]:
    flags: list[str] = []
    for name in _COSTLY_SETTINGS:
        if (value := getattr(settings, name)) != getattr(Settings, name):
            flags += [flag_of(name)] if value is True else [flag_of(name), str(value)]
    return tuple(flags)
