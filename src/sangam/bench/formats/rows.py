"""What every format is read into."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

from sangam.core.errors import ConfigError


@dataclass(frozen=True, slots=True)
class Row:
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    gen_length: int | None = None


@dataclass(frozen=True)
class Trace:
    rows: list[Row]  # in order of arrival
    timed: bool = True  # if not, every arrival is 0
    skipped: int = 0  # records that describe no request to replay; a note says why
    notes: Sequence[str] = ()


class LineError(ConfigError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def shown(value: object) -> str:
    """Short, and safe in a terminal."""
    shortener = reprlib.Repr()
    shortener.maxstring = 50
    return shortener.repr(value)


def skip_note(lines: Sequence[int], reason: str) -> list[str]:
    if not lines:
        return []
    if len(lines) == 1:
        return [f"Skipped line {lines[0]}: {reason}."]
    return [f"Skipped {len(lines):,} records, the first on line {lines[0]}: {reason}."]
