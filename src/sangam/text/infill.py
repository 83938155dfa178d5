"""Tells which tokens of an `infill` request's canvas belong in its text."""

from collections.abc import Collection, Sequence
from itertools import groupby

from sangam.core.request.state import MASKED


class GapReader:
    """Follows an infill's tokens, and drops those from a stop token to the end of its gap."""

    def __init__(self, template: Sequence[int], stop_ids: Collection[int]) -> None:
        self._template = template
        self._stop_ids = stop_ids
        self._token_ids: list[int] = []
        self._silent = False  # after a stop token, until the gap's end

    def feed(self, token_ids: Sequence[int]) -> list[int]:
        """Take the canvas's next tokens, and return those that belong in the text."""
        spoken = []
        for token in token_ids:
            in_gap = self._template[len(self._token_ids)] == MASKED
            self._silent = in_gap and (self._silent or token in self._stop_ids)
            self._token_ids.append(MASKED if self._silent else token)
            if not self._silent:
                spoken.append(token)
        return spoken

    def fillings(self) -> list[list[int]]:
        """The tokens that fill each gap so far."""
        runs = groupby(zip(self._template, self._token_ids, strict=False), lambda pair: pair[0] == MASKED)
        return [[token for _, token in run if token != MASKED] for in_gap, run in runs if in_gap]
