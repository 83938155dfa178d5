"""Constrained decoding: a pass commits only a left-to-right run of tokens that the grammar accepts.

Before a pass, the grammar restricts the first masked position, or fixes all the tokens that it forces. After
the pass, the run is extended with the model's own choices for as long as they are confident and valid.
"""

import math

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor

from sangam.core.request.passes import Pass
from sangam.core.request.rules import is_confident
from sangam.core.request.state import MASKED, pinned
from sangam.core.step import NewSequence
from sangam.engine.packing import to_device
from sangam.text.trial import cause_of


class GrammarMatcher:
    """Tracks one request's place in its grammar, on one worker."""

    def __init__(self, seq: NewSequence, matcher: LLMatcher) -> None:
        self.canvas = seq.canvas.copy()  # with the tokens that `accept` has taken
        self._stop_ids = seq.decoding.stop_ids
        self._matcher = matcher
        self._forced: list[int] = []
        self._allowed = np.zeros(0, np.bool_)  # at the first candidate, if nothing is forced
        matcher.consume_tokens(seq.canvas[: seq.settled])

    def look_ahead(self, pass_: Pass) -> None:
        """Work out what the grammar forces or allows at the start of the pass's candidates."""
        matcher = self._matcher
        self.canvas += [MASKED] * (pass_.candidates[-1] + 1 - len(self.canvas))  # it may have grown
        self._forced = [] if matcher.is_stopped() else matcher.compute_ff_tokens()[: len(pass_.candidates)]
        if not self._forced:
            self._allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
            self._allowed[list(self._stop_ids)] = matcher.is_accepting()

    def restrict(self, logits: Tensor, place: int) -> None:
        """Mask out what the grammar forbids. `logits` are those of the candidates from `place` on."""
        if forced := self._forced[place : place + len(logits)]:
            ids = to_device(forced, torch.long, logits.device)[:, None]
            logits[: len(forced)].fill_(-math.inf).scatter_(1, ids, 0.0)
        elif place == 0:
            logits[0].masked_fill_(to_device(~self._allowed, torch.bool, logits.device), -math.inf)

    def accept(
        self, pass_: Pass, choices: list[int], confidences: list[float], favourites: list[int]
    ) -> list[int]:
        """Commit the longest run, and return a token for each candidate: MASKED beyond the run.

        `favourites` are the model's likeliest tokens before `restrict`. An empty run is a `failure`.
        """
        matcher, stop_ids = self._matcher, self._stop_ids
        certain, run = max(1, len(self._forced)), 0
        forced = self._forced
        rule = pass_.commit.fewest, pass_.commit.threshold, pass_.commit.factor
        overruled = favourites[:certain] != forced if forced else not self._allowed[favourites[0]]
        before = (self.canvas[offset] for offset in pass_.candidates)
        tokens = [new if old == MASKED else pinned(old) for old, new in zip(before, choices, strict=True)]
        for token, choice, confidence in zip(tokens, choices, confidences, strict=True):
            # If the grammar overruled the model, its later choices assume a token that was not written.
            # In a replay, a run must end where it did before: at a choice that is not the pinned token.
            trusted = not overruled and token == choice
            if run >= certain and not (trusted and is_confident(run - certain + 2, confidence, *rule)):
                break
            if token in stop_ids:
                run += matcher.is_accepting() and not matcher.is_error()
                break
            if matcher.is_stopped() or not matcher.try_consume_tokens([token]):
                break
            run += 1
        for offset, token in zip(pass_.candidates, tokens[:run], strict=False):
            self.canvas[offset] = token
        return tokens[:run] + [MASKED] * (len(choices) - run)

    def failure(self) -> str:
        return f"the grammar could not be followed: {cause_of(self._matcher)}"
