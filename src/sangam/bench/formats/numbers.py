"""Numbers as spreadsheets write them: `1,234.5`, `1.234,5`, `1 234,5` or `1.2E+03`."""

import math
import re
from collections.abc import Callable, Sequence

from sangam.bench.formats.names import Column
from sangam.bench.formats.rows import LineError, shown

Parse = Callable[[str, str], float | None]

DECIMAL_MARKS = {".": "point", ",": "comma"}
_GROUP_MARKS = " '\u2019"


def _pattern(decimal_mark: str, group_mark: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{group_mark}{_GROUP_MARKS}]\d{{3}})+|\d*"
    return re.compile(rf"([+-]?)({whole})(?:[{decimal_mark}](\d*))?([eE][+-]?\d+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def parse_number(text: str, decimal_mark: str) -> float | None:
    """None unless `text` is a finite number when written with that decimal mark."""
    if text.replace(decimal_mark, "", 1).isdecimal():
        value = float(text.replace(",", "."))
    else:
        match = _PATTERNS[decimal_mark].fullmatch(text)
        if not match or not (match[2] or match[3]):
            return None
        sign, whole, fraction, exponent = match.groups("")
        value = float(f"{sign}{''.join(filter(str.isdecimal, whole))}.{fraction}{exponent}")
    return value if math.isfinite(value) else None


def find_decimal_mark(
    lines: Sequence[int], counts: Sequence[Column], time: Column | None, separator: str
) -> str:
    """One mark holds for the whole file. The first cell that is valid with only one decides it."""
    columns = [(time, parse_amount)] if time else []
    columns += [(column, parse_count) for column in counts]
    if separator == "," and not any("," in cell for column, _ in columns for cell in column.cells):
        return "."
    ambiguity = None
    for index, line in enumerate(lines):
        for column, parse in columns:
            cell = column.cells[index]
            if cell.isdecimal() or (with_point := parse(cell, ".")) == (with_comma := parse(cell, ",")):
                continue
            if with_point is None or with_comma is None:
                return "," if with_point is None else "."
            ambiguity = ambiguity or LineError(
                line,
                f"{column.name} {shown(cell)} could be {with_point:g} or {with_comma:g}; "
                "save the file with commas between cells, decimal points and no thousands separators",
            )
    if ambiguity:
        raise ambiguity
    return "."


def parse_amount(text: str, mark: str) -> float | None:
    value = parse_number(text, mark)
    return None if value is None or value < 0 else value


def parse_count(text: str, mark: str) -> float | None:
    value = parse_amount(text.lower().removesuffix("tokens").rstrip(), mark)
    return value if value is not None and value.is_integer() else None


def read_counts(lines: Sequence[int], column: Column, mark: str, blank: int | None = None) -> list[int]:
    """`blank` is what an empty cell stands for, if one is allowed."""
    count_of = {} if blank is None else {"": blank}
    for cell in dict.fromkeys(column.cells):  # a million lengths have a few thousand values
        if cell not in count_of:
            if (count := parse_count(cell, mark)) is None:
                line = lines[column.cells.index(cell)]
                raise _invalid(line, column, cell, "a whole number, 1 or more", parse_count, mark)
            count_of[cell] = int(count)
    return [count_of[cell] for cell in column.cells]


def read_amounts(lines: Sequence[int], column: Column, mark: str) -> list[float]:
    amounts = []
    for line, cell in zip(lines, column.cells, strict=True):
        if (amount := parse_amount(cell, mark)) is None:
            raise _invalid(line, column, cell, "a number, 0 or more", parse_amount, mark)
        amounts.append(amount)
    return amounts


def _invalid(line: int, column: Column, cell: str, wanted: str, parse: Parse, mark: str) -> LineError:
    if not cell:
        return LineError(line, f"{column.name} is empty")
    cause = f"{column.name} must be {wanted}, not {shown(cell)}"
    if any(parse(cell, other) is not None for other in DECIMAL_MARKS):
        cause += f" (this file is read with a decimal {DECIMAL_MARKS[mark]})"
    return LineError(line, cause)
