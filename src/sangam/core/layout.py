"""Worker roles, and the paper's notation for a list of them."""

import re
from typing import Literal

from sangam.core.errors import ConfigError

Role = Literal["prefill", "decode", "colocated"]

MAX_WORKERS = 1024
_ROLES: dict[str, Role] = {"P": "prefill", "D": "decode", "C": "colocated"}


def parse_layout(text: str) -> tuple[Role, ...]:
    """Turn `8C`, `5P3D` or `5P3C` into one role for each worker."""
    if not re.fullmatch(r"([0-9]{1,6}[PDC])+", text.upper()):
        raise ConfigError(
            f"--layout {text!r} is not a layout: give counts of prefill (P), decode (D) and "
            "colocated (C) workers, as in 8C, 5P3D or 5P3C"
        )
    groups = [(int(count), _ROLES[letter]) for count, letter in re.findall(r"(\d+)(\D)", text.upper())]
    if not 1 <= sum(count for count, _ in groups) <= MAX_WORKERS:
        raise ConfigError(f"--layout {text} must have 1 to {MAX_WORKERS} workers")
    return tuple(role for count, role in groups for _ in range(count))
