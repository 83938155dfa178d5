"""Decides which decodes run as `Branches`, and with how many guesses."""

import random
from collections.abc import Callable, Collection, Iterable

from sangam.core.request.branches import DUMMY_GUESSES, SMALL_BLOCK, WIDEST_BLOCK, Branches
from sangam.core.request.passes import Pass, PassBuilder
from sangam.core.request.policies import keys_in_block, opens_from_block_before
from sangam.core.request.rules import Commit, commit_rule
from sangam.core.request.state import RequestState
from sangam.core.scheduling.capacity import GuessLimits
from sangam.core.scheduling.kv_manager import KVManager
from sangam.core.scheduling.sequence import WorkerSequence, outlasts_pass

_MOST_AUTO_GUESSES = 7
_GUESSES_FOR_BEYOND = 3  # with fewer, guesses within the block save more for their rows
_REACH = 4  # in blocks: the forward in flight can finish two, and the next one runs two


class Speculator:
    """Plans a step's speculative passes.

    For each step, call `plan`, and then `next_pass` for each request in `planned`.
    """

    def __init__(self, limits: GuessLimits, builder: PassBuilder, kv: KVManager) -> None:
        self.limits = limits
        self.planned: dict[int, int] = {}  # by request, the guesses of those that are to run as branches
        self._builder, self._kv = builder, kv
        self._random = random.Random(0)

    def plan(self, running: Collection[WorkerSequence], prefills_wait: Callable[[], bool]) -> None:
        """Choose the branches of the next step.

        They take a forward of their own, so `auto` makes them only if the step needs no other.
        """
        if not self.limits.rows:
            return
        if self.limits.guesses is None:
            planned = self._share_free_rows(running)
            self.planned = {} if planned and prefills_wait() else planned
        else:
            self.planned = {seq.request: self.limits.guesses for seq in running if self._can_branch(seq)}

    def slots_to_keep(self, passes: Iterable[tuple[WorkerSequence, Pass]], requests: int) -> list[int]:
        """The ordinary passes whose predictions to keep, since the next will probably guess from them."""
        limits = self.limits
        if limits.only_ahead or not (limits.guesses or 2 * requests <= limits.free_rows):
            return []
        return [
            seq.slot
            for seq, pass_ in passes
            if (limits.guesses or 2 * requests * seq.state.decoding.block_length <= limits.free_rows)
            and seq.slot is not None
            and pass_.candidates
            and not (pass_.branches or seq.hand_off)
            and _is_exact(seq.state)
        ]

    def can_follow(self, seq: WorkerSequence) -> bool:
        """Whether to schedule branches before the result of the request's pass in flight is known."""
        if seq.request not in self.planned:
            return False  # an ordinary pass needs to know its number and its block
        state = seq.state
        masks = sum(token < 0 for token in state.canvas[state.settled : state.block_offsets.stop])
        expected = max(seq.pace, seq.awaited[0].commit.fewest)
        return outlasts_pass(masks + self._end(seq) - _block_end(state), expected)

    def next_pass(self, seq: WorkerSequence) -> Pass:
        """The planned branches of a request."""
        state, in_flight = seq.state, seq.awaited[0] if seq.awaited else None
        # An ordinary pass in flight counts as one. Only the device knows how many earlier branches make.
        earlier = in_flight.branches if in_flight else None
        ordinary = None if earlier else in_flight
        first = self._builder.next_pass(state, ordinary)
        width, end, crosses = _width(state), self._end(seq), self._crosses(state)
        before = crosses or _opens_block(seq)
        guesses = min(self.planned[seq.request], self.limits.rows // width - 1 - before - crosses)
        beyond = crosses and guesses >= _GUESSES_FOR_BEYOND
        assumed = 0
        if self.limits.acceptance is not None and guesses:
            assumed = 1 + (self._random.random() < self.limits.acceptance)
        most_passes = 1 + guesses + (1 + earlier.guesses if earlier else 0)
        commits = self._commits(state, first, most_passes, ordinary.commit.fewest if ordinary else 0)
        start, keys = _block_end(state) - width, max(first.keys, end)
        branches = Branches(
            start, end, width, keys, first.number, commits, follows=earlier is not None,
            before=before, copies=1 + guesses - beyond, beyond=beyond, assumed_passes=assumed,
        )  # fmt: skip
        rows = [*range(start, start + width)] * (branches.rows // width)
        candidates = [*range(state.settled, end - len(state.prompt))]
        return Pass(first.number, False, rows, keys, candidates, first.commit, branches=branches)

    def _share_free_rows(self, running: Collection[WorkerSequence]) -> dict[int, int]:
        """`auto`'s plan: every request runs as branches, if only with 0 guesses, or none does."""
        limits, guessing = self.limits, []
        rows, most_rows, any_crosses = 0, limits.auto_rows, False
        assumed = limits.acceptance is not None
        lone_dummy = assumed and len(running) == 1  # it guesses even if no rows are free, as on a CPU
        for seq in running:
            state = seq.state
            width = _width(state)
            if (width * len(running) > most_rows and not lone_dummy) or not self._can_branch(seq):
                return {}
            crosses, opens = self._crosses(state), _opens_block(seq)
            any_crosses |= crosses
            rows += width * (1 + (crosses or opens))
            has_predictions = crosses or not opens
            if assumed or (has_predictions and not seq.backs_off):
                guessing.append(seq)
        if rows > most_rows and not lone_dummy:
            return {}
        blocks = self._spare_blocks(guessing, limits.free_rows - rows)
        planned = dict.fromkeys((seq.request for seq in running), 0)
        for seq in guessing:
            guesses = blocks
            if self._crosses(seq.state) and blocks >= _GUESSES_FOR_BEYOND:
                guesses -= 1  # the guess `beyond` takes two blocks
            if assumed:
                guesses = DUMMY_GUESSES if lone_dummy or guesses >= DUMMY_GUESSES else 0
            planned[seq.request] = min(guesses, _MOST_AUTO_GUESSES)
        return planned if any_crosses or any(planned.values()) else {}

    def _spare_blocks(self, guessing: Collection[WorkerSequence], room: int) -> int:
        """How many more blocks each request can run in `room` rows. Long contexts count for more."""
        if room <= 0 or not guessing or self.limits.only_ahead:
            return 0
        rows = sum([_width(seq.state) for seq in guessing])
        keys = sum([_width(seq.state) * _block_end(seq.state) for seq in guessing])
        return min(room // rows, round(room / (rows + keys / self.limits.keys_per_row)))

    def _can_branch(self, seq: WorkerSequence) -> bool:
        state = seq.state
        block_pass = state.passes + len(seq.awaited) - state.block_first_pass
        if not _is_exact(state) or opens_from_block_before(state, block_pass, self._builder.shifted):
            return False
        return 3 * _width(state) <= self.limits.rows

    def _crosses(self, state: RequestState) -> bool:
        """Whether its branches can go on into the next block. Its first pass must be like any other."""
        decoding = state.decoding
        small = decoding.causal and decoding.block_length <= SMALL_BLOCK
        return small and decoding.steps is None and not self._builder.shifted

    def _end(self, seq: WorkerSequence) -> int:
        """The position up to which its next branches may commit. It takes pages for that, if it can."""
        state, decoding = seq.state, seq.state.decoding
        if not self._crosses(state):
            return _block_end(state)
        end = keys_in_block(state, state.block + min(_REACH, state.blocks_left) - 1)
        return min(end, self._kv.grow_early(seq, end)) // decoding.block_length * decoding.block_length

    def _commits(self, state: RequestState, first: Pass, passes: int, in_flight: int) -> list[Commit]:
        """The rules of so many passes from `first` on. Before it, `in_flight` masks are being committed."""
        decoding = state.decoding
        if decoding.steps is None or self._builder.forced_commits:
            draws = decoding.temperature > 0 or first.commit.most > first.commit.fewest
            return [first.commit] * (passes if draws else 1)
        commits, masks = [], len(first.candidates) - in_flight
        for number in range(first.number, first.number + passes):
            commits.append(commit_rule(decoding, state.block, number - state.block_first_pass, masks))
            masks = max(masks - commits[-1].fewest, 0)
        return commits


def _is_exact(state: RequestState) -> bool:
    """Whether a pass depends on nothing that changes but its own block, and the device alone decides it."""
    decoding = state.decoding
    if decoding.method != "unmask" or not (decoding.causal or decoding.cache == "dual"):
        return False
    if decoding.grammar is not None or decoding.watches_logits or decoding.edits_logits(state.settled):
        return False
    if decoding.cfg_scale:
        return False  # branches have no twins
    width = _width(state)
    if width % min(decoding.sub_block or width, width):
        return False  # the device counts sub-blocks from the block's start, and the rule from its end
    return width <= WIDEST_BLOCK and not (decoding.causal and _block_end(state) % width)


def _opens_block(seq: WorkerSequence) -> bool:
    """Whether its next pass is a causal block's first, which also runs the block before."""
    state = seq.state
    return state.decoding.causal and not seq.awaited and state.passes == state.block_first_pass


def _width(state: RequestState) -> int:
    return state.decoding.block_length if state.decoding.causal else len(state.block_offsets)


def _block_end(state: RequestState) -> int:
    return len(state.prompt) + state.block_offsets.stop
