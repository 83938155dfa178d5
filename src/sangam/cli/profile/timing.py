"""Times real steps of the real worker loop, in this process, over a spread of loads."""

import gc
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, cast

import torch

from sangam.core.errors import ConfigError
from sangam.core.messages import Decode, Fetch, Passed, Preempted, Prefill, Release, Report, Stepped
from sangam.core.request.decoding import Decoding
from sangam.core.request.methods.choice import Methods
from sangam.core.request.passes import PassBuilder
from sangam.core.request.state import RequestState
from sangam.core.scheduling.capacity import USUAL_BLOCK
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.step import KVTransfer, Step
from sangam.engine.loop import WorkerLoop
from sangam.engine.runner import PendingResult, Runner
from sangam.engine.startup import Loaded
from sangam.models.checkpoint import Checkpoint
from sangam.params import SamplingParams
from sangam.prepare.decoding import Limits, model_limits, resolve
from sangam.sim.cost import Work, work_of
from sangam.sim.fit import MIN_SAMPLES
from sangam.sim.profiles import Sample

_MIN_STEPS = 3  # of a phase, however slow the device
_FEWEST_STEPS = 80  # a step may take this part of the time
_SHORTEST = 4 * USUAL_BLOCK  # with fewer rows, a prefill could not be told from a decode
_SHAPES = 128  # of requests, which a phase draws beforehand so that no step waits for that
_PROGRESS_S = 5.0


@dataclass(frozen=True)
class Phase:
    """A closed loop of requests that write about one block."""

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


class StepTimer:
    """Runs the phases with the model's own method, at sizes that the time allows."""

    def __init__(self, loaded: Loaded, checkpoint: Checkpoint) -> None:
        spec, capacity = checkpoint.spec, loaded.capacity
        self.loaded, self.rng = loaded, random.Random(0)
        self.block = spec.block_length or spec.causal_block or USUAL_BLOCK
        if capacity.max_length <= (least := max(self.block, USUAL_BLOCK)):
            raise ConfigError(f"--max-model-len and --kv-cache-tokens must leave room for a block of {least}")
        scale = max(self.block // USUAL_BLOCK, 1)  # a block of 32 or more takes about 16 passes
        self.builder = PassBuilder(spec.shifted, (scale, 3 * scale))
        self.methods = Methods(forced_commits=(scale, 3 * scale), draft_adapter=checkpoint.draft_adapter)
        self.clock = _Clock(loaded.runner.slots.kv.pool.is_cuda)
        self.ids = self.rng.choices(range(spec.vocab_size), k=2 * capacity.prefill_rows)
        self._limits = Limits(
            max_length=capacity.max_length,
            max_default_gen_length=None,
            stop_ids=(),
            prefix_caching=False,
            **model_limits(checkpoint),
        )

    def time_phases(self, seconds: float, log: Callable[[str], None]) -> list[Sample]:
        gc.freeze()  # as a worker does
        began = logged = deadline = time.perf_counter()
        longest, rows, step_s = self._affordable(seconds / _FEWEST_STEPS)
        if (least_s := step_s * MIN_SAMPLES * _MIN_STEPS / (_MIN_STEPS - 1)) > seconds:
            log(f"a fit needs {MIN_SAMPLES} steps, which take about {least_s:.0f} s on this device")
        steps: list[tuple[Work, bool, int]] = []
        for phase in PHASES:
            if time.perf_counter() > began + seconds and len(steps) >= MIN_SAMPLES:
                break
            deadline += phase.share * seconds
            run = _PhaseRun(self._within(phase, rows), self, longest)
            while len(run.steps) < _MIN_STEPS or time.perf_counter() < deadline:
                run.loop.step()
                if (now := time.perf_counter()) > logged + min(seconds / 3, _PROGRESS_S):
                    logged = now
                    log(f"{now - began:.1f} of {seconds:g} s: {len(steps) + len(run.steps):,} steps")
            steps += run.steps[1:]  # the first also waited for the phase to be set up
        if longest < self.loaded.capacity.prefill_rows:
            log(f"there was time for requests of up to {longest:,} tokens; raise --seconds for longer ones")
        ends = self.clock.read()
        return [
            Sample(work, ahead, round(ends[mark], 6), max(round(ends[mark] - ends[mark - 1], 6), 1e-6))
            for work, ahead, mark in steps
        ]

    def draw(self, length: int) -> tuple[int, Decoding]:
        """The prompt's length and the options of a request that has about `length` tokens in all."""
        written, seed = max(self.block, USUAL_BLOCK), self.rng.getrandbits(32)
        length = max(length, written + 1)
        if self._limits.causal_block is None:
            canvas = max(int(length * self.rng.uniform(0.1, 0.6)) // written, 1) * written
            return length - canvas, Decoding(gen_length=canvas, max_tokens=written, seed=seed)
        [decoding] = resolve(SamplingParams(max_tokens=written, seed=seed), length - written, self._limits)
        return length - written, decoding

    def _affordable(self, most_s: float) -> tuple[int, int, float]:
        """The longest request and the most rows whose step takes about `most_s`, and that request's time."""
        context, length = self.loaded.capacity.prefill_rows, max(_SHORTEST, 2 * self.block)
        while True:
            length = min(length, context)
            run = _PhaseRun(Phase(0, 1, lengths=(1, 1), role="prefill"), self, length)
            seconds = min(run.time_step(), run.time_step())
            if length == context or 2 * seconds > most_s:
                return length, int(length * max(most_s / seconds, 1)), seconds
            length *= 2

    def _within(self, phase: Phase, rows: int) -> Phase:
        """The phase, shrunk so that its steps have about so many rows at most."""
        scale = min(rows / (max(one.clients for one in PHASES) * max(self.block, USUAL_BLOCK)), 1)
        clients = max(round(phase.clients * scale), min(phase.clients, 2 * rows // (3 * self.block), 3), 1)
        return replace(phase, token_budget=min(phase.token_budget, rows), clients=clients)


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

    def __init__(self, phase: Phase, timer: StepTimer, longest: int) -> None:
        self.steps: list[tuple[Work, bool, int]] = []
        self._phase, self._timer, self._runner, self._requests = phase, timer, timer.loaded.runner, 0
        lengths = (int(longest * timer.rng.uniform(*phase.lengths)) for _ in range(_SHAPES))
        self._shapes = cycle(list(map(timer.draw, lengths)))
        # Activations were allocated for the loaded budget, so it may only be lowered.
        capacity = timer.loaded.capacity
        capacity = replace(capacity, token_budget=min(phase.token_budget, capacity.token_budget))
        self._scheduler = Scheduler(capacity, timer.builder, methods=timer.methods)
        self.loop = WorkerLoop(self._scheduler, cast(Runner, self), self, self._report, timer.clock.on_gpu)
        for number in range(phase.clients):
            # Most begin in mid-block, as in a steady state.
            self._add_request(fetched=phase.role != "prefill" and number % 8 != 0)

    def time_step(self) -> float:
        began, steps = time.perf_counter(), self.loop.steps
        while self.loop.steps == steps:
            self.loop.step()
        return time.perf_counter() - began

    def launch(self, step: Step, after_kv: Callable[[int], None] | None = None) -> PendingResult:
        launched = self._runner.launch(step, after_kv)
        mark = self._timer.clock.mark()
        self.steps.append((work_of(step), len(self.steps) > self.loop.steps, mark))
        return launched

    def offer(self, hand_offs: Sequence[KVTransfer]) -> Callable[[int], None]:
        return lambda layer: None

    def fetch(self, transfer: KVTransfer) -> None:
        """Whatever the pages hold will do for KV."""
        self.loop.commands.put(Decode(transfer.request, 0, self._scheduler.sequences[transfer.request].state))

    def release(self, request: int, attempt: int) -> None:
        """No transfer is under way."""

    def _report(self, reports: Sequence[Report | Stepped]) -> None:
        for report in reports:
            if isinstance(report, Preempted) or (
                isinstance(report, Passed)
                and (report.left or report.not_finite or self._phase.role == "prefill")
            ):
                self.loop.commands.put(Release(report.request, 0))
                self._add_request(fetched=False)

    def _add_request(self, fetched: bool) -> None:
        rng, ids = self._timer.rng, self._timer.ids
        prompt_length, decoding = next(self._shapes)
        start = rng.randrange(len(ids) // 2)
        state = RequestState.begin(ids[start : start + prompt_length], decoding)
        self._requests += 1
        if fetched or self._phase.role == "decode":
            if not decoding.causal:  # its first pass must not be the refresh
                done = rng.randrange(1, USUAL_BLOCK) if fetched else 2
                state.commit(range(done), ids[:done])
            self.loop.commands.put(Fetch(self._requests, 0, state, sender=0))
        else:
            self.loop.commands.put(Prefill(self._requests, 0, state, self._phase.role == "prefill"))
