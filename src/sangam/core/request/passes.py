"""Builds a request's next pass: its rows from the cache policy, and its commit rule from the options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sangam.core.request.branches import Branches
from sangam.core.request.decoding import Scoring
from sangam.core.request.policies import keys_in_block, opens_from_block_before, policy_of, rows_of_pass
from sangam.core.request.rules import Commit, commit_rule
from sangam.core.request.state import RequestState


class Query(NamedTuple):
    """What a method from `methods/` asks of a pass. The sampler then commits nothing, and only predicts."""

    tokens: list[int]  # the inputs at the positions just before the pass's `keys`
    temperature: float
    draw: int  # stands for the pass's number in its random draws
    adapter: int  # of the open rows, if there are any
    shifted: bool = False  # each candidate is predicted by the row before it
    allowed: Mapping[int, bytes] = {}  # by offset: a grammar's mask, with a bit for each token
    banned: Mapping[int, Sequence[int]] = {}  # by offset: tokens that must not be picked


@dataclass(slots=True)
class Pass:
    """One request's part of a step: the rows to run, and which masked positions it may commit."""

    number: int  # counted from the request's first pass
    prefill: bool
    rows: Sequence[int]  # the positions that it runs, ascending; `keys_in_block` has the one exception
    keys: int  # the rows attend to the KV of this many positions from the start
    candidates: list[int]  # the canvas offsets that it may commit; none if it only writes KV
    commit: Commit
    rebuilds: bool = False  # it repeats pass 0 on the initial canvas, only to get the prompt's KV
    open_from: int | None = None  # rows from this position on see all `keys`, even in a causal model
    conditioned: bool = False  # its open rows take in the soft embeddings of the pass before
    query: Query | None = None
    branches: Branches | None = None  # it speculates, and may make several passes. The runner gets only these
    block_pass: int = 0  # its number within its block, for a sampler from --sampler-file


@dataclass(frozen=True)
class PassBuilder:
    """Builds the passes of the requests that unmask. Other methods build their own."""

    shifted: bool  # the model predicts each position from the row before it, as Dream does
    forced_commits: tuple[int, int] | None = None  # from --tokens-per-pass

    def next_pass(self, state: RequestState, after: Pass | None = None) -> Pass:
        """The pass that follows `state`, or that follows `after` if that pass is still in flight.

        `after` will commit some of the new pass's candidates, and the sampler then skips those.
        """
        if scoring := state.decoding.scoring:
            return _scoring_pass(state, scoring)
        number = state.passes + (after is not None)
        block_pass = number - state.block_first_pass
        policy = policy_of(state)
        prefill, rows = rows_of_pass(state, number, self.shifted)
        candidates = state.masked_offsets()
        if opens_from_block_before(state, block_pass, self.shifted):
            candidates, commit = candidates[:1], Commit()
        elif self.forced_commits:
            commit = Commit(*self.forced_commits)
        elif self.shifted and block_pass == 0 and policy.decodes and not policy.follows_shift:
            # A decode lacks the row that predicts the block's first position, so the prefill commits it.
            candidates, commit = candidates[:1], Commit()
        else:
            # Only the `steps` rule reads `masks`, and under it `after` commits exactly `fewest`.
            masks = len(candidates) - (after.commit.fewest if after else 0)
            commit = commit_rule(state.decoding, state.block, block_pass, masks)
        keys = rows[-1] + 1 if state.decoding.causal else keys_in_block(state, state.block)
        return Pass(number, prefill, rows, keys, candidates, commit, block_pass=block_pass)

    def rebuild(self, state: RequestState) -> Pass:
        """The pass that recomputes the prompt's KV for a `reuse_prompt` request on a new worker."""
        keys = keys_in_block(state, 0)
        return Pass(0, True, range(keys), keys, [], Commit(), rebuilds=True)


def _scoring_pass(state: RequestState, scoring: Scoring) -> Pass:
    """A block-causal model's rows begin with the block that predicts the canvas. `Prefix` adds the others."""
    start, block = len(state.prompt), scoring.attention_block
    first = (start - scoring.shifted) // block * block if state.decoding.causal else 0
    pass_ = Pass(0, True, range(first, state.length), state.length, list(scoring.offsets), Commit(0, 0))
    pass_.open_from = start if scoring.open else None
    return pass_
