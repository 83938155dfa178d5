"""Dates and times of day as seconds, in whichever spelling the file shows to be its own."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date

from sangam.bench.formats.names import Column
from sangam.bench.formats.rows import LineError, shown

DATE_ORDERS = ("dmy", "mdy", "ymd")
_MONTHS = "january february march april may june july august september october november december"
_MONTH_OF = {name[:size]: n for n, name in enumerate(_MONTHS.split(), 1) for size in (3, 4, len(name))}
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*")
_CLOCK = re.compile(
    r"(?<![\d:])(\d{1,2}):(\d\d)(?::(\d\d))?(?:[.,](\d+))? ?(?:([ap])\.? ?m\.?)?"
    r" ?((?:z|utc|gmt)?(?:([+-])(\d\d?):?(\d\d)?)?)$",
    re.IGNORECASE,
)
# Chinese, Japanese and Korean put the half of the day before the clock.
_HALVES = {"上午": "am", "午前": "am", "오전": "am", "下午": "pm", "午後": "pm", "오후": "pm"}
_HALF_FIRST = re.compile(rf"({'|'.join(_HALVES)}) ?([\d:.,]+)$")
_DATE_MARKS = re.compile("[年月日년월일]")
_LONGEST_CELL = 80
_DAY_S, _HOUR_S = 86400, 3600


def looks_like_a_date(cell: str) -> bool:
    return ":" in cell or bool(_readings(cell))


def read_dates(lines: Sequence[int], column: Column, order: str | None) -> tuple[list[float], list[str]]:
    """Seconds from an arbitrary start, and notes. Times without a zone are taken as they stand."""
    days: list[str] = []
    seconds, zoned, minutes_only = [], set(), set()
    for line, cell in zip(lines, column.cells, strict=True):
        text = cell if cell.isascii() else _HALF_FIRST.sub(lambda it: f" {it[2]} {_HALVES[it[1]]}", cell)
        clock = _CLOCK.search(text) if len(text) <= _LONGEST_CELL else None
        day = text[: clock.start()].strip() if clock else text
        since_midnight = _seconds(clock, dated=bool(day)) if clock else 0.0
        if not cell or since_midnight is None:
            raise _invalid(line, column, cell)
        if not day and clock:
            if not (clock[3] or clock[4] or clock[5]):
                raise LineError(
                    line, f"{column.name} {shown(cell)} could be hours:minutes or minutes:seconds"
                )
            minutes_only.add(not (clock[3] or clock[5]))
        zoned.add(bool(clock and clock[6]))
        if len(zoned) > 1 or len(minutes_only) > 1 or (days and bool(day) != bool(days[0])):
            part = "a time zone" if len(zoned) > 1 else "an hour" if len(minutes_only) > 1 else "a date"
            raise LineError(line, f"{column.name} {shown(cell)}: only some of the rows have {part}")
        days.append(day)
        seconds.append(since_midnight)

    if not days[0]:
        unit, period = ("hour", _HOUR_S) if True in minutes_only else ("date", _DAY_S)
        note = f"{column.name} has no {unit}, so the rows are taken to be in order and close together."
        return _unwound(seconds, period), [note]
    day_number = _number_days(lines, column, days, order)
    times = [day_number[day] * _DAY_S + second for day, second in zip(days, seconds, strict=True)]
    if len(set(times)) < len(times) and not any(time % 60 for time in times):
        return times, [f"{column.name} has no seconds, so requests come in bursts; try --arrivals poisson."]
    return times, []


def _seconds(clock: re.Match[str], dated: bool) -> float | None:
    first, second, third, fraction, half, _, sign, zone_hours, zone_minutes = clock.groups("")
    if third or half or dated:
        hour, minute, whole = int(first), int(second), int(third or 0)
        if (fraction and not third) or (half and not 1 <= hour <= 12):
            return None
    else:  # Excel shows a time that has a fraction as minutes and seconds alone, and saves what it shows
        hour, minute, whole = 0, int(first), int(second)
    if half:
        hour = hour % 12 + 12 * (half in "pP")
    if hour > 23 or minute > 59 or whole > 60:
        return None
    offset = int(sign + "1") * (int(zone_hours) * _HOUR_S + int(zone_minutes or 0) * 60) if sign else 0
    return hour * _HOUR_S + minute * 60 + whole - offset + float("0." + fraction)


def _unwound(seconds: list[float], period: int) -> list[float]:
    """A clock that jumps by over half its period has gone round."""
    times = seconds[:1]
    for second in seconds[1:]:
        times.append(second + period * round((times[-1] - second) / period))
    return times


def _number_days(lines: Sequence[int], column: Column, days: list[str], order: str | None) -> dict[str, int]:
    """Days from the first row's. The order of day and month needs to be known only where it changes them."""
    readings = {day: _readings(day) for day in dict.fromkeys(days)}
    orders = [order] if order else list(DATE_ORDERS)
    for day, reading in readings.items():
        if not (left := [each for each in orders if each in reading]):
            index = days.index(day)
            hint = f" (the dates are read as {' or '.join(orders)})" if reading else ""
            raise _invalid(lines[index], column, column.cells[index], hint)
        orders = left
    first = readings[days[0]]
    for day, reading in readings.items():
        if len({reading[each] - first[each] for each in orders}) > 1:
            index = days.index(day)
            choices = " or ".join(dict.fromkeys(str(reading[each]) for each in orders))
            raise LineError(
                lines[index],
                f"{column.name} {shown(column.cells[index])} could be on {choices}; "
                f"give --date-order {' or '.join(orders)}",
            )
    return {day: (reading[orders[0]] - first[orders[0]]).days for day, reading in readings.items()}


def _readings(text: str) -> dict[str, date]:
    """The date under each order that makes it valid. One that is plain is the same under all."""
    text = _WEEKDAY.sub("", text[:_LONGEST_CELL].lower().strip().removesuffix("t"))
    parts = re.findall(r"[^\W\d]+|\d+", _DATE_MARKS.sub(" ", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text)))
    if len(parts) != 3 or not all(part.isdecimal() or part in _MONTH_OF for part in parts):
        return {}
    plain = None
    if len(parts[0]) == 4 and parts[0].isdecimal():
        plain = "ymd"
    elif parts[0] in _MONTH_OF:
        plain = "mdy"
    elif parts[1] in _MONTH_OF:
        plain = "dmy"
    readings = {}
    for order in DATE_ORDERS:
        year, month, day = (parts[(plain or order).index(letter)] for letter in "ymd")
        if len(year) in (2, 4) and len(day) <= 2 and (month in _MONTH_OF or len(month) <= 2):
            with suppress(ValueError, OverflowError):
                century = 2000 if len(year) == 2 else 0
                readings[order] = date(century + int(year), _MONTH_OF.get(month) or int(month), int(day))
    return readings


def _invalid(line: int, column: Column, cell: str, hint: str = "") -> LineError:
    if not cell:
        return LineError(line, f"{column.name} is empty")
    return LineError(
        line, f"{column.name} must be a time like 2024-01-31 18:15:46.5, not {shown(cell)}{hint}"
    )
