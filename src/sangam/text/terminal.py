"""Makes a model's or a user's text safe to print on a terminal."""

import re

# Control codes but for tab and newline, the overrides of text direction, and lone surrogates. Joiners and
# characters newer than Python's tables must pass, which rules out `str.isprintable`.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def for_terminal(text: str) -> str:
    """Spell out, as in `\\x1b`, whatever a terminal would obey rather than show."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def printable(text: str) -> str:
    """Stricter, for messages and labels: one line, with all that is not printable spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
