"""A file's bytes as text."""

import csv
import io
import re

from sangam.core.errors import ConfigError
from sangam.text.encodings import encoding_of, is_archive

_JSON_IN_A_CELL = re.compile(r'\s*"\[?\{""')
_HEADER_IN_A_CELL = re.compile(r'\s*"\w+(?:[,;\t] ?\w+)+"[,;\t]*\n')


def decode(content: bytes) -> str:
    """Lines end in a line feed, whatever they ended in."""
    if is_archive(content) or content.startswith(b"PAR1"):
        raise ConfigError("this is a workbook, an archive or a Parquet file; unpack it, or save it as CSV")
    encoding = encoding_of(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError:
        # Column names and digits are the same in every legacy code page.
        text = content.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
    text = text.replace("\ufeff", "").rstrip("\x1a\0").replace("\r\n", "\n").replace("\r", "\n")
    return _unwrapped(text) if _JSON_IN_A_CELL.match(text) or _HEADER_IN_A_CELL.match(text) else text


def _unwrapped(text: str) -> str:
    """Undoes the quoting that a spreadsheet adds to a file whose own separator it did not know."""
    after_first_cell = re.match(r'\s*"(?:[^"]|"")*+"([,;\t])', text)
    separator = after_first_cell[1] if after_first_cell else "\t"
    try:
        records = csv.reader(io.StringIO(text), delimiter=separator, strict=True)
        return "\n".join(separator.join(cells).rstrip(separator) for cells in records)
    except csv.Error:
        return text
