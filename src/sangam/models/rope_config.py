"""Reads RoPE's settings from `rope_scaling`, or from `rope_parameters`, where transformers 5 saves them."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from sangam.core.errors import ConfigError
from sangam.models.rope import QueryScaling, RopeScaling
from sangam.models.values import Number, Size, checked, invalid

QUERY_BETA = "llama_4_scaling_beta"
_PLACES = ("rope_parameters", "rope_scaling")  # the last that is set wins, as in transformers
_UNSCALED = ("rope_theta", "partial_rotary_factor")
_ORIGINAL = "original_max_position_embeddings"
_KEYS_OF_ALL = ("rope_type", "type", *_UNSCALED, _ORIGINAL, "max_position_embeddings", "finetuned")
_KEYS_BY_TYPE = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_slow", "beta_fast", "truncate", "attention_factor", "mscale", "mscale_all_dim"),
}
_Factor = Annotated[float, msgspec.Meta(ge=1, le=2**31)]
_YarnFactor = Annotated[float, msgspec.Meta(ge=2**-31, le=2**31)]  # Nemotron's base models have 0.25
_Beta = Annotated[float, msgspec.Meta(ge=0, le=100)]
_Gain = Annotated[float, msgspec.Meta(gt=0, le=100)]


def nested_rope_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that transformers 5 moves off the top level."""
    nested = (checked(place, config.get(place) or {}, dict) for place in _PLACES)
    return {key: one[key] for one in nested for key in _UNSCALED if one.get(key) is not None}


def _given(config: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The key that holds RoPE's settings, and those of them that are set."""
    place = _PLACES[bool(config.get("rope_scaling"))]
    return place, {key: value for key, value in (config.get(place) or {}).items() if value is not None}


def read_query_scaling(config: Mapping[str, Any]) -> QueryScaling | None:
    place, given = _given(config)
    if not (beta := checked(f"{place}.{QUERY_BETA}", given.get(QUERY_BETA, 0), _Beta)):
        return None
    return QueryScaling(beta, checked(_ORIGINAL, config.get(_ORIGINAL) or given.get(_ORIGINAL), Size))


def read_rope_scaling(
    config: Mapping[str, Any], theta: float, max_positions: int, scales_queries: bool = False
) -> RopeScaling | None:
    """`scales_queries` says that the family reads QUERY_BETA, which is refused in the others."""
    place, given = _given(config)
    if scales_queries:
        given.pop(QUERY_BETA, None)
    kind = given.get("rope_type", given.get("type", "default"))
    if not isinstance(kind, str) or kind not in _KEYS_BY_TYPE:
        raise ConfigError(
            f"config.json sets the rope_type of {place} to {kind!r}; Sangam has {', '.join(_KEYS_BY_TYPE)}"
        )
    if unknown := given.keys() - {*_KEYS_OF_ALL, *_KEYS_BY_TYPE[kind]}:
        raise ConfigError(f"config.json sets {min(unknown)} in {place}, which {kind} RoPE does not support")

    def read(key: str, kind: object, default: object = None) -> Any:
        return checked(f"{place}.{key}", given.get(key, default), kind)

    if kind == "default":
        return None
    if kind == "linear":
        return RopeScaling(kind="linear", factor=read("factor", _Factor))
    original = checked(_ORIGINAL, config.get(_ORIGINAL) or given.get(_ORIGINAL, max_positions), Size)
    if kind == "llama3":
        slow, fast = read("low_freq_factor", Number), read("high_freq_factor", Number)
        if fast <= slow:
            raise invalid(f"{place}.high_freq_factor", fast)
        factor = read("factor", _Factor)
        return RopeScaling(
            kind="llama3", factor=factor, original_positions=original, slow_turns=slow, fast_turns=fast
        )
    if theta <= 1:
        raise invalid("rope_theta", theta)
    factor = read("factor", _YarnFactor, max_positions / original)
    growth = 0.1 * math.log(max(factor, 1))
    magnitude = 1 + growth
    if given.get("mscale") and given.get("mscale_all_dim"):
        magnitude = (1 + growth * read("mscale", _Gain)) / (1 + growth * read("mscale_all_dim", _Gain))
    return RopeScaling(
        kind="yarn",
        factor=factor,
        original_positions=original,
        slow_turns=read("beta_slow", Number, 1),
        fast_turns=read("beta_fast", Number, 32),
        truncate=read("truncate", bool, True),
        magnitude=read("attention_factor", _Gain, magnitude),
    )
