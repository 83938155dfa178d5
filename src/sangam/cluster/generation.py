"""A request as its caller sees it: tokens that become final, then an end."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from sangam.cluster.pacer import HOLD_S, Pacer
from sangam.core.messages import Passed
from sangam.core.request.decoding import FinishReason, TokenScore
from sangam.core.request.state import RequestState
from sangam.core.request.trajectory import PlacedTokens, RecordedPass, Trajectory, build_trajectory
from sangam.core.timing import Timings
from sangam.models.spec import NO_MASK, ModelSpec


@dataclass(slots=True)
class Update:
    """What has become final of a generation since its last update."""

    token_ids: list[int]  # newly final; a stop token is the last
    commit_passes: list[int]
    finish_reason: FinishReason | None
    forward_passes: int
    scores: list[TokenScore] | None  # for the same tokens, if the request asked
    draft: list[TokenScore | None] | None  # from there to the end of the block; None is a mask


class Generation:
    """One running choice in the front process. It takes in the passes' reports, and yields `Update`s."""

    def __init__(
        self,
        state: RequestState,
        cancel: Callable[[], None],
        drafts: bool = False,
        pacer: Pacer | None = None,
        spec: ModelSpec | None = None,
    ) -> None:
        """With a `pacer`, an update that is neither the first nor the last may be held back.

        Only a trajectory needs the model's `spec`.
        """
        self.cancel = cancel
        self.deadline: asyncio.TimerHandle | None = None
        self.timings = Timings()  # filled in at the end
        self.first_token_at: float | None = None
        self.cached_tokens = 0  # of the prompt
        self.state = state
        # Copied as they settle, because a replay rewinds the state.
        self._token_ids: list[int] = []
        self._commit_passes: list[int] = []
        self._final_after: list[int] = []  # how many passes it took to make each token final
        self._scores: dict[int, TokenScore] = {}  # by offset, until delivered
        self._speculated: list[int] = []  # the numbers of the passes that needed no forward, ascending
        self._recorded: list[RecordedPass] = []  # by number, with `return_trajectory`
        self._spec = spec
        self._drafts = drafts
        self._pacer = pacer
        self._hold: asyncio.TimerHandle | None = None  # gives the update that is being held back
        self._begun = False
        self._delivered = 0
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self._ended = asyncio.Event()

    def advance(self, passed: Passed) -> bool:
        """Take in the state's latest pass, and say whether the reply is complete."""
        state = self.state
        if not self._begun:  # a replay would find the request's own pages
            self._begun, self.cached_tokens = True, passed.reused
        if self._speculated:  # a replay runs some passes again
            del self._speculated[bisect_left(self._speculated, state.passes - 1) :]
        if passed.speculated and state.passes:
            self._speculated.append(state.passes - 1)
        if passed.scores:
            scored = zip(passed.offsets, passed.scores, strict=True)
            self._scores.update(pair for pair in scored if pair[0] >= len(self._token_ids))
        if state.decoding.return_trajectory:
            self._record(passed)
        start, stop = len(self._token_ids), min(state.final, state.decoding.max_tokens)
        if stop > start:
            self.first_token_at = self.first_token_at or time.monotonic()
            self._token_ids += state.canvas[start:stop]
            self._commit_passes += state.commit_passes[start:stop]
            self._final_after += [state.passes] * (stop - start)
        if (stop > start or self._drafts) and not (self._hold or self._changed.is_set()):
            if self._delivered and self._pacer and self._pacer.behind:
                self._hold = asyncio.get_running_loop().call_later(HOLD_S, self._end_hold)
            else:
                self._changed.set()
        return state.finish_reason is not None

    def speculated_among(self, passes: int) -> int:
        """How many of the first `passes` needed no forward of their own."""
        return bisect_left(self._speculated, passes)

    def passes_until(self, unused: int) -> int:
        """The passes that it took to make the delivered tokens final, but for the last `unused`.

        More may have run since, or in the same forward.
        """
        return max(self._final_after[: self._delivered - unused], default=1)

    def trajectory(self, unused: int) -> Trajectory | None:
        """If the request asked: up to the block of the last delivered token, but for the last `unused`."""
        prompt, decoding, spec = self.state.prompt, self.state.decoding, self._spec
        if spec is None or not decoding.return_trajectory:
            return None
        mask_id = None if spec.mask_id == NO_MASK else spec.mask_id
        return build_trajectory(
            prompt, decoding, self._recorded, self._delivered - unused, mask_id, spec.shifted
        )

    def end(self, error: Exception | None) -> None:
        self._error = error
        if self.deadline is not None:
            self.deadline.cancel()
        self._changed.set()
        self._ended.set()

    async def finished(self) -> None:
        await self._ended.wait()

    async def __aiter__(self) -> AsyncIterator[Update]:
        while True:
            await self._changed.wait()
            self._changed.clear()
            if self._error is not None:
                raise self._error
            new, self._delivered = slice(self._delivered, None), len(self._token_ids)
            ended = self._ended.is_set()
            reason = self.state.finish_reason if ended else None
            scores = draft = None
            if self.state.decoding.logprobs is not None:
                scores = list(map(self._take_score, range(new.start, self._delivered)))
            if self._drafts:
                draft = [] if ended else self._draft()
            yield Update(
                self._token_ids[new], self._commit_passes[new], reason, self.state.passes, scores, draft
            )
            if ended:
                return

    def _record(self, passed: Passed) -> None:
        """A replay's passes replace those of the attempt before it."""
        state, decoding, seen = self.state, self.state.decoding, passed.seen
        restarted, only_kv = not state.passes, seen is None and decoding.method != "unmask"
        if not (restarted or only_kv):
            # A token that has only moved has the score of an earlier pass.
            scored = decoding.logprobs is not None and not (seen and seen.picks)
            writes = PlacedTokens.of(passed.offsets, passed.tokens, (passed.scores or []) if scored else None)
            self._recorded[state.passes - 1 :] = [RecordedPass(writes, passed.final, seen)]

    def _end_hold(self) -> None:
        self._hold = None
        self._changed.set()

    def _take_score(self, offset: int) -> TokenScore:
        return self._scores.pop(offset, None) or _certain(self._token_ids[offset])

    def _draft(self) -> list[TokenScore | None]:
        """An infill shows all of its text from the start."""
        state, decoding = self.state, self.state.decoding
        end = min(state.length if decoding.template else state.block_offsets.stop, decoding.max_tokens)
        draft: list[TokenScore | None] = []
        for offset in range(self._delivered, end):
            if (token := state.canvas[offset]) in decoding.stop_ids:
                break
            draft.append(None if token < 0 else self._scores.get(offset) or _certain(token))
        return draft


def _certain(token: int) -> TokenScore:
    """The score of a token that the request gave."""
    return TokenScore(token, 0.0, [])
