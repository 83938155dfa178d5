"""Reads JSON objects, whether one to a line or in an array."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

from sangam.bench.formats.names import Sheet, column_named, key, missing_roles, place_roles
from sangam.bench.formats.rows import LineError

Record = tuple[int, dict[str, Any]]  # with the line that it starts on

# Up to 100 lines of title, none with a brace, which would be what is left of a damaged record.
_START = re.compile(r'((?:[^{}\n]*+\n){0,100}?)[^\S\n]*+(?:\[\s*+)?(?:\{\s*+"(?!")|\]\s*+\Z)')
_BETWEEN = re.compile(r"(?:[\s,;]++|(?://|#|```)[^\n]*+)*+")
# Numbers stay text, so that they are read by the same rules as a table's.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def is_json(text: str) -> bool:
    return bool(_START.match(text)) or text.lstrip()[:1] == "{"


def read_records(text: str) -> Iterator[Record]:
    start = _START.match(text)
    position, line, counted, in_array = start.end(1) if start else 0, 1, 0, False
    while True:
        if between := _BETWEEN.match(text, position):
            position = between.end()
        line += text.count("\n", counted, position)
        counted = position
        sign = text[position : position + 1]
        if sign == "{":
            try:
                record, position = _DECODER.raw_decode(text, position)
            except json.JSONDecodeError as error:
                cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
                raise LineError(line, f"this record is not valid JSON: {cause}") from None
            except RecursionError:
                raise LineError(line, "this record is nested too deeply") from None
            yield line, record
        elif sign == "]" or (sign == "[" and not in_array):
            position, in_array = position + 1, sign == "["
        elif sign:
            raise LineError(line, f"expected a JSON object, not {text[position : position + 20]!r}")
        elif in_array:
            raise LineError(line, "the array is never closed; is the file cut short?")
        else:
            return


def to_sheet(records: Iterable[Record]) -> Sheet:
    sheet = Sheet([], {})
    spellings: dict[tuple[str, ...], list[tuple[list[str], str | None]]] = {}
    for line, record in records:
        names = tuple(record)
        if names not in spellings:
            spellings[names] = _spelling(sheet, line, names)
        sheet.lines.append(line)
        for cells, name in spellings[names]:
            value = record[name] if name else None
            cells.append(value.strip() if type(value) is str and value.isascii() else _as_cell(value))
    return sheet


def _spelling(sheet: Sheet, line: int, names: tuple[str, ...]) -> list[tuple[list[str], str | None]]:
    """For each column, its cells and the name that such a record has for it. The first sets the columns."""
    if missing := missing_roles(names):
        wanted = (sheet.columns[role].name if sheet.columns else role for role in missing)
        raise LineError(line, f"the record lacks {' and '.join(wanted)}")
    name_of = {role: names[place] for role, place in place_roles(line, names).items()}
    if not sheet.columns:
        sheet.columns = {role: column_named(name) for role, name in name_of.items()}
    time = sheet.columns.get("arrival_s")
    if "arrival_s" in name_of and (time is None or key(time.name) != key(name_of["arrival_s"])):
        raise LineError(line, f"the record has {name_of['arrival_s']}, and line {sheet.lines[0]} does not")
    return [(column.cells, name_of.get(role)) for role, column in sheet.columns.items()]


def _as_cell(value: object) -> str:
    if value is None:
        return ""
    return unicodedata.normalize("NFKC", value).strip() if isinstance(value, str) else json.dumps(value)
