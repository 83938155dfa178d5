"""Numbers as spreadsheets write them: `1,234.5`, `1.234,5`, `1 234,5` or `1.2E+03`."""

import math
import re

DECIMAL_MARKS = {".": "point", ",": "comma"}
_GROUP_MARKS = " '\u2019"


def _pattern(decimal_mark: str, group_mark: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}(?:[{group_mark}{_GROUP_MARKS}]\d{{3}})+|\d*"
    return re.compile(rf"([+-]?)({whole})(?:[{decimal_mark}](\d*))?([eE][+-]?\d+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def parse_number(text: str, decimal_mark: str) -> float | None:
    """None unless `text` is a finite number when written with that decimal mark."""
    if text.isdecimal():
        value = float(text)
    else:
        match = _PATTERNS[decimal_mark].fullmatch(text)
        if not match or not (match[2] or match[3]):
            return None
        sign, whole, fraction, exponent = match.groups("")
        value = float(f"{sign}{''.join(filter(str.isdecimal, whole))}.{fraction}{exponent}")
    return value if math.isfinite(value) else None
