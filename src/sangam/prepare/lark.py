"""Helps to write grammars in llguidance's dialect of Lark."""

import json

from sangam.core.errors import RequestError
from sangam.validation.compound import MAX_GRAMMAR_CHARS

ANY_TEXT = "/(?s:.*)/"
# For use under ~. llguidance sees at once that nothing is left of this, whereas with ANY_TEXT it would search
# every length that a string may have, and give up.
ANY_BYTES = '("" | ~"")'


def literal(text: str) -> str:
    return json.dumps(text)


def text_without(*markers: str) -> str:
    """A terminal's body for any text that holds none of the markers."""
    return f"({ANY_TEXT} & ~({ANY_BYTES} ({' | '.join(map(literal, markers))}) {ANY_BYTES}))"


class Rules:
    """The lines of a grammar for tools. It makes up the names of its rules and terminals."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}  # by body
        self._count = self._chars = 0

    def reserve(self) -> str:
        """A name for a rule that `define` gets later, so that the rule can refer to itself."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._chars += len(body)
        if self._chars > MAX_GRAMMAR_CHARS:
            raise RequestError(
                f"`tools` needs a grammar of more than {MAX_GRAMMAR_CHARS} characters", "tools"
            )
        self.lines.append(f"{name}: {body}")

    def add(self, body: str, terminal: bool = False) -> str:
        """The name of the rule or terminal with this body."""
        if body not in self._names:
            self._names[body] = self.reserve().upper() if terminal else self.reserve()
            self.define(self._names[body], body)
        return self._names[body]
