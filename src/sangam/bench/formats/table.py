"""Reads the columns that we know from a text table."""

import csv
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice

from sangam.bench.formats.names import (
    REQUIRED,
    UNIT_OF_WORD,
    Sheet,
    column_named,
    key,
    missing_roles,
    place_roles,
    wanted_column,
)
from sangam.bench.formats.rows import LineError
from sangam.core.errors import ConfigError

_SEPARATORS = ",;\t| "
_HEADER_WITHIN_LINES = 100
# A comment has a space after its sign, unlike a spreadsheet's #N/A or #DIV/0!. The last is Markdown's rule.
_NOT_A_ROW = re.compile(r"#(\s|$)|```|:?-{3,}:?$")
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|average|mean|median)\b", re.IGNORECASE)
_COUNT_UNITS = frozenset({"", "token", "tokens", "tok", "count", "n", "int", "integer", "unit", "units"})


def read_table(text: str) -> Sheet:
    lines = unicodedata.normalize("NFKC", text).split("\n")
    header_line, separator, header = _find_header(lines)
    places = place_roles(header_line, header)
    sheet = Sheet([], {role: column_named(header[place]) for role, place in places.items()}, separator)
    wanted = [(sheet.columns[role].cells.append, place) for role, place in places.items()]
    width = max(place for place, name in enumerate(header) if name) + 1
    prompt_place = places["prompt_tokens"]

    for line, cells in _records(lines, header_line, separator):
        first = next(filter(None, cells), "")
        if not first or (not first[0].isdigit() and _NOT_A_ROW.match(first)):
            continue
        if len(cells) != width:
            if any(cells[width:]):
                raise LineError(
                    line, f"more cells than the header's {width}; is a {separator!r} inside a value?"
                )
            cells += [""] * (width - len(cells))
        # Files joined end to end repeat their header.
        if not cells[prompt_place][:1].isdigit() and key(cells[prompt_place]) == key(header[prompt_place]):
            continue
        if not first[0].isdigit() and _SUMMARY.match(first):
            if _lacks_a_request(cells, places):
                sheet.summaries.append(line)
                continue
            sheet.labelled_total = line
        sheet.lines.append(line)
        for append, place in wanted:
            append(cells[place])
    _take_units_row(sheet)
    return sheet


def _lacks_a_request(cells: list[str], places: dict[str, int]) -> bool:
    """`Total` may also be a request's label, in a column that is not ours."""
    needed = [cells[places[role]] for role in ("arrival_s", *REQUIRED) if role in places]
    return not all(any(map(str.isdigit, cell)) for cell in needed)


def _take_units_row(sheet: Sheet) -> None:
    first = {role: key(column.cells[0]) for role, column in sheet.columns.items() if column.cells}
    time_unit = first.get("arrival_s", "")
    if (
        first
        and all(first[role] in _COUNT_UNITS for role in REQUIRED)
        and any(sheet.columns[role].cells[0] for role in first)
        and not any(map(str.isdigit, time_unit))
    ):
        if time_unit in UNIT_OF_WORD:
            sheet.columns["arrival_s"].unit = UNIT_OF_WORD[time_unit]
        del sheet.lines[0]
        for column in sheet.columns.values():
            del column.cells[0]


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The line that names both lengths: its number, its separator and its cells.

    A title may list the columns too, so the last such line before the rows is the one.
    """
    found = nearest = None
    for line, text in enumerate(lines[:_HEADER_WITHIN_LINES], 1):
        for separator in _SEPARATORS:
            try:
                header = [cell for _, cells in _records([text], 0, separator) for cell in cells]
            except LineError:
                continue
            missing = missing_roles(header)
            # A title such as "Chart of prompt_tokens and output_tokens" is no header split by spaces.
            if not missing and (separator != " " or _has_numbers_below(lines, line, len(header))):
                found = line, separator, header
                break
            if len(missing) == 1:
                nearest = nearest or LineError(line, f"the header lacks {wanted_column(missing[0])}")
        else:
            if found and any(map(str.isdigit, text)):
                break
    if found:
        return found
    raise nearest or ConfigError(
        f"found no header with the columns {' and '.join(REQUIRED)} in the first {_HEADER_WITHIN_LINES} lines"
    )


def _has_numbers_below(lines: list[str], header_line: int, width: int) -> bool:
    below = (text.split() for text in lines[header_line : header_line + 3])
    return any(len(cells) >= max(width - 1, 2) and sum(map(str.isdigit, cells)) >= 2 for cells in below)


def _records(lines: list[str], skip: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each record after the first `skip` lines, with the line that it starts on."""
    # Padding after a closing quote is harmless, but strict mode would refuse it.
    padding = re.compile(rf'" +(?={re.escape(separator)}|$)')
    unpadded = (padding.sub('"', text) + "\n" if '"' in text else text for text in islice(lines, skip, None))
    # Strict, or a quote that is never closed would swallow the rest of the file unnoticed.
    reader = csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=True)
    line = skip + 1
    try:
        for cells in reader:
            yield line, list(map(str.strip, cells))
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise LineError(line, f"broken quoting or an oversized cell ({error})") from None
