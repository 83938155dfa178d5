"""Drives the real Scheduler fast enough to simulate millions of passes.

Most decodes of a block decide nothing: they have the same rows as the last, and another surely follows. So
the Scheduler is shown all of a block's decodes as one pass, and their cost enters each step as a running
sum. Only a block's *marked* passes are visited: the prefill, the last, and any after which the Scheduler
would doubt that another is needed. A test holds this to the real worker loop.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from sangam.core.messages import Command, Decode, Passed, Release
from sangam.core.request.decoding import Decoding
from sangam.core.request.passes import Pass, PassBuilder
from sangam.core.scheduling.capacity import USUAL_BLOCK, Capacity
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.scheduling.sequence import FIRST_PACE, WorkerSequence, next_pace, outlasts_pass
from sangam.core.step import Step
from sangam.sim.commits import Script
from sangam.sim.cost import Work

TOKEN, NOT_COMMITTED = 0, -1


class Scheduled(NamedTuple):
    work: Work
    prefills: Sequence[WorkerSequence]
    newcomers: Sequence[WorkerSequence]  # which decode here for the first time, on fetched KV
    step: Step | None = None  # a Coaster makes none
    branches: Work | None = None  # of a second, speculative forward


def can_coast(decoding: Decoding) -> bool:
    """Whether each of a request's blocks is one prefill and then decodes that are all alike."""
    others = decoding.causal, decoding.reuse_prompt, decoding.grow_canvas, decoding.cfg_scale
    return decoding.cache == "dual" and decoding.block_length == USUAL_BLOCK and not any(others)


class _Mark(NamedTuple):
    block_pass: int
    doubtful: bool  # whether the next pass waits for this one's result


class _Course(NamedTuple):
    marks: tuple[_Mark, ...]
    final_pace: float
    candidates: int  # of an average decode


@dataclass(slots=True, eq=False)
class _Run:
    """A request's progress through one block."""

    seq: WorkerSequence
    script: Script
    course: _Course
    pass_: Pass  # in flight at the Scheduler: the prefill, and then one that stands for every decode
    serial: int
    mark: _Mark  # the next
    step: int  # in which that mark comes
    marks_passed: int = 0
    rested: bool = False  # it skips the step after that one


class Coaster:
    """Schedules and finishes the steps of one simulated worker, for requests that `can_coast`."""

    def __init__(
        self, capacity: Capacity, shortest_first: bool, script_of: Callable[[int, int], Script]
    ) -> None:
        """`script_of` takes a request and a block."""
        self.scheduler = Scheduler(capacity, PassBuilder(False, forced_commits=(1, 1)), shortest_first)
        self._script_of = script_of
        self._serials = itertools.count()
        self._runs: dict[int, _Run] = {}  # by request
        self._agenda: defaultdict[int, list[_Run]] = defaultdict(list)  # by the step of their next mark
        self._paces: dict[WorkerSequence, float] = {}  # of requests that stay here for their next block
        self._wasted: list[tuple[WorkerSequence, Pass]] = []  # in the step in flight; they only hold pages
        self._newcomers: list[WorkerSequence] = []
        self._scheduled = self._finished = 0  # steps
        self._decodes = self._rows = self._pairs = self._candidates = 0

    def handle(self, command: Command) -> None:
        self.scheduler.handle(command)
        if type(command) is Decode:
            seq = self.scheduler.sequences[command.request]
            self._newcomers.append(seq)
            self._begin(seq, self.scheduler.begin_pass(seq))
        elif type(command) is Release and (run := self._runs.get(command.request)) and run.seq.released:
            self._end(run)
            self._agenda[run.step].remove(run)
            if not self._agenda[run.step]:
                del self._agenda[run.step]
            if self._scheduled > self._finished:
                self._wasted.append((run.seq, run.pass_))
            else:
                self.scheduler.end_pass(run.seq, run.pass_, ())

    def can_schedule_ahead(self) -> bool:
        return self.scheduler.batcher.backlogged or not self._in_doubt()

    def schedule(self) -> Scheduled | None:
        resting = self._in_doubt()
        for run in resting:
            self._count(run, -1)
        decodes, rows, pairs, candidates = self._decodes, self._rows, self._pairs, self._candidates
        admitted = self.scheduler.admit(rows)
        for run in resting:
            self._count(run, 1)
            run.rested = bool(decodes or admitted)
        if not (decodes or admitted):
            return None
        prefills, prefill_rows, prefill_pairs = [], 0, 0
        for seq, prefill in admitted:
            prefills.append(seq)
            prefill_rows += len(prefill.rows)
            prefill_pairs += len(prefill.rows) * prefill.keys
            candidates += len(prefill.candidates)
            self._begin(seq, prefill)
        self._scheduled += 1
        newcomers, self._newcomers = self._newcomers, []
        work = Work(len(prefills), prefill_rows, prefill_pairs, decodes, rows, pairs, candidates)
        return Scheduled(work, prefills, newcomers)

    def finish(self) -> list[Passed]:
        """End the oldest step. A block's decodes are reported with the last of them, as if they were one."""
        scheduler, reports = self.scheduler, []
        self._finished += 1
        while self._wasted:
            scheduler.end_pass(*self._wasted.pop(), ())
        for run in sorted(self._agenda.pop(self._finished, ()), key=attrgetter("serial")):
            seq, (block_pass, doubtful) = run.seq, run.mark
            if is_last := block_pass == len(run.script) - 1 or seq.hand_off:
                self._end(run)
                if self._scheduled > self._finished and not (doubtful or seq.hand_off):
                    self._wasted.append((seq, scheduler.begin_pass(seq)))
            else:
                run.marks_passed += 1
                run.mark = run.course.marks[run.marks_passed]
                run.step += run.mark.block_pass - block_pass + run.rested
                run.rested = False
                self._agenda[run.step].append(run)
                if block_pass > 0:
                    continue
            masks = len(run.pass_.candidates)
            commits = masks if block_pass > 0 else run.script[0]
            report = scheduler.end_pass(
                seq, run.pass_, [TOKEN] * commits + [NOT_COMMITTED] * (masks - commits)
            )
            assert report is not None
            reports.append(report)
            if not is_last:
                run.pass_ = scheduler.begin_pass(seq)
            elif not (report.left or seq.hand_off):
                self._paces[seq] = run.course.final_pace
        return reports

    def quiet_steps(self) -> int:
        """How many steps after the one in flight will only be `decodes`, unless a command comes."""
        if self.scheduler.batcher or self._wasted or not self._agenda:
            return 0
        return min(self._agenda) - self._scheduled

    def decodes(self) -> Work:
        return Work(0, 0, 0, self._decodes, self._rows, self._pairs, self._candidates)

    def coast(self, steps: int) -> None:
        """Skip so many quiet steps."""
        self._scheduled += steps
        self._finished += steps

    def _in_doubt(self) -> list[_Run]:
        runs = self._agenda.get(self._scheduled)
        return [run for run in runs if run.mark.doubtful and not run.seq.hand_off] if runs else []

    def _begin(self, seq: WorkerSequence, first: Pass) -> None:
        """`first`, the block's first pass on this worker, goes in the next step to be scheduled."""
        script, start = self._script_of(seq.request, seq.state.block), int(not first.prefill)
        course = _course(script, start, self._paces.pop(seq, FIRST_PACE))
        mark = course.marks[0]
        step = self._scheduled + 1 + mark.block_pass - start
        run = self._runs[seq.request] = _Run(seq, script, course, first, next(self._serials), mark, step)
        self._agenda[step].append(run)
        self._count(run, 1)

    def _end(self, run: _Run) -> None:
        del self._runs[run.seq.request]
        self._count(run, -1)

    def _count(self, run: _Run, sign: int) -> None:
        if not run.seq.hand_off:
            rows = sign * run.seq.footprint.decode_rows
            self._decodes += sign
            self._rows += rows
            self._pairs += rows * run.pass_.keys
            self._candidates += sign * run.course.candidates


@lru_cache(maxsize=2**14)
def _course(script: Script, start: int, pace: float) -> _Course:
    marks, masks, candidates = [], sum(script[start:]), 0
    for block_pass in range(start, len(script)):
        doubtful = not outlasts_pass(masks, pace)
        if doubtful or block_pass in (0, len(script) - 1):
            marks.append(_Mark(block_pass, doubtful))
        candidates += masks if block_pass else 0
        masks -= script[block_pass]
        pace = next_pace(pace, script[block_pass])
    return _Course(tuple(marks), pace, round(candidates / max(len(script) - 1, 1)))
