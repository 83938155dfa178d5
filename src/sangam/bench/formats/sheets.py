"""Turns the columns of a table, or of JSON records, into a trace."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from operator import attrgetter

from sangam.bench.formats.dates import looks_like_a_date, read_dates
from sangam.bench.formats.names import REQUIRED, Column, Sheet
from sangam.bench.formats.numbers import find_decimal_mark, parse_count, read_amounts, read_counts
from sangam.bench.formats.rows import LineError, Row, Trace, shown, skip_note
from sangam.bench.formats.times import to_seconds, without_units

_LOG_VERSION = 1
_MOST_CHOICES = 1024
_ROWS_TO_TELL_A_SUM = 4


def to_trace(sheet: Sheet, time_unit: str | None, date_order: str | None) -> Trace:
    skips = {"a row of totals": sheet.summaries}
    is_log = {"route", "status"} <= sheet.columns.keys()
    if is_log:
        _check_version(sheet)
        answered = [status == 200 for status in read_counts(sheet.lines, sheet.columns["status"], ".", 0)]
        sheet, skips["it failed, so the length of its output is unknown"] = _keep(sheet, answered)
    if _ends_in_sums(sheet):
        sheet, sums = _keep(sheet, [True] * (len(sheet.lines) - 1) + [False])
        skips["a row of totals"] = sorted(sheet.summaries + sums)
    trace = Trace([])
    if sheet.lines:
        trace = _read_rows(sheet, time_unit, date_order)
        skips["it has no output"] = [
            line for line, row in zip(sheet.lines, trace.rows, strict=True) if not row.output_tokens
        ]
    rows = _split_choices(sheet, trace.rows) if is_log else trace.rows
    return Trace(
        sorted(filter(attrgetter("output_tokens"), rows), key=attrgetter("arrival_s")),
        trace.timed,
        sum(map(len, skips.values())),
        [*trace.notes, *(note for reason, lines in skips.items() for note in skip_note(lines, reason))],
    )


def _read_rows(sheet: Sheet, time_unit: str | None, date_order: str | None) -> Trace:
    """One row for each of the sheet's, in its order."""
    lines, time = sheet.lines, _time_column(sheet)
    prompt, output = (sheet.columns[role] for role in REQUIRED)
    canvas = sheet.columns.get("gen_length") or Column("gen_length", [""] * len(lines))
    dated = time is not None and looks_like_a_date(next(filter(None, time.cells), ""))
    time = without_units(time) if time and not dated else time
    mark = find_decimal_mark(lines, [prompt, output], None if dated else time, sheet.separator)

    if time is None:
        times, notes = [0.0] * len(lines), ["Found no column of arrival times, such as arrival_s."]
    elif dated:
        times, notes = read_dates(lines, time, date_order)
    else:
        times, notes = to_seconds(lines, time, read_amounts(lines, time, mark), prompt.name, time_unit)
    prompts, outputs = read_counts(lines, prompt, mark), read_counts(lines, output, mark)
    canvases = [count or None for count in read_counts(lines, canvas, mark, blank=0)]
    for line, prompt_tokens, output_tokens in zip(lines, prompts, outputs, strict=True):
        if output_tokens and not prompt_tokens:
            raise LineError(line, f"{prompt.name} must be a whole number, 1 or more, not 0")
    return Trace(list(map(Row, times, prompts, outputs, canvases)), time is not None, notes=notes)


def _time_column(sheet: Sheet) -> Column | None:
    """Joins a date and a time of day that have a column each."""
    date, time = sheet.columns.get("date"), sheet.columns.get("arrival_s")
    if date and time and ":" in time.cells[0][:3]:
        return replace(time, cells=list(map(" ".join, zip(date.cells, time.cells, strict=True))))
    return time or date


def _keep(sheet: Sheet, wanted: Sequence[bool]) -> tuple[Sheet, list[int]]:
    """The wanted rows, and the lines of the others."""
    columns = {
        role: replace(column, cells=list(compress(column.cells, wanted)))
        for role, column in sheet.columns.items()
    }
    dropped = [line for line, keep in zip(sheet.lines, wanted, strict=True) if not keep]
    return replace(sheet, lines=list(compress(sheet.lines, wanted)), columns=columns), dropped


def _ends_in_sums(sheet: Sheet) -> bool:
    """A row of totals may have no label, or sum the times too. Then only arithmetic gives it away."""
    time = sheet.columns.get("arrival_s")
    labelled = sheet.lines[-1:] == [sheet.labelled_total]
    if not labelled and (len(sheet.lines) <= _ROWS_TO_TELL_A_SUM or (time and time.cells[-1])):
        return False

    def is_summed(cells: list[str]) -> bool:
        count_of = {cell: parse_count(cell, ".") or parse_count(cell, ",") or 0 for cell in set(cells)}
        return 0 < 2 * count_of[cells[-1]] == sum(map(count_of.__getitem__, cells))

    return all(is_summed(sheet.columns[role].cells) for role in REQUIRED)


def _check_version(sheet: Sheet) -> None:
    versions = sheet.columns["version"].cells if "version" in sheet.columns else []
    for version in dict.fromkeys(versions):
        if parse_count(version, ".") != _LOG_VERSION:
            raise LineError(
                sheet.lines[versions.index(version)],
                f"this request log has version {shown(version)}, and this Sangam reads {_LOG_VERSION}",
            )


def _split_choices(sheet: Sheet, rows: list[Row]) -> list[Row]:
    """A logged request holds the totals of `n` choices for each of its prompts. Each choice is a row."""
    blank = Column("n", [""] * len(rows))
    each_prompt = read_counts(sheet.lines, sheet.columns.get("n", blank), ".", blank=1)
    reasons = sheet.columns.get("finish_reasons", blank).cells
    split = []
    for line, row, n, listed in zip(sheet.lines, rows, each_prompt, reasons, strict=True):
        choices = max(listed.count(",") + 1, n)
        if not 1 <= n <= choices <= _MOST_CHOICES:
            raise LineError(line, f"a request has from 1 to {_MOST_CHOICES} choices, and n is at least 1")
        if choices == 1:
            split.append(row)
            continue
        prompt_tokens = max(row.prompt_tokens * n // choices, 1)
        share, extra = divmod(row.output_tokens, choices)
        split += (
            Row(row.arrival_s, prompt_tokens, share + (index < extra), row.gen_length)
            for index in range(choices)
        )
    return split
