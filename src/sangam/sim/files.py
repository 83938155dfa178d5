"""Reads the simulator's versioned JSON files."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sangam.bench.text import to_text
from sangam.core.errors import ConfigError

T = TypeVar("T")

_MAX_BYTES = 64 * 2**20


def read_versioned(path: Path, kind: type[T], noun: str, newest: int) -> T:
    """The file as a `kind`, if its version is from 1 to `newest`. Errors call it a `noun`."""
    try:
        with path.open("rb") as file:
            return _parse(file.read(_MAX_BYTES + 1), kind, noun, newest)
    except OSError as error:
        raise ConfigError(f"cannot read the {noun} {str(path)!r}: {error.strerror}") from None
    except ConfigError as error:
        raise ConfigError(f"{noun} {str(path)!r}: {error}") from None


def _parse(content: bytes, kind: type[T], noun: str, newest: int) -> T:
    if len(content) > _MAX_BYTES:
        raise ConfigError(f"it is larger than {_MAX_BYTES >> 20} MiB")
    try:
        fields = json.loads(to_text(content), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ConfigError(f"line {error.lineno} is not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"it is not valid JSON: {error}") from None
    if not isinstance(fields, dict) or "version" not in fields:
        raise ConfigError(f'it has no "version", so it is not a {noun}')
    if not any(fields["version"] in (version, str(version)) for version in range(1, newest + 1)):
        raise ConfigError(f"its version is {fields['version']!r}, and this Sangam reads up to {newest}")
    try:
        return msgspec.convert(fields, kind, strict=False)  # which takes 1e9 for a whole number
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ConfigError(str(error)) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{key!r} is given twice")
    return dict(pairs)
