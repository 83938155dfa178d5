"""Where an adapter is, and where its base model is. Needs no torch."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from sangam.core.errors import ConfigError
from sangam.models.hub import download
from sangam.models.lora.config import ADAPTER_CONFIG, read_lora_config

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)
_IN_HUB_CACHE = re.compile(r"models--[^/]+--([^/]+)/snapshots/[^/]+/?$")


@dataclass(frozen=True)
class AdapterSource:
    """What a worker needs to find the very adapter that the server read."""

    location: str  # a hub id, or a folder with its symbolic links resolved
    commit: str | None  # if it is from the hub
    digest: str  # of its files, which a trainer may write again while the server runs


def find_adapter(name: str, commit: str | None = None) -> tuple[AdapterSource, Path]:
    """Find an adapter's folder, downloading it if `name` is a hub id."""
    if os.path.isdir(folder := Path(os.path.expanduser(name))):
        return AdapterSource(str(folder.resolve()), None, _digest(folder)), folder.resolve()
    folder = download(name, commit, _FILES)
    return AdapterSource(name, folder.name, _digest(folder)), folder


def _digest(folder: Path) -> str:
    read_lora_config(folder)  # so that an unsupported adapter is refused before its base is downloaded
    digest = hashlib.sha256()
    for file in _FILES:
        try:
            with (folder / file).open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
        except FileNotFoundError:
            raise ConfigError(
                f"{folder} has no {file}; pickled adapters are never loaded, since they can run code"
            ) from None
        except OSError as error:
            raise ConfigError(f"cannot read {folder / file}: {error.strerror}") from None
    return digest.hexdigest()


def holds_adapter(folder: Path) -> bool:
    return any(os.path.lexists(folder / file) for file in (*_FILES, "adapter_model.bin"))


def holds_base(folder: Path, dummy: bool) -> bool:
    """Whether an adapter's folder has a whole model too. Some trainers save only a config.json with it."""
    has_weights = any(folder.glob("model*.safetensors*")) or any(folder.glob("pytorch_model*"))
    return (folder / "config.json").exists() and (dummy or has_weights)


def base_named_by(folder: Path) -> tuple[str | None, str | None]:
    """The base model's folder or hub id, and its revision. A path may also be relative to the adapter."""
    config = read_lora_config(folder)
    name = config.base_model_name_or_path
    if name and not os.path.isdir(name) and os.path.isdir(folder / name):
        name = os.path.normpath(folder.resolve() / name)
    return name, config.revision


def may_be_same_model(first: str, second: str) -> bool:
    """Two folders must be the same one. A hub id, or a path on another machine, goes by its last part."""
    if os.path.isdir(first) and os.path.isdir(second):
        if os.path.samefile(first, second):
            return True
        if not (_IN_HUB_CACHE.search(first) or _IN_HUB_CACHE.search(second)):
            return False
    return _short_name(first) == _short_name(second)


def _short_name(model: str) -> str:
    path = os.path.abspath(model.replace("\\", "/"))
    cached = _IN_HUB_CACHE.search(path)
    return (cached[1] if cached else os.path.basename(path)).casefold()
