"""The adapter that comes in a model's folder, for the draft passes of self-speculation. Needs no torch."""

import hashlib
import re
from pathlib import Path

import msgspec

from sangam.core.errors import ConfigError
from sangam.core.settings import Settings
from sangam.models.families import FAMILIES
from sangam.models.files import read_json
from sangam.models.hub import download_if_reachable
from sangam.models.lora.adapter import SERVED_UNMERGED, Adapter, Change, read_adapter
from sangam.models.lora.config import ADAPTER_CONFIG, read_lora_config
from sangam.models.lora.sources import ADAPTER_WEIGHTS, AdapterSource, find_adapter, holds_adapter
from sangam.models.spec import ModelSpec


def find_draft(settings: Settings, model: Path, commit: str | None, spec: ModelSpec) -> Adapter | None:
    """The adapter in the folder `model`, if it has one. It is downloaded if the model is from the hub."""
    if (name := FAMILIES[spec.architecture].draft_folder) is None:
        return None
    folder, dummy = model / name, settings.load_format == "dummy"
    files = [f"{name}/{file}" for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)][: 1 if dummy else 2]
    if (commit and not download_if_reachable(settings.model, commit, files)) or not holds_adapter(folder):
        return None
    try:
        adapter = _random_adapter(folder, spec) if dummy else read_adapter(*find_adapter(str(folder)), spec)
        adapter.require_unmerged(spec)
    except ConfigError as error:
        raise ConfigError(
            f"the model's draft adapter cannot be used (remove {name}/ to run without it): {error}"
        ) from None
    return adapter


def _random_adapter(folder: Path, spec: ModelSpec) -> Adapter:
    """With no tensors to tell what it changes, `target_modules` does, by PEFT's rules."""
    config, path = read_lora_config(folder), folder / ADAPTER_CONFIG
    try:
        targets = msgspec.convert(read_json(path).get("target_modules"), str | list[str])
        if isinstance(targets, list):
            targets = rf"(.*\.)?({'|'.join(map(re.escape, targets))})"
        pattern = re.compile(".*" if targets == "all-linear" else targets)
    except (msgspec.ValidationError, re.error) as error:
        raise ConfigError(f"{path} has invalid target_modules: {error}") from None
    changes = {}
    for part, template in FAMILIES[spec.architecture].tensors.items():
        for layer in range(spec.layers if part in SERVED_UNMERGED and "{}" in template else 0):
            if pattern.fullmatch(module := template.format(layer)):
                a, b = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
                changes[f"{module}.weight"] = Change(
                    part=part, layer=layer, a=a, b=b, rank=config.rank_of(module)
                )
    if not changes:
        raise ConfigError(f"the target_modules in {path} name none of the layers' projections")
    source = AdapterSource(str(folder), None, hashlib.sha256(repr(changes).encode()).hexdigest())
    return Adapter(source, folder, changes, {}, random=True)
