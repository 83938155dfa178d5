"""Reads a checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

from sangam.core.errors import ConfigError

INDEX = "model.safetensors.index.json"
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "merges.txt")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARY_FILES)


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_json(path: Path) -> dict[str, Any]:
    """Read one of a checkpoint's JSON files, in any Unicode encoding."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ConfigError(f"{path.parent} has no {path.name}") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return content
