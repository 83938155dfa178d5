"""A request's place in its grammar, for the methods that decide on the host what a pass writes."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher

from sangam.text.trial import cause_of


class GrammarPosition:
    """The `Grammar` of `core.request.methods`. Any stop token may end a text that the grammar accepts."""

    def __init__(self, matcher: LLMatcher, stop_ids: Sequence[int]) -> None:
        self._matcher, self._stop_ids = matcher, stop_ids

    def count_valid(self, tokens: Sequence[int]) -> int:
        text, matcher = self._before_stop(tokens), self._matcher
        valid = 0 if matcher.is_stopped() or not text else matcher.validate_tokens(text)
        if valid < len(text) or valid == len(tokens):
            return valid
        ahead = matcher.deep_copy()
        ahead.consume_tokens(text)
        return valid + (ahead.is_accepting() and not ahead.is_error())

    def consume(self, tokens: Sequence[int]) -> None:
        if text := self._before_stop(tokens):
            self._matcher.consume_tokens(text)

    def masks_along(self, tokens: Sequence[int]) -> list[bytes]:
        ahead = self._matcher.deep_copy() if tokens else self._matcher
        masks = [self._mask(ahead)]
        for token in self._before_stop(tokens):
            ahead.consume_token(token)
            masks.append(self._mask(ahead))
        return masks

    def forced_masks(self) -> list[bytes]:
        forced = [] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()
        return [(1 << token).to_bytes(token // 8 + 1, "little") for token in forced]

    def failure(self) -> str:
        return f"the grammar could not be followed: {cause_of(self._matcher)}"

    def _before_stop(self, tokens: Sequence[int]) -> list[int]:
        return list(takewhile(lambda token: token not in self._stop_ids, tokens))

    def _mask(self, matcher: LLMatcher) -> bytes:
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        bits[list(self._stop_ids)] = matcher.is_accepting()
        return np.packbits(bits, bitorder="little").tobytes()
