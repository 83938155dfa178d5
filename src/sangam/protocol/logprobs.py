"""Spells the tokens of `logprobs`, and finds their places in the reply's text."""

import codecs
from collections.abc import Iterable

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from sangam.core.request.decoding import TokenScore
from sangam.text.infill import GapReader
from sangam.text.tokenizer import Tokenizer


class Score(TypedDict):
    token: str
    logprob: float
    bytes: tuple[int, ...]


class RankedScore(Score):
    top_logprobs: list[Score]


class Speller:
    """Writes the entries of `logprobs`: each token as text, or as token_id:N."""

    def __init__(self, tokenizer: Tokenizer | None, tokens_as_ids: bool, skip_special: bool = True) -> None:
        self._tokenizer, self._skip_special = tokenizer, skip_special
        self._names_from = None if tokens_as_ids else tokenizer
        # With tuples for bytes, the garbage collector skips the entries, of which there may be a million.
        self._spellings: dict[int, tuple[str, tuple[int, ...]]] = {}

    def entry(self, token: int, logprob: float) -> Score:
        if token not in self._spellings:
            self._spellings[token] = self._name(token).decode(errors="replace"), tuple(self.spoken([token]))
        name, spoken = self._spellings[token]
        return {"token": name, "logprob": logprob, "bytes": spoken}

    def ranked(self, score: TokenScore) -> RankedScore:
        """A token's entry, with those of its alternatives."""
        top = [self.entry(*other) for other in score.top]
        return {**self.entry(score.token_id, score.logprob), "top_logprobs": top}

    def spoken(self, token_ids: Iterable[int]) -> bytes:
        """What the tokens add to a reply's text, which by default is nothing for a special one."""
        return self._tokenizer.to_bytes(token_ids, self._skip_special) if self._tokenizer else b""

    def _name(self, token: int) -> bytes:
        return self._names_from.to_bytes([token], False) if self._names_from else b"token_id:%d" % token

    def key(self, token: int) -> str:
        """Parts of characters must not all become one key."""
        name = self._name(token)
        try:
            return name.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in name)


class Offsets:
    """Counts the characters of a reply's text, token by token."""

    def __init__(self, speller: Speller, gaps: GapReader | None, opening: str) -> None:
        """`opening` is the text before the first token, as an infill has."""
        self._speller, self._gaps = speller, gaps
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._count = len(opening)

    def of_next(self, token: int) -> int:
        return self._advance(self._speller.spoken(self._gaps.feed([token]) if self._gaps else [token]))

    def _advance(self, spelled: bytes) -> int:
        """The place in the text of the character in which these bytes begin."""
        first = len(self._utf8.decode(spelled[:1]))
        # The first byte may show that the bytes before it were no character.
        unfinished = bool(self._utf8.getstate()[0])
        start = self._count + (first if unfinished else max(0, first - 1))
        self._count += first + len(self._utf8.decode(spelled[1:]))
        return start
