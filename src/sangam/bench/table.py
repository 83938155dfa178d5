"""Reads named columns from a text table, however an editor or a spreadsheet saved it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from sangam.core.errors import ConfigError
from sangam.text.encodings import encoding_of, is_archive

_SEPARATORS = ",;\t| "
_HEADER_WITHIN_LINES = 100


class LineError(ConfigError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


@dataclass(frozen=True)
class Table:
    separator: str
    rows: list[tuple[int, list[str]]]  # the line number, and the cells in the order asked for


def read_table(content: bytes, columns: Sequence[str]) -> Table:
    lines = io.StringIO(_decode(content), newline=None).readlines()
    header_line, separator, header = _find_header(lines, columns)
    for column in columns:
        if header.count(_key(column)) > 1:
            raise LineError(header_line, f"the header has {column} twice")
    places = [header.index(_key(column)) for column in columns]
    width = max(place for place, name in enumerate(header) if name) + 1

    rows = []
    for line, cells in _records(lines, header_line, separator):
        # A comment has a space after its sign, unlike a spreadsheet's #N/A or #DIV/0!.
        if not any(cells) or cells[0].split()[:1] == ["#"]:
            continue
        if any(cells[width:]):
            raise LineError(line, f"more cells than the header's {width}; is a {separator!r} inside a value?")
        cells += [""] * (width - len(cells))
        # Files joined end to end repeat their header.
        if _key(cells[places[0]]) != header[places[0]]:
            rows.append((line, [cells[place] for place in places]))
    return Table(separator, rows)


def _decode(content: bytes) -> str:
    if is_archive(content):
        raise ConfigError("this is a workbook or an archive; save it as CSV")
    encoding = encoding_of(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        # Column names and digits are the same in every legacy code page.
        text = content.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
    return unicodedata.normalize("NFKC", text).replace("\ufeff", "").rstrip("\x1a\0")


def _key(name: str) -> str:
    """The same for `prompt_tokens`, `Prompt Tokens` and `promptTokens`."""
    return re.sub(r"[\W_]", "", name).casefold()


def _find_header(lines: list[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names every column: its number, its separator and its keys."""
    nearest_line, fewest_missing = 0, list(columns)
    for line, text in enumerate(lines[:_HEADER_WITHIN_LINES], 1):
        for separator in _SEPARATORS:
            try:
                header = [_key(cell) for _, cells in _records([text], 0, separator) for cell in cells]
            except LineError:
                continue
            missing = [column for column in columns if _key(column) not in header]
            if not missing:
                return line, separator, header
            if len(missing) < len(fewest_missing):
                nearest_line, fewest_missing = line, missing
    if nearest_line:
        raise LineError(nearest_line, f"the header lacks {' and '.join(fewest_missing)}")
    raise ConfigError(f"found no header with the columns {', '.join(columns)}")


def _records(lines: list[str], skip: int, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each record after the first `skip` lines, with the line that it starts on."""
    # Padding after a closing quote is harmless, but strict mode would refuse it.
    padding = re.compile(rf'" +(?={re.escape(separator)}|$)')
    unpadded = (padding.sub('"', text) for text in islice(lines, skip, None))
    # Strict, or a quote that is never closed would swallow the rest of the file unnoticed.
    reader = csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=True)
    line = skip + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = skip + reader.line_num + 1
    except csv.Error as error:
        raise LineError(line, f"broken quoting or an oversized cell ({error})") from None
