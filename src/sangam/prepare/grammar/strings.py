"""Turns the schema of a string into a Lark terminal for its bare text, without JSON's quotes and escapes."""

import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

_DAY = "(0[1-9]|1[0-9]|2[0-8])"
_YEAR = "[1-9][0-9]{3}"
_LEAP_YEAR = "[1-9][0-9](0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = (
    f"({_YEAR}-((0[1-9]|1[0-2])-{_DAY}|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|({_LEAP_YEAR})-02-29)"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,30}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL}){{0,6}}"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_URI_TEXT = "([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"
# The usual values of the usual formats: each pattern allows no more than its standard does.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[A-Za-z0-9_'+-]+(\.[A-Za-z0-9_'+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "uri": f"[a-z][a-z0-9+.-]*:(//({_HOST}(:[0-9]{{1,5}})?)?([/?]{_URI_TEXT})?|[A-Za-z0-9+]{_URI_TEXT})"
    f"(#{_URI_TEXT})?",
}


def string_pattern(schema: Mapping[str, Any]) -> str | None:
    """None for a format that only llguidance's JSON can enforce."""
    patterns = [f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"]
    if "format" in schema:
        if schema["format"] not in _FORMATS:
            return None
        patterns.append(_FORMATS[schema["format"]])
    if pattern := schema.get("pattern"):
        # A schema's pattern may match anywhere, unless it has anchors. llguidance's match the whole text.
        before = "" if re.search(r"(?<![\[\\])\^", pattern) else "(?s:.*)"
        after = "" if re.search(r"(?<!\\)\$", pattern) else "(?s:.*)"
        patterns.append(f"{before}(?:{pattern}){after}")
    return "(" + " & ".join(f"/{regex_to_lark(one, 'dw')}/" for one in patterns) + ")"
