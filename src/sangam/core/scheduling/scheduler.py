"""A worker's scheduler: it chooses each step's passes, and applies their results."""

import math
from collections import deque
from collections.abc import Sequence

from sangam.core.messages import (
    Assign,
    Command,
    Decode,
    Fetch,
    Keep,
    Passed,
    Preempted,
    Prefill,
    Release,
    Stepped,
)
from sangam.core.request.methods.choice import Methods
from sangam.core.request.passes import Pass, PassBuilder
from sangam.core.request.policies import is_refresh, is_resident, policy_of
from sangam.core.scheduling.batcher import Batcher
from sangam.core.scheduling.capacity import Capacity, Footprint, GuessLimits, takes_stages
from sangam.core.scheduling.kv_manager import KVManager
from sangam.core.scheduling.overlap import is_worth_going_ahead, wants_decode
from sangam.core.scheduling.prefixes import Prefix
from sangam.core.scheduling.sequence import WorkerSequence, next_pace
from sangam.core.scheduling.speculation import Speculator
from sangam.core.scheduling.steps import build_step, describe_step
from sangam.core.step import NOT_FINITE, KVTransfer, Prediction, Step, StepResult, Verified

# Block-causal decodes could fill every step, so this part of the token budget is kept for prefills.
_KEPT_FOR_PREFILLS = 0.25


class Scheduler:
    """Chooses the passes of each of a worker's steps, and applies their results to its requests.

    Call `schedule` and `finish` in turn. While `can_schedule_ahead`, two steps may be in flight.
    The simulator instead calls their parts: `admit`, `begin_pass` and `end_pass`.
    """

    def __init__(
        self,
        capacity: Capacity,
        builder: PassBuilder,
        shortest_first: bool = False,
        methods: Methods | None = None,
        guess_limits: GuessLimits | None = None,
    ) -> None:
        self.sequences: dict[int, WorkerSequence] = {}  # by request
        self.kv = KVManager(capacity, self._next_rows)
        self.pages = self.kv.pool
        self.batcher: Batcher[WorkerSequence] = Batcher(capacity.token_budget, capacity.step_rows, self.kv)
        self._capacity = capacity
        self._decode_rows = capacity.decode_rows
        self._builder, self._methods = builder, methods or Methods(forced_commits=builder.forced_commits)
        self._shortest_first = shortest_first
        self._speculator = Speculator(guess_limits or GuessLimits(0), builder, self.kv)
        self._keep = Keep("resident")
        self._running: dict[int, WorkerSequence] = {}  # those whose next pass is a decode
        self._preempted: list[Preempted] = []  # not yet reported
        self._steps: deque[list[tuple[WorkerSequence, Pass]]] = deque()  # in flight, oldest first

    @property
    def shared_pages(self) -> tuple[int, int]:
        """How many pages sharing saves now, in the main pool and in that of the sliding layers."""
        return self.kv.pool.shared, self.kv.window_pool.shared

    def handle(self, command: Command) -> None:
        match command:
            case Prefill(state=state):
                seq = self._add(command)
                seq.hand_off = command.hand_off
                seq.lacks_prompt_kv = state.decoding.reuse_prompt and state.passes > 0
                self._queue_prefill(seq)
            case Fetch():
                seq = self.kv.fetches[command.request] = self._add(command)
                seq.sender = command.sender
            case Decode(request, _, state) if (seq := self.sequences[request]) is not self.kv.victim:
                seq.state, seq.method = state, None
                if is_refresh(state, state.passes):
                    self._queue_prefill(seq)
                elif not self._must_grow(seq):
                    self._running[request] = seq
            case Release(request, attempt):
                if request in self.sequences and self.sequences[request].attempt == attempt:
                    self._release(self.sequences[request])
            case Keep():
                self._keep = command
            case Assign():
                self.batcher.token_budget = command.token_budget

    def allocate_fetches(self) -> list[KVTransfer]:
        """Reserve pages for incoming KV, and return the transfers that can now begin."""
        if self.kv.growing:
            self._grow()
        return self.kv.allocate_fetches() if self.kv.fetches else []

    def take_preempted(self) -> list[Preempted]:
        """The reports of the requests that have been chosen to give way since the last call."""
        reports, self._preempted = self._preempted, []
        return reports

    def can_schedule_ahead(self) -> bool:
        """Whether to schedule the next step before the result of the one in flight is known."""
        if self.kv.needs_victim:
            return False  # the step in flight may free the pages that are lacking
        if self.batcher.backlogged:
            return True  # the next prefill of a request whose block is ending would queue anyway
        self._speculator.plan(self._running.values(), self.batcher.can_admit)
        return is_worth_going_ahead(self._running.values(), self._speculator, self._decode_rows)

    def schedule(self) -> Step | None:
        """The next step: the decodes that are ready, then the prefills that fit. None if there is no work."""
        if self.kv.growing:
            self._grow()
        passes = self.admit(0) if self.batcher.overdue else []  # one that is too wide to join any decodes
        if not passes:
            passes = self._begin_decodes()
            passes += self.admit(sum([len(pass_.rows) * seq.footprint.copies for seq, pass_ in passes]))
        if not passes:
            return None
        self._steps.append(passes)
        return build_step(passes, self._capacity, self._speculator.slots_to_keep(passes, len(self.sequences)))

    def finish(self, result: StepResult) -> list[Passed]:
        """Apply the result of the oldest step in flight, and return the reports for the Router."""
        tokens, scores, failures, predictions, verified = result
        reports = []
        end = 0
        for seq, pass_ in self._steps.popleft():
            slot = seq.slot
            assert slot is not None
            if pass_.branches:
                reports += self._end_branches(seq, pass_, verified[slot])
                continue
            start, end = end, end + len(pass_.candidates)
            if slot in predictions:
                reports += self._end_query(seq, pass_, predictions[slot])
            elif start < end and tokens[start] == NOT_FINITE:
                reports += self._fail_pass(seq, pass_)
            elif (report := self.end_pass(seq, pass_, tokens[start:end])) is not None:
                if scores or failures:
                    report.scores, report.failure = scores.get(slot), failures.get(slot)
                reports.append(report)
        return reports

    def describe(self, step: Step, reports: Sequence[Passed], seconds: float, ended_at: float) -> Stepped:
        """The statistics of a step, given the reports that `finish` has just returned for it."""
        return describe_step(step, reports, seconds, ended_at, self.batcher.deficit, len(self.batcher))

    def admit(self, decode_rows: int) -> list[tuple[WorkerSequence, Pass]]:
        """Begin the waiting prefills that fit in a step beside `decode_rows` rows of decodes."""
        admitted: list[tuple[WorkerSequence, Pass]] = []
        # Each begins at once, so that the next can share the pages that it writes in the same step.
        kept = _KEPT_FOR_PREFILLS if self._capacity.chunked else 0
        self.batcher.admit(decode_rows, kept, lambda seq: admitted.append((seq, self.begin_pass(seq))))
        for seq, pass_ in admitted:
            if not pass_.candidates:  # it only writes KV, so the next prefill need not wait for its result
                seq.lacks_prompt_kv = False
                if not self._must_grow(seq):
                    self._queue_prefill(seq)
            elif not seq.hand_off:
                self._running[seq.request] = seq
        return admitted

    def begin_pass(self, seq: WorkerSequence, upcoming: Pass | None = None) -> Pass:
        """Build the sequence's next pass. Its slot and pages are not freed before the matching `end_pass`."""
        pass_ = upcoming or self._upcoming(seq)
        if seq.prefix is not None:
            pass_ = seq.prefix.begin_pass(seq.state, pass_)
            if self._capacity.sliding and not seq.in_flight:
                seq.table.slide(pass_.rows[0])
        if pass_.candidates:
            seq.awaited.append(pass_)
        seq.in_flight += 1
        return pass_

    def end_pass(self, seq: WorkerSequence, pass_: Pass, result: Sequence[int]) -> Passed | None:
        """Commit a pass's tokens: one for each candidate, negative where it stays masked.

        There is no report if the pass only wrote KV, or if its request or its block has ended meanwhile.
        """
        if not self._land(seq, pass_):
            return None
        offsets = [offset for offset, token in zip(pass_.candidates, result, strict=True) if token >= 0]
        tokens = [token for token in result if token >= 0]
        seq.pace = next_pace(seq.pace, len(tokens))
        seq.count_miss(guessed=False)
        return self._commit(seq, pass_, offsets, tokens)

    def _end_branches(self, seq: WorkerSequence, pass_: Pass, verified: Verified | None) -> list[Passed]:
        """`end_pass` for each pass that a speculative forward made, until the request ends or leaves."""
        if verified is None:
            return self._fail_pass(seq, pass_)
        if not self._land(seq, pass_):
            return []
        seq.pace = next_pace(seq.pace, sum([len(tokens) for _, tokens in verified]))
        if len(verified) > 1:
            seq.misses = 0
        else:
            seq.count_miss(guessed=pass_.branches is not None and pass_.branches.guesses > 0)
        reports: list[Passed] = []
        for positions, tokens in verified:
            if not seq.released:
                offsets = [position - len(seq.state.prompt) for position in positions]
                reports.append(self._commit(seq, pass_, offsets, tokens))
                reports[-1].speculated = len(reports) > 1
        return reports

    def _commit(self, seq: WorkerSequence, pass_: Pass, offsets: list[int], tokens: list[int]) -> Passed:
        state = seq.state
        block_ended = state.commit(offsets, tokens)
        refresh_is_next = is_refresh(state, state.passes)
        turn_ended = block_ended or (refresh_is_next and policy_of(state).decodes)
        left = not seq.hand_off and turn_ended and not self._stays(seq)
        if left:
            self._release(seq)
        elif not seq.hand_off and refresh_is_next:
            seq.awaited.clear()
            del self._running[seq.request]
            self._queue_prefill(seq)
        elif seq.awaited and state.settled > seq.awaited[0].candidates[-1]:
            seq.awaited.clear()  # the pass that was scheduled ahead has nothing left to commit
        if block_ended and not (left or seq.hand_off) and self._must_grow(seq):
            del self._running[seq.request]
        reused = seq.prefix.reused if seq.prefix and pass_.prefill else 0
        return Passed(seq.request, seq.attempt, offsets, tokens, left, None, None, reused)

    def _add(self, command: Prefill | Fetch) -> WorkerSequence:
        request, state = command.request, command.state
        table = self.kv.new_table(state.decoding.copies)
        seq = WorkerSequence(request, command.attempt, state, Footprint.of(state), command.round, table)
        if state.decoding.causal:
            seq.prefix = Prefix(table, self._capacity.page_size, complete=isinstance(command, Fetch))
        self.sequences[request] = seq
        return seq

    def _begin_decodes(self) -> list[tuple[WorkerSequence, Pass]]:
        """Begin as many of the ready decodes as fit a step. Those that are left out go first in the next."""
        passes: list[tuple[WorkerSequence, Pass]] = []
        speculator = self._speculator
        speculator.plan(self._running.values(), self.batcher.can_admit)
        room, scratch = self._decode_rows, speculator.limits.rows
        for seq in self._running.values():
            if not wants_decode(seq, speculator):
                continue
            upcoming = speculator.next_pass(seq) if seq.request in speculator.planned else self._upcoming(seq)
            room -= len(upcoming.rows) * seq.footprint.copies
            scratch -= len(upcoming.rows) if upcoming.branches else 0
            if (room < 0 or scratch < 0) and passes:
                for begun, _ in passes:
                    self._running[begun.request] = self._running.pop(begun.request)
                break
            passes.append((seq, self.begin_pass(seq, upcoming)))
        return passes

    def _must_grow(self, seq: WorkerSequence) -> bool:
        """If the request lacks pages for its next pass, let it wait for them, and say so."""
        if seq.prefix is None or not self.kv.lacks_pages(seq):
            return False
        self.kv.growing[seq.request] = seq
        return True

    def _grow(self) -> None:
        for seq in self.kv.grow():
            if seq.prefix is not None and not seq.prefix.complete:
                self._queue_prefill(seq)
            else:
                self._running[seq.request] = seq
        if self.kv.needs_victim and not self._steps:
            # It keeps its pages until the Router's `Release`, which also ends any transfer to or from them.
            self._halt(victim := self.kv.choose_victim(self.sequences.values()))
            self._preempted.append(Preempted(victim.request, victim.attempt))

    def _land(self, seq: WorkerSequence, pass_: Pass) -> bool:
        """Note that a pass is no longer in flight, and say whether its result is still wanted."""
        seq.in_flight -= 1
        if self._capacity.sliding and seq.prefix is not None:
            seq.table.slide(pass_.rows[0] if pass_.candidates else pass_.keys)
        if not seq.awaited or seq.awaited[0] is not pass_:
            self._free_if_unused(seq)
            return False
        del seq.awaited[0]
        return True

    def _end_query(self, seq: WorkerSequence, pass_: Pass, prediction: Prediction) -> list[Passed]:
        """`end_pass` for a request with a method, which says what the pass writes."""
        if math.isnan(sum(prediction.drawn.confidences)):
            return self._fail_pass(seq, pass_)
        if not self._land(seq, pass_):
            return []
        assert seq.method is not None and seq.prefix is not None
        report = Passed(seq.request, seq.attempt, [], [], False, final=0)
        report.reused = seq.prefix.reused if pass_.prefill else 0
        if seq.hand_off:  # a method's state cannot travel, so the receiver begins the block again
            return [report]
        if (writes := seq.method.advance(prediction)) is None:
            return []
        report.offsets, report.tokens, scores, report.final, report.failure, report.seen = writes
        report.scores = scores or None
        if writes.failure is not None:
            del self._running[seq.request]
        elif seq.state.commit(report.offsets, report.tokens, report.final):
            seq.awaited.clear()  # a pass that was scheduled ahead belongs to the block that has ended
            if not self._stays(seq):
                report.left = True
                self._release(seq)
            elif self._must_grow(seq):
                del self._running[seq.request]
        return [report]

    def _fail_pass(self, seq: WorkerSequence, pass_: Pass) -> list[Passed]:
        """End a pass whose logits were not finite. Its request runs no more, and its KV is not reused."""
        seq.table.uncache()
        if not self._land(seq, pass_):
            return []
        self._halt(seq)
        return [Passed(seq.request, seq.attempt, [], [], left=False, not_finite=True)]

    def _upcoming(self, seq: WorkerSequence) -> Pass:
        if seq.state.decoding.method != "unmask":
            seq.method = seq.method or self._methods.begin(seq.state)
            load = 1 if self._methods.deterministic else len(self.sequences)
            return (seq.awaited and seq.method.pass_ahead()) or seq.method.next_pass(load)
        if seq.lacks_prompt_kv:
            return self._builder.rebuild(seq.state)
        return self._builder.next_pass(seq.state, seq.awaited[0] if seq.awaited else None)

    def _next_rows(self, seq: WorkerSequence) -> range:
        rows = self._upcoming(seq).rows
        return range(rows[0], rows[-1] + 1)

    def _stays(self, seq: WorkerSequence) -> bool:
        """Whether a request whose turn has ended begins the next one here."""
        state, keep = seq.state, self._keep.requests
        if takes_stages(state) and Footprint.of(state).tokens > seq.footprint.tokens:
            return False
        return state.finish_reason is None and (keep == "all" or (keep == "resident" and is_resident(state)))

    def _queue_prefill(self, seq: WorkerSequence) -> None:
        state = seq.state
        rank = state.decoding.priority, state.blocks_left if self._shortest_first else 0
        rows, allocated = len(self._upcoming(seq).rows) * seq.footprint.copies, seq.slot is not None
        self.batcher.add(seq, rows, (seq.round, seq.request), allocated, *rank)

    def _halt(self, seq: WorkerSequence) -> None:
        """Begin no more passes of the request, and ignore those in flight."""
        for waiting in (self._running, self.kv.fetches, self.kv.growing):
            waiting.pop(seq.request, None)
        self.batcher.remove(seq)
        seq.awaited.clear()

    def _release(self, seq: WorkerSequence) -> None:
        del self.sequences[seq.request]
        self._halt(seq)
        seq.released = True
        self._free_if_unused(seq)

    def _free_if_unused(self, seq: WorkerSequence) -> None:
        if seq.released and not seq.in_flight and seq.slot is not None:
            self.kv.free(seq)
