"""Drives the real Scheduler pass by pass, and makes up the results that a device would give.

It serves every method, cache and speculation. `coasting.py` is several times as fast, for the usual case.
"""

import random
from collections import deque
from collections.abc import Callable

from sangam.core.messages import Command, Decode, Passed
from sangam.core.request.branches import Branches
from sangam.core.request.passes import Pass
from sangam.core.scheduling.scheduler import Scheduler
from sangam.core.scheduling.sequence import WorkerSequence
from sangam.core.step import Picks, Prediction, Step, StepResult, Verified
from sangam.sim.coasting import NOT_COMMITTED, TOKEN, Scheduled
from sangam.sim.commits import Script
from sangam.sim.cost import Work, work_of

_CONFIDENCE, _ENTROPY = 0.5, 10.0  # too unsure to end a block early, as with random weights


class Stepper:
    """Schedules and finishes the steps of one simulated worker."""

    def __init__(self, scheduler: Scheduler, script_of: Callable[[int, int], Script]) -> None:
        """`script_of` takes a request and a block."""
        self.scheduler, self._script_of = scheduler, script_of
        self._in_flight: deque[Step] = deque()
        self._by_slot: dict[int | None, WorkerSequence] = {}
        self._newcomers: list[WorkerSequence] = []

    def handle(self, command: Command) -> None:
        self.scheduler.handle(command)
        if type(command) is Decode:
            self._newcomers.append(self.scheduler.sequences[command.request])

    def can_schedule_ahead(self) -> bool:
        return self.scheduler.can_schedule_ahead()

    def schedule(self) -> Scheduled | None:
        if (step := self.scheduler.schedule()) is None:
            return None
        self._in_flight.append(step)
        if step.new_sequences:
            self._by_slot.update((seq.slot, seq) for seq in self.scheduler.sequences.values())
        prefills = [
            self._by_slot[slot] for slot, one in step.passes.items() if one.prefill and one.candidates
        ]
        newcomers, self._newcomers = self._newcomers, []
        return Scheduled(work_of(step), prefills, newcomers, step, _work_of_branches(step))

    def finish(self) -> list[Passed]:
        """End the oldest step."""
        step, tokens, predictions = self._in_flight.popleft(), [], {}
        for slot, pass_ in step.passes.items():
            tokens += self._tokens(self._by_slot[slot], pass_)
            if pass_.query:
                count = len(pass_.candidates)
                picks = Picks([TOKEN] * count, [_CONFIDENCE] * count)
                predictions[slot] = Prediction(picks, picks, [_ENTROPY] * count)
        verified = {slot: self._verified(self._by_slot[slot], one) for slot, one in step.branches.items()}
        return self.scheduler.finish(StepResult(tokens, predictions=predictions, verified=verified))

    def _tokens(self, seq: WorkerSequence, pass_: Pass) -> list[int]:
        if pass_.query or not seq.awaited or seq.awaited[0] is not pass_:
            return [NOT_COMMITTED] * len(pass_.candidates)
        [won] = self._commits(seq, seq.state.masked_offsets()[: len(pass_.candidates)], 1)
        return [TOKEN if offset in won else NOT_COMMITTED for offset in pass_.candidates]

    def _verified(self, seq: WorkerSequence, branches: Branches) -> Verified:
        if not seq.awaited or seq.awaited[0].branches is not branches:
            return []
        start, passes = len(seq.state.prompt), branches.assumed_passes or 1
        commits = self._commits(seq, seq.state.masked_offsets(), passes)
        if len(commits) < passes and branches.beyond:  # that guess has run the next block's first pass
            block = seq.state.block + 1
            offsets = seq.state.decoding.offsets_of(block)
            if seq.state.blocks_left > 1 and start + offsets.stop <= branches.end:
                commits.append(list(offsets[: self._script_of(seq.request, block)[0]]))
        return [([start + offset for offset in won], [TOKEN] * len(won)) for won in commits]

    def _commits(self, seq: WorkerSequence, masks: list[int], passes: int) -> list[list[int]]:
        """The offsets that the request's next passes commit, for as long as `masks` last."""
        state, commits = seq.state, []
        if not state.final:  # the order matters only for the time of the first token
            random.Random(seq.request << 16 | state.passes).shuffle(masks)
        script, first = self._script_of(seq.request, state.block), state.passes - state.block_first_pass
        for block_pass in range(first, first + passes):
            if masks:
                count = script[block_pass % len(script)]
                commits.append(masks[:count])
                del masks[:count]
        return commits


def _work_of_branches(step: Step) -> Work | None:
    """They take a forward of their own, in which every row gets logits."""
    if not step.branches:
        return None
    sizes = [(one.rows, one.keys) for one in step.branches.values()]
    rows = sum([rows for rows, _ in sizes])
    return Work(0, 0, 0, len(sizes), rows, sum([rows * keys for rows, keys in sizes]), rows)
