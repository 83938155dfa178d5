"""Turns a reply's tokens into text as they arrive."""

import codecs
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

from sangam.text.thoughts import ThoughtReader
from sangam.text.tokenizer import Tokenizer


class Preview(NamedTuple):
    """What a draft would add to a reply."""

    text: str
    reasoning: str = ""
    reasoning_tokens: int = 0


class Detokenizer:
    """Decodes one reply piece by piece, and ends it at a stop string.

    The pieces join to the same text however the tokens were grouped. It holds back the bytes of an
    unfinished character, and text that may become a stop string.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        min_tokens: int = 0,
        thought: ThoughtReader | None = None,
        *,
        skip_special: bool = True,
        include_stop: bool = False,
    ) -> None:
        """A stop string is only text if it ends within the first `min_tokens` tokens, or is in a thought.

        With `thought`, what `feed` returns is the answer, and `take_reasoning` has the rest.
        """
        self.thought = copy(thought)
        self._reasoning = ""
        self._tokenizer = tokenizer
        self._stop, self._include_stop, self._skip_special = stop, include_stop, skip_special
        self._unstoppable = min_tokens  # tokens still to come
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.stopped = False  # a stop string has appeared
        self.stop_string: str | None = None  # which one

    def feed(self, token_ids: Sequence[int], last: bool = False) -> tuple[str, int]:
        """Return the new text and how many of the tokens were used: none after a stop string is."""
        if not self._stop:
            return self._decode(token_ids, last), len(token_ids)
        used = 0
        while used < len(token_ids) and not self.stopped:
            self._append(self._decode(token_ids[used : used + 1], last=False))
            used += 1
        if last and not self.stopped:
            self._append(self._decode((), last=True))
        safe = len(self._held) if last or self.stopped else self._start_of_possible_stop()
        text, self._held = self._held[:safe], self._held[safe:]
        return text, used

    def take_reasoning(self) -> str:
        reasoning, self._reasoning = self._reasoning, ""
        return reasoning

    def preview(self, token_ids: Sequence[int | None], mask: str) -> Preview:
        """What would follow if these came next. Parts of characters are left out."""
        spelled = (
            mask.encode() if token is None else self._tokenizer.to_bytes([token], self._skip_special)
            for token in token_ids
        )
        unfinished = self._utf8.getstate()[0]
        if (thought := copy(self.thought)) is None:
            return Preview(self._held + (unfinished + b"".join(spelled)).decode(errors="ignore"))
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        utf8.decode(unfinished)
        before, parts = thought.tokens, [thought.feed(utf8.decode(token)) for token in spelled]
        reasoning, answer = map("".join, zip(*parts, thought.feed("", 0, last=True), strict=True))
        return Preview(self._held + answer, reasoning, thought.tokens - before)

    def _decode(self, token_ids: Sequence[int], last: bool) -> str:
        spelled = self._tokenizer.to_bytes(token_ids, self._skip_special)
        if self.thought is None:
            return self._utf8.decode(spelled, last)
        if last and token_ids:
            return self._decode(token_ids, False) + self._decode((), True)
        if (half := len(token_ids) // 2) and not self.thought.passes_over(spelled):
            # Near a marker it must go token by token, to count those of the thought.
            return self._decode(token_ids[:half], False) + self._decode(token_ids[half:], False)
        reasoning, answer = self.thought.feed(self._utf8.decode(spelled, last), len(token_ids), last)
        self._reasoning += reasoning
        return answer

    def _append(self, text: str) -> None:
        searched = len(self._held)
        self._held += text
        if self._unstoppable:
            self._unstoppable -= 1
            return
        starts = ((self._held.find(stop, max(0, searched - len(stop) + 1)), stop) for stop in self._stop)
        if found := [(start, stop) for start, stop in starts if start >= 0]:
            start, self.stop_string = min(found)
            self._held = self._held[:start] + self.stop_string * self._include_stop
            self.stopped = True

    def _start_of_possible_stop(self) -> int:
        for start in range(max(0, len(self._held) - max(map(len, self._stop))), len(self._held)):
            tail = self._held[start:]
            if any(stop.startswith(tail) for stop in self._stop):
                return start
        return len(self._held)
