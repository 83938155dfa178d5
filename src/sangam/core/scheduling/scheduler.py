"""A worker's scheduler: it chooses each step's passes and gives each request its slot and KV pages."""

import math
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from sangam.core.messages import Assign, Command, Decode, Fetch, Keep, Passed, Prefill, Release, Stepped
from sangam.core.request.methods.base import Method
from sangam.core.request.methods.choice import Methods
from sangam.core.request.passes import Pass, PassBuilder
from sangam.core.request.policies import BLOCK_CAUSAL, is_refresh, is_resident, policy_of
from sangam.core.request.state import RequestState
from sangam.core.scheduling.batcher import Batcher
from sangam.core.scheduling.capacity import Capacity, Footprint, FreeCapacity
from sangam.core.scheduling.pages import PageAllocator
from sangam.core.scheduling.prefixes import Prefix
from sangam.core.step import NOT_FINITE, KVTransfer, NewSequence, Prediction, Step, StepResult

# A request's pace estimates the most tokens that its next pass will commit: a decaying maximum.
FIRST_PACE = 1.0
_PACE_DECAY = 0.9
# With about this many decodes, leaving the device idle between two steps costs more than the extra step
# that a request needs when it skips one.
ENOUGH_DECODES = 24


def next_pace(pace: float, committed: int) -> float:
    return max(committed, pace * _PACE_DECAY)


def outlasts_pass(masks: int, expected_commits: float) -> bool:
    """Whether a block with `masks` masks seems sure to need another pass after the one in flight."""
    return masks >= expected_commits + 1


@dataclass(slots=True, eq=False)
class WorkerSequence:
    """The Scheduler's record of one attempt of a request. Only the Scheduler changes it."""

    request: int
    attempt: int
    state: RequestState
    footprint: Footprint
    round: int
    hand_off: bool = False  # only its prefill runs here
    sender: int | None = None  # the worker from which its KV is fetched
    lacks_prompt_kv: bool = False  # it has `reuse_prompt`, and its prompt's KV stayed on another worker
    prefix: Prefix | None = None  # only for a block-causal request with a cache
    method: Method | None = None  # decides its passes, unless the sampler does; made for the first of them
    slot: int | None = None  # its row in the device's token and page tables, once allocated
    pages: list[int] = field(default_factory=list)
    is_new: bool = True  # no step has carried its tokens and pages to the runner yet
    in_flight: int = 0  # passes begun and not ended, which may write to its pages
    awaited: list[Pass] = field(default_factory=list)  # those of them whose tokens are still wanted
    released: bool = False  # its slot and pages are freed once no pass is in flight
    pace: float = FIRST_PACE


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
    ) -> None:
        self.sequences: dict[int, WorkerSequence] = {}  # by request
        self.pages = PageAllocator(capacity.pages)
        self.batcher: Batcher[WorkerSequence] = Batcher(capacity.token_budget, capacity.step_rows, self)
        self._capacity = capacity
        self._free_capacity = FreeCapacity(capacity)
        self._builder, self._methods = builder, methods or Methods(forced_commits=builder.forced_commits)
        self._shortest_first = shortest_first
        self._free_slots = list(reversed(range(capacity.slots)))
        self._keep = Keep("resident")
        self._running: dict[int, WorkerSequence] = {}  # those whose next pass is a decode
        self._fetches: OrderedDict[int, WorkerSequence] = OrderedDict()  # waiting for pages
        self._steps: deque[list[tuple[WorkerSequence, Pass]]] = deque()  # in flight, oldest first

    def handle(self, command: Command) -> None:
        match command:
            case Prefill(request, attempt, state, hand_off, round_):
                seq = WorkerSequence(request, attempt, state, Footprint.of(state), round_, hand_off)
                seq.lacks_prompt_kv = state.decoding.reuse_prompt and state.passes > 0
                seq.prefix = self._prefix_for(state, complete=False)
                self.sequences[request] = seq
                self._queue_prefill(seq)
            case Fetch(request, attempt, state, sender, round_):
                seq = WorkerSequence(request, attempt, state, Footprint.of(state), round_, sender=sender)
                seq.prefix = self._prefix_for(state, complete=True)
                self.sequences[request] = self._fetches[request] = seq
            case Decode(request, _, state):
                seq = self.sequences[request]
                seq.state = state
                if is_refresh(state, state.passes):
                    self._queue_prefill(seq)
                else:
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
        transfers = []
        while (seq := next(iter(self._fetches.values()), None)) and self._free_capacity.fits(seq.footprint):
            del self._fetches[seq.request]
            self.allocate(seq)
            transfers.append(KVTransfer(seq.request, seq.attempt, seq.pages, seq.sender))
        return transfers

    def can_schedule_ahead(self) -> bool:
        """Whether to schedule the next step before the result of the one in flight is known.

        A request whose block may be ending would have to skip that step, so it is better to wait, unless its
        next prefill would queue anyway. Among many block-causal requests some block is always ending, so
        those do skip a step when enough others can decode.
        """
        if self.batcher.backlogged:
            return True
        ready = list(filter(self._wants_decode, self._running.values()))
        causal = sum(seq.prefix is not None for seq in ready)
        return len(ready) == len(self._running) or causal >= ENOUGH_DECODES

    def schedule(self) -> Step | None:
        """The next step: every decode that is ready, then the prefills that fit. None if there is no work."""
        passes = [(seq, self.begin_pass(seq)) for seq in filter(self._wants_decode, self._running.values())]
        passes += self.admit(sum([len(pass_.rows) for _, pass_ in passes]))
        if not passes:
            return None
        self._steps.append(passes)
        by_slot, new, hand_offs = {}, [], []
        for seq, pass_ in passes:
            assert seq.slot is not None
            by_slot[seq.slot] = pass_
            if seq.is_new:
                seq.is_new, state = False, seq.state
                canvas = state.canvas.copy()
                new.append(
                    NewSequence(seq.slot, seq.pages, state.decoding, state.prompt, canvas, state.settled)
                )
            if seq.hand_off and pass_.candidates:
                written = seq.pages[: self._capacity.pages_for(pass_.keys)]
                hand_offs.append(KVTransfer(seq.request, seq.attempt, written))
        return Step(by_slot, new, [seq.request for seq, _ in passes], hand_offs)

    def finish(self, result: StepResult) -> list[Passed]:
        """Apply the result of the oldest step in flight, and return the reports for the Router."""
        tokens, scores, failures, predictions = result
        reports = []
        end = 0
        for seq, pass_ in self._steps.popleft():
            slot, start, end = seq.slot, end, end + len(pass_.candidates)
            assert slot is not None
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
        prefills, prefill_rows, decode_rows = [], 0, 0
        for request, pass_ in zip(step.requests, step.passes.values(), strict=True):
            if pass_.prefill:
                prefills.append(request)
                prefill_rows += len(pass_.rows)
            else:
                decode_rows += len(pass_.rows)
        prefilled = set(prefills)
        decodes = [report.request for report in reports if report.request not in prefilled]
        tokens = sum(len(report.tokens) if report.final is None else report.final for report in reports)
        deficit, waiting = self.batcher.deficit, len(self.batcher)
        return Stepped(
            seconds, prefills, decodes, prefill_rows, decode_rows, tokens, deficit, waiting, ended_at
        )

    def admit(self, decode_rows: int) -> list[tuple[WorkerSequence, Pass]]:
        """Begin the waiting prefills that fit in a step beside `decode_rows` rows of decodes."""
        admitted = []
        for seq in self.batcher.admit(decode_rows):
            admitted.append((seq, pass_ := self.begin_pass(seq)))
            if not pass_.candidates:  # it only writes KV, so the next prefill need not wait for its result
                seq.lacks_prompt_kv = False
                self._queue_prefill(seq)
            elif not seq.hand_off:
                self._running[seq.request] = seq
        return admitted

    def begin_pass(self, seq: WorkerSequence) -> Pass:
        """Build the sequence's next pass. Its slot and pages are not freed before the matching `end_pass`."""
        pass_ = self._upcoming(seq)
        if seq.prefix is not None:
            pass_ = seq.prefix.begin_pass(seq.state, seq.pages, pass_)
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
        state = seq.state
        offsets = [offset for offset, token in zip(pass_.candidates, result, strict=True) if token >= 0]
        tokens = [token for token in result if token >= 0]
        block_ended = state.commit(offsets, tokens)
        refresh_is_next = is_refresh(state, state.passes)
        turn_ended = block_ended or (refresh_is_next and policy_of(state).decodes)
        seq.pace = next_pace(seq.pace, len(tokens))
        left = not seq.hand_off and turn_ended and not self._stays(state)
        if left:
            self._release(seq)
        elif not seq.hand_off and refresh_is_next:
            seq.awaited.clear()
            del self._running[seq.request]
            self._queue_prefill(seq)
        elif seq.awaited and state.settled > seq.awaited[0].candidates[-1]:
            seq.awaited.clear()  # the pass that was scheduled ahead has nothing left to commit
        reused = seq.prefix.reused if seq.prefix and pass_.prefill else 0
        return Passed(seq.request, seq.attempt, offsets, tokens, left, None, None, reused)

    # The Batcher's `Allocator`:

    def can_allocate(self, seq: WorkerSequence) -> bool:
        # A waiting fetch goes first, or smaller prefills could take the pages as fast as they are freed.
        return not self._fetches and self._free_capacity.fits(seq.footprint)

    def allocate(self, seq: WorkerSequence) -> None:
        # A shared page is charged to each holder, so the Router can count free pages without knowing of it.
        self._free_capacity.take(seq.footprint)
        self.pages.share(shared := self._cached_pages(seq))
        seq.pages = shared + self.pages.allocate(self._capacity.pages_for(seq.footprint.tokens) - len(shared))
        seq.slot = self._free_slots.pop()

    def cut(self, seq: WorkerSequence, tokens: int, budget: int) -> int:
        if seq.prefix is None:
            return tokens
        if seq.slot is None:
            self._cached_pages(seq)
        rows = self._upcoming(seq).rows
        return seq.prefix.cut(seq.state.decoding.attention_block, range(rows[0], rows[-1] + 1), budget)

    def _land(self, seq: WorkerSequence, pass_: Pass) -> bool:
        """Note that a pass is no longer in flight, and say whether its result is still wanted."""
        seq.in_flight -= 1
        if not seq.awaited or seq.awaited[0] is not pass_:
            self._free_if_unused(seq)
            return False
        del seq.awaited[0]
        return True

    def _end_query(self, seq: WorkerSequence, pass_: Pass, prediction: Prediction) -> list[Passed]:
        """`end_pass` for a request with a method, which says what the pass writes."""
        if math.isnan(sum([pick.confidence for pick in prediction.drawn])):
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
        report.offsets, report.tokens = list(writes.picks), writes.tokens()
        report.final, report.failure = writes.final, writes.failure
        if seq.state.decoding.logprobs is not None:
            report.scores = writes.scores()
        if writes.failure is not None:
            del self._running[seq.request]
        elif seq.state.commit(report.offsets, report.tokens, report.final) and not self._stays(seq.state):
            report.left = True
            self._release(seq)
        return [report]

    def _fail_pass(self, seq: WorkerSequence, pass_: Pass) -> list[Passed]:
        """End a pass whose logits were not finite. Its request runs no more, and its KV is not reused."""
        self.pages.uncache(seq.pages)
        if not self._land(seq, pass_):
            return []
        seq.awaited.clear()
        self._running.pop(seq.request, None)
        return [Passed(seq.request, seq.attempt, [], [], left=False, not_finite=True)]

    def _prefix_for(self, state: RequestState, complete: bool) -> Prefix | None:
        causal = policy_of(state) is BLOCK_CAUSAL
        return Prefix(self.pages, self._capacity.page_size, complete) if causal else None

    def _cached_pages(self, seq: WorkerSequence) -> list[int]:
        if seq.prefix is None or seq.prefix.complete:
            return []
        return seq.prefix.look_up(seq.state, self._upcoming(seq).rows[0])

    def _wants_decode(self, seq: WorkerSequence) -> bool:
        """Whether to decode it in the next step. With a pass in flight this is a guess, and may waste one."""
        if not seq.awaited:
            return True
        state = seq.state
        if state.decoding.grammar is not None or seq.method is not None:
            return False  # its next pass needs what its grammar or its method makes of this one, on the host
        expected = seq.pace if state.decoding.steps is None else seq.awaited[0].commit.fewest
        masks = len(state.masked_offsets())
        return outlasts_pass(masks, expected) and not is_refresh(state, state.passes + 1)

    def _upcoming(self, seq: WorkerSequence) -> Pass:
        if seq.state.decoding.method != "unmask":
            seq.method = seq.method or self._methods.begin(seq.state)
            return seq.method.next_pass(len(self.sequences))
        if seq.lacks_prompt_kv:
            return self._builder.rebuild(seq.state)
        return self._builder.next_pass(seq.state, seq.awaited[0] if seq.awaited else None)

    def _stays(self, state: RequestState) -> bool:
        """Whether a request whose turn has ended begins the next one here."""
        keep = self._keep.requests
        return state.finish_reason is None and (keep == "all" or (keep == "resident" and is_resident(state)))

    def _queue_prefill(self, seq: WorkerSequence) -> None:
        state = seq.state
        rank = state.decoding.priority, state.blocks_left if self._shortest_first else 0
        rows, allocated = len(self._upcoming(seq).rows), seq.slot is not None
        self.batcher.add(seq, rows, (seq.round, seq.request), allocated, *rank)

    def _release(self, seq: WorkerSequence) -> None:
        del self.sequences[seq.request]
        self._running.pop(seq.request, None)
        self._fetches.pop(seq.request, None)
        self.batcher.remove(seq)
        seq.awaited.clear()
        seq.released = True
        self._free_if_unused(seq)

    def _free_if_unused(self, seq: WorkerSequence) -> None:
        if seq.released and not seq.in_flight and seq.slot is not None:
            self._free_capacity.give_back(seq.footprint)
            self.pages.release(seq.pages)
            self._free_slots.append(seq.slot)
            seq.slot = None
