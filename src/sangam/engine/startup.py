"""Starts a worker's engine: sizes its memory, loads the weights and warms up the runner."""

import math
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace

import torch

from sangam.core.errors import ConfigError
from sangam.core.layout import Role
from sangam.core.scheduling.capacity import Capacity, GuessLimits, WindowPool
from sangam.core.settings import Settings
from sangam.engine.guess_limits import warm_up_branches
from sangam.engine.memory import measure_memory
from sangam.engine.runner import Runner
from sangam.engine.sleep import Regions
from sangam.kernels.backend import Kernels
from sangam.kernels.blocked.allocate import new_blocked
from sangam.kernels.exact.backend import ExactKernels
from sangam.kernels.select import select_kernels
from sangam.models.checkpoint import Checkpoint
from sangam.models.collectives import RankGroup
from sangam.models.gemma.transformer import GemmaTransformer
from sangam.models.lora.merging import open_reader
from sangam.models.lora.stacks import AdapterWeights
from sangam.models.quantization.choice import choose_formats
from sangam.models.sharding import shard_of
from sangam.models.sizes import TOO_BIG, choose_limits, fit_worker, with_mixture_budget
from sangam.models.spec import ModelSpec
from sangam.models.transformer import Transformer
from sangam.models.weights import META, Weights
from sangam.models.workspace import activation_bytes
from sangam.text.grammar import Grammars
from sangam.text.vocabulary import load_vocabulary

# glibc reuses freed blocks up to the largest size that it has seen freed, if that is under 32 MiB. Larger
# temporaries get fresh pages every time, which can cost a fifth of a pass.
_REUSED_BYTES = 30 * 2**20
_LARGEST_FLOAT32_ON_CPU = 2 * 10**9


@dataclass(frozen=True)
class Loaded:
    runner: Runner
    capacity: Capacity
    weights: Weights
    grammars: Grammars
    guess_limits: GuessLimits | None
    regions: Regions


def load(
    settings: Settings,
    checkpoint: Checkpoint,
    token_limit: int,
    memory_share: float = 1.0,
    progress: Callable[[str], None] = lambda _: None,
    kernels: Kernels | None = None,
    role: Role = "colocated",
    group: RankGroup | None = None,
) -> Loaded:
    """Load and warm up the model. Call it from the thread that runs steps, whose CUDA stream it sets."""
    rank, ranks = (group.rank, group.size) if group else (0, 1)
    spec = shard_of(checkpoint.spec, rank, ranks)
    device = open_device(settings.device)
    dtype = _choose_dtype(settings, checkpoint.spec, device)
    memory = measure_memory(device, settings.gpu_memory_utilization, memory_share)
    reader = None if settings.load_format == "dummy" else open_reader(checkpoint)
    formats = choose_formats(checkpoint.spec, reader, settings, dtype, device)
    if (
        kernels is None
        and spec.gemma
        and dtype == torch.float32
        and device.type == "cpu"
        and not formats.schemes
    ):
        kernels = ExactKernels(math.gcd(spec.heads, spec.mlp_size, spec.expert_size))
        formats = replace(formats, blocked=False)
    weight_bytes = Weights(checkpoint.spec, dtype, META, formats, rank, ranks).nbytes
    memory = memory.take(weight_bytes, "the weights", TOO_BIG)
    served = checkpoint.stacked_adapters
    planned = AdapterWeights(served, checkpoint.spec, dtype, META, rank, ranks) if served else None
    if planned:
        memory = memory.take(planned.nbytes, "the adapters", "give fewer --lora-modules")

    def step_bytes(rows: int) -> int:
        own = activation_bytes(spec, rows, dtype, sharded=group is not None)
        return own + (planned.step_bytes(rows) if planned else 0)

    on_gpu = device.type == "cuda"
    limits = choose_limits(settings, checkpoint.spec, on_gpu)
    if limits is None and settings.speculation not in ("auto", "off", 0):
        progress("speculation is off: it needs a model that unmasks, and real weights or --dummy-acceptance")
    sized = with_mixture_budget(settings, spec, step_bytes, memory) if on_gpu else settings
    capacity = fit_worker(
        sized, role, spec, checkpoint.max_model_len, memory, step_bytes, dtype.itemsize, limits
    )
    if group is not None:
        capacity = _smallest(capacity, group)
        if settings.deterministic:
            group.keep_order(device)
    limits = limits and replace(limits, rows=min(limits.rows, capacity.step_rows))

    regions = Regions(settings.enable_sleep_mode and device.type == "cuda")
    try:
        with regions.weights.allocating():
            weights = Weights(checkpoint.spec, dtype, device, formats, rank, ranks)
        # The pool is claimed first: loading takes long enough for another process to take the memory.
        pages = capacity.pages + capacity.pages_for(limits.rows if limits else 0)
        sizes = pages, capacity.sliding.pages if capacity.sliding else 0
        shapes = [
            one.pool_shape(n, settings.page_size) for one, n in zip(spec.kv_groups, sizes, strict=False)
        ]
        heads = spec.heads, spec.kv_heads, spec.head_size
        kernels = kernels or select_kernels(*heads, dtype, device, settings.deterministic)
        # Triton kernels read whole tiles, so unwritten KV must be finite. On a CPU, untouched pages are free.
        allocate = torch.zeros if kernels.capturable else torch.empty
        with regions.kv.allocating():
            pools = [allocate(shape, dtype=dtype, device=device) for shape in shapes]
        shared = weights, kernels, capacity.step_rows, capacity.max_length, group
        with regions.buffers.allocating():
            adapters = AdapterWeights(served, checkpoint.spec, dtype, device, rank, ranks) if served else None
            model = (
                GemmaTransformer(*shared, capacity.slots) if spec.gemma else Transformer(*shared, adapters)
            )
        if adapters:
            progress("loading the adapters")
            adapters.load()
        if reader is None:
            progress("drawing random weights")
            weights.randomize()
        else:
            weights.load(checkpoint.folder, progress, reader)
            if adapters:
                adapters.check_copies(weights)
        if device.type == "cuda":
            torch.cuda.empty_cache()  # the temporary tensors of loading
        else:
            torch.empty(_REUSED_BYTES, dtype=torch.uint8)
        loaded_at = time.monotonic()
        grammars = Grammars(lambda: load_vocabulary(checkpoint))
        runner = Runner(model, pools, capacity, token_limit, grammars, limits.rows if limits else 0)
        graphs = not settings.enforce_eager and (group is None or group.capturable)
        runner.warm_up(graphs, progress)
        if limits and device.type == "cuda":
            limits = warm_up_branches(runner, limits, graphs)
            if limits.guesses is None:
                progress(f"forwards of up to {limits.free_rows} rows are nearly free")
    except torch.OutOfMemoryError:
        raise ConfigError(
            f"{device} ran out of memory while loading; free it, or lower --gpu-memory-utilization"
        ) from None
    progress(f"warmed up in {time.monotonic() - loaded_at:.1f} s")
    return Loaded(runner, capacity, weights, grammars, limits, regions)


def _smallest(capacity: Capacity, group: RankGroup) -> Capacity:
    """What every rank can hold."""
    sliding = capacity.sliding and WindowPool(*map(group.minimum, astuple(capacity.sliding)))
    sizes = capacity.pages, capacity.max_length, capacity.token_budget
    pages, max_length, budget = map(group.minimum, sizes)
    return replace(capacity, pages=pages, max_length=max_length, token_budget=budget, sliding=sliding)


def open_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise ConfigError(f"--device {name}: PyTorch sees {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(index)
    torch.cuda.set_stream(torch.cuda.Stream())  # graphs cannot be captured on the default stream
    return torch.device("cuda", index)


def describe_arithmetic(device: torch.device) -> str:
    """Two workers with the same description round alike."""
    if device.type == "cpu":
        return f"a CPU with {torch.backends.cpu.get_cpu_capability()} and PyTorch {torch.__version__}"
    major, minor = torch.cuda.get_device_capability(device)
    return f"a GPU of capability {major}.{minor} and PyTorch {torch.__version__}"


def _choose_dtype(settings: Settings, spec: ModelSpec, device: torch.device) -> torch.dtype:
    if (name := settings.dtype) != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[name]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_properties(device).major >= 8 else torch.float16
    at_load = settings.quantization == "int8" and not spec.quantization
    square = spec.hidden_size, spec.hidden_size
    # Beside the error of rounding the inputs to int8, bfloat16's is small.
    if at_load and all(new_blocked(square, one) for one in (torch.int8, torch.bfloat16)):
        return torch.bfloat16
    return torch.float32 if spec.parameters < _LARGEST_FLOAT32_ON_CPU else torch.bfloat16
