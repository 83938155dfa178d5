"""Reads the settings of DiffusionGemma's denoising loop from generation_config.json. Needs no torch."""

import sys
from pathlib import Path
from typing import Annotated

import msgspec

from sangam.core.errors import ConfigError
from sangam.models.files import read_optional_json
from sangam.models.values import Count, Size

_SAMPLER = "EntropyBoundSamplerConfig"
_NotNegative = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]
# Each setting's type, and transformers' default. The names are also those of the request's fields.
_SETTINGS: dict[str, tuple[object, float]] = {
    "entropy_bound": (_NotNegative, 0.1),
    "max_denoising_steps": (Size, 48),
    "t_min": (_NotNegative, 0.4),
    "t_max": (_NotNegative, 0.8),
    "stability_threshold": (Count, 1),
    "confidence_threshold": (_NotNegative, 0.005),
}


def read_loop_defaults(folder: Path) -> dict[str, float]:
    """Every setting, whether the file has it or not. Its `max_new_tokens` is one canvas, and not a limit."""
    path = folder / "generation_config.json"
    given = read_optional_json(path)
    if (sampler := given.get("sampler_config")) is not None:
        if not isinstance(sampler, dict):
            raise ConfigError(f"{path} has an invalid sampler_config: {sampler!r}")
        if (name := sampler.get("_cls_name", _SAMPLER)) != _SAMPLER:
            raise ConfigError(f"{path} has the sampler {name!r}; only {_SAMPLER} is supported")
        if unknown := sampler.keys() - {"_cls_name", "entropy_bound"}:
            raise ConfigError(f"{path} sets {min(unknown)} in sampler_config, which is not supported")
        given |= sampler
    settings: dict[str, float] = {}
    for key, (kind, default) in _SETTINGS.items():
        try:
            settings[key] = default if given.get(key) is None else msgspec.convert(given[key], kind)
        except msgspec.ValidationError:
            raise ConfigError(f"{path} has an invalid {key}: {given[key]!r}") from None
    if settings["t_min"] > settings["t_max"]:
        raise ConfigError(f"{path} makes t_min {settings['t_min']}, more than t_max {settings['t_max']}")
    return settings
