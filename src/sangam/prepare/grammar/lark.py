"""Helps to write grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from sangam.validation.compound import MAX_GRAMMAR_CHARS

ANY_TEXT = "/(?s:.*)/"
# For use under ~. llguidance sees at once that nothing is left of this, whereas with ANY_TEXT it would search
# every length that a string may have, and give up.
ANY_BYTES = '("" | ~"")'


class UnspellableError(Exception):
    """A schema cannot be written as rules. The message says what it has or needs."""


def literal(text: str) -> str:
    return json.dumps(text)


def text_without(*markers: str) -> str:
    """A terminal's body for any text that holds none of the markers."""
    return f"({ANY_TEXT} & ~({ANY_BYTES} ({' | '.join(map(literal, markers))}) {ANY_BYTES}))"


class Rules:
    """The lines of a grammar for schemas. It makes up the names of its rules and terminals."""

    def __init__(self, room: int = MAX_GRAMMAR_CHARS) -> None:
        self.lines: list[str] = []
        self.room = room  # characters
        self._names: dict[str, str] = {}  # by body
        self._count = 0

    def reserve(self) -> str:
        """A name for a rule that `define` gets later, so that the rule can refer to itself."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self.lines.append(f"{name}: {body}")
        self.room -= len(self.lines[-1]) + 1
        if self.room < 0:
            raise UnspellableError(
                f"needs more than the {MAX_GRAMMAR_CHARS} characters that a grammar may have"
            )

    def add(self, body: str, terminal: bool = False) -> str:
        """The name of the rule or terminal with this body."""
        if body not in self._names:
            self._names[body] = self.reserve().upper() if terminal else self.reserve()
            self.define(self._names[body], body)
        return self._names[body]

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Takes back the lines added within, if that fails."""
        count, room, names = len(self.lines), self.room, self._names.copy()
        try:
            yield
        except UnspellableError:
            del self.lines[count:]
            self.room, self._names = room, names
            raise
