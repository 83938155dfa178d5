"""Finds the folder of a model or a tokenizer, on disk or on the hub. Needs no torch."""

import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.models.files import has_tokenizer
from sangam.models.hub import download_description, download_weights
from sangam.models.lora.config import ADAPTER_CONFIG
from sangam.models.lora.sources import base_named_by, holds_adapter, holds_base

DEMO_FOLDER = Path(__file__).resolve().parents[1] / "data" / "demo"


class TokenizerSource(NamedTuple):
    """Where a tokenizer is that does not come with the model."""

    folder: Path
    commit: str | None  # if it is from the hub


def find_folder(settings: Settings) -> tuple[Path, str | None]:
    """The model's folder, and its commit if it is from the hub. All but the weights is then in the folder."""
    folder = DEMO_FOLDER if settings.model == "demo" else Path(os.path.expanduser(settings.model))
    if os.path.isdir(folder):
        return folder, None
    folder = download_description(
        settings.model, settings.revision, settings.tokenizer in (None, settings.model)
    )
    return folder, folder.name


def find_tokenizer(name: str, commit: str | None = None) -> TokenizerSource:
    """Find the folder or hub id that --tokenizer names. No weights are downloaded."""
    try:
        folder, commit = find_folder(Settings(model=name, revision=commit))
    except ConfigError as error:
        raise ConfigError(f"--tokenizer: {str(error).removeprefix('the model ')}") from None
    if not has_tokenizer(folder):
        raise ConfigError(f"--tokenizer: {name} has neither tokenizer.json nor vocab.json with merges.txt")
    return TokenizerSource(folder.resolve(), commit)


def fetch_weights(settings: Settings, commit: str | None) -> None:
    """Download a hub model's weights by commit, since the branch may have moved on by now."""
    if commit is not None and settings.load_format != "dummy":
        download_weights(settings.model, commit)


def names_a_folder(model: str) -> bool:
    """Whether `model` is a local path. `demo` is the bundled model, even if a folder has that name."""
    return model != "demo" and os.path.isdir(model)


def find_base(settings: Settings, folder: Path, commit: str | None) -> tuple[Settings, Path, str | None]:
    """`find_folder` for the base of the adapter in `folder`, with settings that name that base."""
    if (folder / "config.json").exists():
        fetch_weights(settings, commit)
        if holds_base(folder, settings.load_format == "dummy"):
            return settings, folder, commit
    try:
        model, revision = base_named_by(folder)
        if not model:
            raise ConfigError("it is not set")
        base, commit = find_folder(settings := replace(settings, model=model, revision=revision))
        if holds_adapter(base):
            raise ConfigError(f"{model} is an adapter too")
    except ConfigError as error:
        raise ConfigError(
            f"the base_model_name_or_path in {folder / ADAPTER_CONFIG} cannot be used: {error}; correct it, "
            "or serve the base with --lora-modules"
        ) from None
    return settings, base, commit
