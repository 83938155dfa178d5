"""What the columns of published traces are called, and the `Column`s that a table or JSON is read into."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

from sangam.bench.formats.rows import LineError, shown

SECONDS_IN = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "days": 86400.0}
_UNIT_WORDS = {
    "s": "s sec secs second seconds",
    "ms": "ms msec millis millisecond milliseconds",
    "us": "us \u03bcs micros microsecond microseconds",
    "ns": "ns nanos nanosecond nanoseconds",
    "min": "min mins minute minutes",
    "h": "h hour hours",
    "days": "day days",
}
UNIT_OF_WORD = {word: unit for unit, words in _UNIT_WORDS.items() for word in words.split()}

_TIME_NAMES = "arrival arrivaltime arrivedat time timestamp ts datetime createdat starttime requesttime"
_UNIT_OF_TIME_NAME = {
    name + word: unit for name in _TIME_NAMES.split() for word, unit in UNIT_OF_WORD.items()
}
# Each role is named after our own column for it, which wins over any alias beside it.
_ALIASES = {
    "arrival_s": " ".join([_TIME_NAMES, "timeutc timestamputc", *_UNIT_OF_TIME_NAME]),
    "prompt_tokens": "contexttokens numprefilltokens inputlength requesttokens inputtokens promptlength "
    "promptlen inputlen",
    "output_tokens": "generatedtokens numdecodetokens outputlength responsetokens completiontokens outputlen",
    **dict.fromkeys(("date", "gen_length", "version", "route", "status", "n", "finish_reasons"), ""),
}
REQUIRED = ("prompt_tokens", "output_tokens")
_PUBLISHED_NAMES = {
    "prompt_tokens": "ContextTokens, num_prefill_tokens or input_length",
    "output_tokens": "GeneratedTokens, num_decode_tokens or output_length",
}


@dataclass
class Column:
    name: str  # as the file spells it
    cells: list[str] = field(default_factory=list)
    unit: str | None = None


@dataclass
class Sheet:
    lines: list[int]  # where each row starts
    columns: dict[str, Column]  # by role
    separator: str = ","
    summaries: list[int] = field(default_factory=list)  # the lines of totals, which are left out
    labelled_total: int | None = None  # the last line that says "Total", yet could be a request


def key(name: str) -> str:
    """The same for `prompt_tokens`, `Prompt Tokens` and `promptTokens`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).casefold()


_ROLE_OF = {alias: role for role, aliases in _ALIASES.items() for alias in [key(role), *aliases.split()]}


def role_of(name: str) -> str | None:
    plain = key(name)
    return _ROLE_OF.get(plain) or (_ROLE_OF.get(plain[:-6]) if plain.endswith("tokens") else None)


def missing_roles(names: Sequence[str]) -> list[str]:
    roles = set(map(role_of, names))
    return [role for role in REQUIRED if role not in roles]


def wanted_column(role: str) -> str:
    return f"{role} (or {_PUBLISHED_NAMES[role]})"


def place_roles(line: int, names: Sequence[str]) -> dict[str, int]:
    """Which of `names` plays each role."""
    candidates: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        if role := role_of(name):
            candidates.setdefault(role, []).append(place)
    places = {}
    for role, found in candidates.items():
        first, *others = [place for place in found if key(names[place]) == key(role)] or found
        if others:
            both = f"{shown(names[first])} and {shown(names[others[0]])}"
            raise LineError(line, f"{both} could each be {role}; remove or rename one")
        places[role] = first
    return places


def column_named(name: str) -> Column:
    return Column(name, unit=_UNIT_OF_TIME_NAME.get(key(name)))
