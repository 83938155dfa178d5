"""Traces: when each request arrives and how long it is."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from sangam.bench.numbers import DECIMAL_MARKS, parse_number
from sangam.bench.table import LineError, Table, read_table
from sangam.core.errors import ConfigError

WORKLOAD_CANVAS = {"sharegpt": 1024, "arxiv": 512}
_COLUMNS = ("arrival_s", "prompt_tokens", "output_tokens")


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


def load_workload(name: str) -> list[Row]:
    return _parse((resources.files("sangam") / "data" / "workloads" / f"{name}.csv").read_bytes())


def read_trace(path: str | Path) -> Trace:
    try:
        return Trace(_parse(Path(path).read_bytes()))
    except OSError as error:
        raise ConfigError(f"cannot read the trace {str(path)!r}: {error.strerror}") from None
    except ConfigError as error:
        raise ConfigError(f"trace {str(path)!r}: {error}") from None


def _parse(content: bytes) -> list[Row]:
    table = read_table(content, _COLUMNS)
    if not table.rows:
        raise ConfigError("there are no rows below the header")
    mark = _decimal_mark(table)
    rows = []
    for line, cells in table.rows:
        arrival, prompt, output = (_require(line, *cell, mark) for cell in zip(_COLUMNS, cells, strict=True))
        rows.append(Row(arrival, int(prompt), int(output)))
    return sorted(rows, key=lambda row: row.arrival_s)


def _decimal_mark(table: Table) -> str:
    """One mark holds for the whole file. The first cell that is valid with only one decides it."""
    if table.separator == "," and not any("," in cell for _, cells in table.rows for cell in cells):
        return "."
    ambiguity = None
    for line, cells in table.rows:
        for column, cell in zip(_COLUMNS, cells, strict=True):
            with_point, with_comma = _value(column, cell, "."), _value(column, cell, ",")
            if with_point == with_comma:
                continue
            if with_point is None or with_comma is None:
                return "," if with_point is None else "."
            ambiguity = ambiguity or LineError(
                line,
                f"{column} {cell!r} could be {with_point:g} or {with_comma:g}; "
                "save the file with commas between cells, decimal points and no thousands separators",
            )
    if ambiguity:
        raise ambiguity
    return "."


def _value(column: str, cell: str, mark: str) -> float | None:
    value = parse_number(cell, mark)
    if value is None:
        return None
    valid = value >= 0 if column == "arrival_s" else value >= 1 and value.is_integer()
    return value if valid else None


def _require(line: int, column: str, cell: str, mark: str) -> float:
    value = _value(column, cell, mark)
    if value is not None:
        return value
    if not cell:
        raise LineError(line, f"{column} is empty")
    wanted = "a number of seconds, 0 or more" if column == "arrival_s" else "a whole number, 1 or more"
    cause = f"{column} must be {wanted}, not {reprlib.repr(cell)}"
    if any(_value(column, cell, other) is not None for other in DECIMAL_MARKS):
        cause += f" (this file is read with a decimal {DECIMAL_MARKS[mark]})"
    raise LineError(line, cause)
