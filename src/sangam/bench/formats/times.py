"""A column of arrival times that are numbers, and the unit that they are in."""

import re
from collections.abc import Sequence

from sangam.bench.formats.names import SECONDS_IN, UNIT_OF_WORD, Column, key
from sangam.bench.formats.rows import LineError, shown

_UNIX_S = (1e9, 4e9)  # from 2001 to 2096
_SPREADSHEET_DAYS = (36_526, 73_051)  # from 2000 to 2100, counted from 1900
# The publishers' own units for a `timestamp`, by their name for the prompt's length: Mooncake and BurstGPT.
_UNIT_BESIDE = {"inputlength": "ms", "requesttokens": "s"}
_AZURE_PROMPT = "contexttokens"
_ROUNDED_TO_S = 100


def without_units(column: Column) -> Column:
    """Moves a unit that is typed in each cell, as in `0.25 s`, to the column."""
    word = re.search(r"\d ?([^\W\d]+)$", column.cells[0][-20:])
    if not word or word[1].lower() not in UNIT_OF_WORD:
        return column
    suffix = re.compile(rf"(?<=\d) ?{word[1]}$")
    return Column(column.name, [suffix.sub("", cell) for cell in column.cells], UNIT_OF_WORD[word[1].lower()])


def to_seconds(
    lines: Sequence[int], column: Column, amounts: list[float], prompt_name: str, unit: str | None
) -> tuple[list[float], list[str]]:
    """Seconds, and notes. `unit` is the user's word on it."""
    notes = []
    least, most = min(amounts), max(amounts)
    unix_unit = next((each for each in ("s", "ms", "us", "ns") if _within(least, most, each)), None)
    if not unit and unix_unit and column.unit not in (None, unix_unit):
        raise LineError(
            lines[0],
            f"{column.name} {shown(column.cells[0])} is named as {column.unit}, but looks like Unix time "
            f"in {unix_unit}; give --time-unit",
        )
    unit = unit or column.unit or unix_unit
    if unit is None and (unit := _published_unit(column, prompt_name, least, most)) not in (None, "s"):
        notes.append(f"{column.name} is read as {unit}, going by the columns; --time-unit changes that.")
    if unit is None and key(column.name) in ("timestamp", "ts") and least < most:
        raise LineError(
            lines[amounts.index(most)],
            f"{column.name} {most:g} could be seconds or milliseconds; give --time-unit s or ms",
        )
    if unit is None:
        notes.append(f"{column.name} names no unit and is read as seconds; --time-unit changes that.")
    scale = SECONDS_IN[unit or "s"]
    seconds = [amount * scale for amount in amounts]
    if (
        (unix_unit or unit == "days")
        and len(set(seconds)) < len(seconds)
        and not any(round(second) % _ROUNDED_TO_S for second in seconds)
    ):
        raise LineError(
            lines[0],
            f"{column.name} {shown(column.cells[0])} has lost its last digits, as a spreadsheet's General "
            "format does; save the column with all of them, or remove it",
        )
    return seconds, notes


def _within(least: float, most: float, unit: str) -> bool:
    return _UNIX_S[0] <= least * SECONDS_IN[unit] and most * SECONDS_IN[unit] < _UNIX_S[1]


def _published_unit(column: Column, prompt_name: str, least: float, most: float) -> str | None:
    if key(column.name) == "arrivedat":  # Vidur
        return "s"
    if key(column.name) != "timestamp":
        return None
    if key(prompt_name) == _AZURE_PROMPT and _SPREADSHEET_DAYS[0] <= least and most < _SPREADSHEET_DAYS[1]:
        return "days"  # its dates, as a spreadsheet stores them
    return _UNIT_BESIDE.get(key(prompt_name))
