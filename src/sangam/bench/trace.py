"""Traces: when each request arrives and how long it is. A file's content tells its format, not its name."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import chain
from pathlib import Path
from typing import Any

from sangam.bench.formats.columns import OUTPUT, PROMPT, TIME, RawRow
from sangam.bench.formats.conversations import first_exchange, turns_of
from sangam.bench.formats.numbers import find_decimal_mark, parse_number, read_number
from sangam.bench.formats.objects import JSON_START, read_objects, to_records
from sangam.bench.formats.table import read_table, unquote_lines
from sangam.bench.formats.times import date_readings, read_dates, take_unit, to_seconds
from sangam.bench.text import to_text
from sangam.core.errors import ConfigError
from sangam.text.checks import quote

WORKLOAD_CANVAS = {"sharegpt": 1024, "arxiv": 512}
_NOT_TEXT = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")  # zip, old Office, gzip, Parquet
_MOST_CHOICES = 1024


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
    path = resources.files("sangam") / "data" / "workloads" / f"{name}.csv"
    return _from_records(*read_table(path.read_text(encoding="utf-8"))).rows


def read_trace(
    path: str | Path,
    *,
    time_unit: str | None = None,
    date_order: str | None = None,
    tokenizer: str | None = None,
    needed: int | None = None,
) -> Trace:
    """The options are the flags of those names. Reading may stop once it has the first `needed` rows."""
    try:
        text = _read_text(Path(path))
        if not (start := JSON_START.match(text)):
            trace = _from_records(*read_table(text), time_unit, date_order)
        elif (first := next(objects := read_objects(text, start.end()), None)) is None:
            trace = Trace([])
        elif turns_of(first[1]) is not None:
            trace = _from_conversations(chain([first], objects), tokenizer, needed)
        else:
            trace = _from_records(list(to_records(chain([first], objects))), ",", None, time_unit, date_order)
        if not trace.rows:
            raise ConfigError("it holds no requests" + (f". {trace.notes[-1]}" if trace.skipped else ""))
        return trace
    except OSError as error:
        raise ConfigError(f"cannot read the trace {str(path)!r}: {error.strerror}") from None
    except ConfigError as error:
        raise ConfigError(f"trace {str(path)!r}: {error}") from None


def _read_text(path: Path) -> str:
    if (content := path.read_bytes()).startswith(_NOT_TEXT):
        raise ConfigError("this is a workbook, an archive or a Parquet file; unpack it, or save it as CSV")
    # Files joined end to end keep their byte-order marks, and DOS ends a file with Ctrl-Z.
    if not (text := to_text(content).replace("\ufeff", "").rstrip("\x1a\0")) or text.isspace():
        raise ConfigError("the file is empty")
    return unquote_lines(text.replace("\r\n", "\n").replace("\r", "\n"))


def _from_records(
    records: list[RawRow],
    separator: str,
    stated_unit: str | None,
    time_unit: str | None = None,
    date_order: str | None = None,
) -> Trace:
    notes: list[str] = []
    records, skips = _without_skipped(records)
    if not records:
        return _make_trace([], True, notes, skips)
    names, cells = records[0].names, records[0].cells
    if "date" in names and (TIME not in names or ":" in cells[TIME][:3]):
        names.setdefault(TIME, names["date"])
        for record in records:
            record.cells[TIME] = f"{record.cells['date']} {record.cells.get(TIME, '')}".strip()
    numeric = TIME in names and ":" not in cells[TIME] and not date_readings(cells[TIME][:80])
    stated_unit = (numeric and take_unit(records)) or stated_unit
    mark = find_decimal_mark(records, [TIME, PROMPT, OUTPUT] if numeric else [PROMPT, OUTPUT], separator)
    if numeric:
        times = to_seconds(records, mark, stated_unit, time_unit, notes)
    elif TIME in names:
        times = read_dates(records, date_order, notes)
    else:
        times = [0.0] * len(records)
        notes.append("Found no column of arrival times, such as arrival_s.")
    rows: list[Row] = []
    for record, time in zip(records, times, strict=True):
        prompt, output = int(read_number(record, PROMPT, mark)), int(read_number(record, OUTPUT, mark))
        row = Row(time, prompt, output, int(read_number(record, "genlength", mark, "0")) or None)
        if not output:
            skips["it has no output"].append(record.line)
        elif not prompt:
            raise record.error(PROMPT, "must be a whole number, 1 or more, not 0")
        else:
            rows += _split_choices(record, row) if _is_logged(record) else [row]
    return _make_trace(rows, TIME in names, notes, skips)


def _without_skipped(records: list[RawRow]) -> tuple[list[RawRow], defaultdict[str, list[int]]]:
    """Leaves out rows of totals and failed requests, and returns their lines by the reason."""
    kept = []
    skips: defaultdict[str, list[int]] = defaultdict(list, {"a row of totals": []})
    for record in records:
        cells = record.cells
        if record.says_total and not all(re.search(r"\d", cells.get(c, "0")) for c in (TIME, PROMPT, OUTPUT)):
            skips["a row of totals"].append(record.line)
        elif _is_logged(record) and parse_number(version := cells.get("version", "1"), ".") != 1:
            cause = f"this request log has version {quote(version)}, and this Sangam reads 1"
            raise ConfigError(f"line {record.line}: {cause}")
        elif _is_logged(record) and read_number(record, "status", blank="0") != 200:
            skips["it failed, so the length of its output is unknown"].append(record.line)
        else:
            kept.append(record)
    # A last row of totals may have no label, or sum the times too. Then only arithmetic gives it away.
    if kept and (kept[-1].says_total or (len(kept) > 4 and not kept[-1].cells.get(TIME))):
        lengths = ([record.cells[column] for record in kept] for column in (PROMPT, OUTPUT))
        counts = (
            [parse_number(cell, ".") or parse_number(cell, ",") or 0 for cell in each] for each in lengths
        )
        if all(0 < last == sum(others) for *others, last in counts):
            skips["a row of totals"].append(kept.pop().line)
    return kept, skips


def _is_logged(record: RawRow) -> bool:
    return "route" in record.cells and "status" in record.cells


def _split_choices(record: RawRow, row: Row) -> Iterator[Row]:
    """Yields a row for each choice, since a logged request sums `n` choices for each of its prompts."""
    n = int(read_number(record, "n", blank="1"))
    choices = max(record.cells.get("finishreasons", "").count(",") + 1, n)
    if not 1 <= n <= choices <= _MOST_CHOICES:
        raise ConfigError(
            f"line {record.line}: a request has 1 to {_MOST_CHOICES} choices, and n is 1 or more"
        )
    prompt, (share, extra) = max(row.prompt_tokens * n // choices, 1), divmod(row.output_tokens, choices)
    for index in range(min(choices, row.output_tokens)):
        yield Row(row.arrival_s, prompt, share + (index < extra), row.gen_length)


def _from_conversations(
    objects: Iterable[tuple[int, dict[str, Any]]], tokenizer: str | None, limit: int | None
) -> Trace:
    """Stops after `limit` requests, because tokenizing the whole of ShareGPT takes minutes."""
    count, rows, unanswered = _token_counter(tokenizer), [], []
    for number, (line, fields) in enumerate(objects, 1):
        try:
            exchange = first_exchange(fields)
        except ConfigError as error:
            raise ConfigError(f"line {line}: conversation {number}: {error}") from None
        if exchange is None:
            unanswered.append(line)
            continue
        rows.append(Row(0.0, max(count(exchange[0]), 1), max(count(exchange[1]), 1)))
        if len(rows) == limit:
            break
    notes = ["Each conversation gives one request: its first question and the reply."]
    if tokenizer is None:
        notes.append("Lengths are estimated at 4 bytes a token; --tokenizer counts them.")
    return _make_trace(rows, False, notes, {"no question in it has a reply": unanswered})


def _token_counter(model: str | None) -> Callable[[str], int]:
    if model is None:
        return lambda text: math.ceil(len(text.encode()) / 4)
    from sangam.core.settings import Settings
    from sangam.models.checkpoint import open_checkpoint
    from sangam.models.locations import names_a_folder
    from sangam.text.tokenizer import Tokenizer

    try:
        folder = Path(path := os.path.expanduser(model))
        if not names_a_folder(path):
            folder = open_checkpoint(Settings(model=model, load_format="dummy"), warn=False).folder
        tokenizer = Tokenizer(folder)
    except ConfigError as error:
        raise ConfigError(f"--tokenizer: {error}") from None
    return lambda text: len(tokenizer.encode(text))


def _make_trace(rows: list[Row], timed: bool, notes: list[str], skips: dict[str, list[int]]) -> Trace:
    """Sorts the rows, and adds a note for each reason in `skips`, which has the lines left out for it."""
    for reason, lines in skips.items():
        if lines:
            several = f"{len(lines):,} records, the first on " if len(lines) > 1 else ""
            notes.append(f"Skipped {several}line {lines[0]}: {reason}.")
    return Trace(sorted(rows, key=lambda row: row.arrival_s), timed, sum(map(len, skips.values())), notes)
