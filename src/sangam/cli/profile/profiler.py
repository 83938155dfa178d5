"""Times real steps of the real worker loop, in this process, over a spread of loads."""

import gc
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from sangam import __version__
from sangam.core.errors import ConfigError
from sangam.core.messages import Decode, Fetch, Passed, Prefill, Release, Report, Stepped
from sangam.core.request.decoding import Decoding
from sangam.core.request.passes import PassBuilder
from sangam.core.request.state import RequestState
from sangam.core.scheduling.capacity import USUAL_BLOCK
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.settings import Settings, flag_of
from sangam.core.step import KVTransfer, Step
from sangam.engine.graphs import graph_sizes
from sangam.engine.loop import WorkerLoop
from sangam.engine.memory import measure_memory
from sangam.engine.runner import PendingResult, Runner
from sangam.engine.startup import Loaded, load
from sangam.models.checkpoint import open_checkpoint
from sangam.models.workspace import activation_bytes
from sangam.sim.cost import Work
from sangam.sim.fit import fit_step_cost
from sangam.sim.profiles import ModelProfile, Sample

_MIN_STEPS = 4  # of a phase, however slow the device
_CPU_SCALE = 6  # a CPU gets this many times fewer clients, or a phase would be a few very long steps
_COMMITS = (1, 3)
_COSTLY_SETTINGS = ("revision", "dtype", "quantization", "gpu_memory_utilization", "enforce_eager")


@dataclass(frozen=True)
class Phase:
    """A closed loop of requests of one block."""

    share: float  # of the time
    clients: int
    token_budget: int = 8192
    lengths: tuple[float, float] = (0.25, 1.0)  # as shares of the longest
    role: str = "colocated"


# The heavy phases follow one another, so that the card reaches its power limit and stays there.
PHASES = (
    Phase(0.12, 1, lengths=(0.1, 1.0)),
    Phase(0.06, 3, lengths=(0.1, 0.7)),
    Phase(0.22, 40),
    Phase(0.10, 24, token_budget=1024),
    Phase(0.10, 4, token_budget=1024, lengths=(0.1, 1.0), role="prefill"),
    Phase(0.08, 12, token_budget=2048, lengths=(0.1, 0.5)),
    Phase(0.06, 96, lengths=(0.05, 0.35), role="decode"),
    Phase(0.04, 48, lengths=(0.3, 0.6), role="decode"),
    Phase(0.04, 24, lengths=(0.6, 1.0), role="decode"),
    Phase(0.03, 20, lengths=(0.1, 0.4), role="decode"),
    Phase(0.03, 12, role="decode"),
    Phase(0.02, 7, role="decode"),
    Phase(0.02, 4, role="decode"),
    Phase(0.08, 1),
)


def measure(
    settings: Settings, seconds: float, link_bytes_per_s: float, log: Callable[[str], None]
) -> ModelProfile:
    checkpoint = open_checkpoint(settings, warn=False)
    spec = checkpoint.spec
    loaded = load(settings, checkpoint, spec.vocab_size, progress=log)
    if loaded.capacity.max_length <= USUAL_BLOCK:
        raise ConfigError(
            f"--max-model-len and --kv-cache-tokens must leave room for a block of {USUAL_BLOCK}"
        )
    pool = loaded.runner.slots.kv.pool
    device = torch.cuda.get_device_name(pool.device) if pool.is_cuda else "CPU"
    rows = loaded.capacity.step_rows
    activations = activation_bytes(spec, rows, pool.dtype)
    unused = measure_memory(pool.device, settings.gpu_memory_utilization).available

    log(f"timing steps on {device} for {seconds:g} s")
    samples = _time_phases(loaded, seconds)
    graphed = pool.is_cuda and not settings.enforce_eager and loaded.runner.model.kernels.capturable
    weights = "random" if settings.load_format == "dummy" else "real"
    return ModelProfile(
        checkpoint=settings.model,
        serve_flags=_serve_flags(settings),
        device=device,
        source=f"sangam profile {__version__}: {len(samples)} steps in {samples[-1].end_s:.0f} s, "
        f"{str(pool.dtype).removeprefix('torch.')}, {weights} weights. The link's speed is assumed.",
        schedules_ahead=pool.is_cuda,
        memory_bytes=pool.nbytes + activations + (unused if pool.is_cuda else 0),
        kv_token_bytes=pool.nbytes // (loaded.capacity.pages * loaded.capacity.page_size),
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


def _time_phases(loaded: Loaded, seconds: float) -> list[Sample]:
    rng = random.Random(0)
    ids = rng.choices(range(loaded.runner.model.spec.vocab_size), k=2 * loaded.capacity.prefill_rows)
    clock = _Clock(loaded.runner.slots.kv.pool.is_cuda)
    gc.freeze()  # as a worker does
    deadline, runs = time.perf_counter(), []
    for phase in PHASES:
        deadline += phase.share * seconds
        if not clock.on_gpu:
            phase = replace(phase, clients=-(-phase.clients // _CPU_SCALE))
        runs.append(_PhaseRun(phase, loaded, clock, ids, rng))
        runs[-1].run(deadline)
    ends = clock.read()
    return [
        Sample(work, ahead, round(ends[mark], 6), max(round(ends[mark] - ends[mark - 1], 6), 1e-6))
        for run in runs
        for work, ahead, mark in run.steps[1:]  # the first also waited for the phase to be set up
    ]


class _Clock:
    """Marks the moments at which the device reaches the work queued so far."""

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self._marks: list[Any] = []

    def mark(self) -> int:
        if self.on_gpu:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())
        return len(self._marks) - 1

    def read(self) -> list[float]:
        first = self._marks[0]
        if not self.on_gpu:
            return [mark - first for mark in self._marks]
        self._marks[-1].synchronize()
        return [0.0, *(first.elapsed_time(mark) / 1000 for mark in self._marks[1:])]


class _PhaseRun:
    """Stands on every side of a worker loop: as its Router, its peers, and in front of its runner."""

    def __init__(
        self, phase: Phase, loaded: Loaded, clock: _Clock, ids: list[int], rng: random.Random
    ) -> None:
        self.steps: list[tuple[Work, bool, int]] = []
        self._phase, self._runner, self._clock, self._ids, self._rng = phase, loaded.runner, clock, ids, rng
        # Activations were allocated for the loaded budget, so it may only be lowered.
        budget = min(phase.token_budget, loaded.capacity.token_budget)
        self._capacity = replace(loaded.capacity, token_budget=budget)
        self._requests = 0
        self._scheduler = Scheduler(self._capacity, PassBuilder(loaded.runner.model.spec.shifted, _COMMITS))
        self._loop = WorkerLoop(self._scheduler, cast(Runner, self), self, self._report, clock.on_gpu)

    def run(self, deadline: float) -> None:
        for _ in range(self._phase.clients):
            # Most begin in mid-block, as in a steady state.
            self._add_request(fetched=self._phase.role != "prefill" and self._requests % 8 != 0)
        while len(self.steps) < _MIN_STEPS or time.perf_counter() < deadline:
            self._loop.step()

    def launch(self, step: Step, after_kv: Callable[[int], None] | None = None) -> PendingResult:
        launched = self._runner.launch(step, after_kv)
        mark = self._clock.mark()
        self.steps.append((work_of(step), len(self.steps) > self._loop.steps, mark))
        return launched

    def offer(self, hand_offs: Sequence[KVTransfer]) -> Callable[[int], None]:
        return lambda layer: None

    def fetch(self, transfer: KVTransfer) -> None:
        """Whatever the pages hold will do for KV."""
        self._loop.commands.put(
            Decode(transfer.request, 0, self._scheduler.sequences[transfer.request].state)
        )

    def release(self, request: int, attempt: int) -> None:
        """No transfer is under way."""

    def _report(self, reports: Sequence[Report | Stepped]) -> None:
        for report in reports:
            if isinstance(report, Passed) and (
                report.left or report.not_finite or self._phase.role == "prefill"
            ):
                self._loop.commands.put(Release(report.request, 0))
                self._add_request(fetched=False)

    def _add_request(self, fetched: bool) -> None:
        rng, longest = self._rng, self._capacity.prefill_rows
        length = max(int(longest * rng.uniform(*self._phase.lengths)), USUAL_BLOCK + 1)
        canvas = max(int(length * rng.uniform(0.1, 0.6)) // USUAL_BLOCK, 1) * USUAL_BLOCK
        start = rng.randrange(longest)
        decoding = Decoding(gen_length=canvas, max_tokens=USUAL_BLOCK, seed=rng.getrandbits(32))
        state = RequestState.begin(self._ids[start : start + length - canvas], decoding)
        self._requests += 1
        if fetched or self._phase.role == "decode":
            done = rng.randrange(1, USUAL_BLOCK) if fetched else 2
            state.commit(range(done), self._ids[:done])
            self._loop.commands.put(Fetch(self._requests, 0, state, sender=0))
        else:
            self._loop.commands.put(Prefill(self._requests, 0, state, self._phase.role == "prefill"))


def work_of(step: Step) -> Work:
    sums: list[int] = []
    for prefill in (True, False):
        passes = [pass_ for pass_ in step.passes.values() if pass_.prefill == prefill]
        sums += len(passes), sum(len(p.rows) for p in passes), sum(len(p.rows) * p.keys for p in passes)
    return Work._make([*sums, sum(len(pass_.candidates) for pass_ in step.passes.values())])
