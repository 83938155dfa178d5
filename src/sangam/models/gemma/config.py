"""Reads what only DiffusionGemma's config.json has: a nested text model, with two kinds of layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, get_args

import msgspec

from sangam.core.errors import ConfigError
from sangam.models.family import Family
from sangam.models.gemma.family import DIFFUSION_GEMMA
from sangam.models.rope import RopeScaling
from sangam.models.spec import GemmaSpec, KVGroup, ModelSpec
from sangam.models.values import Number, Size, checked, invalid

_Kind = Literal["full_attention", "sliding_attention"]
_FULL, _SLIDING = get_args(_Kind)
# What transformers takes for a key that `text_config` lacks.
_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "sliding_window": 512,
    "final_logit_softcapping": 30.0,
    "eos_token_id": 1,
}
_DEFAULT_ROPES = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_ROPE_KEYS = ("rope_parameters", "rope_scaling")  # two names for one setting
_HEAD_KEYS = ("num_key_value_heads", "head_dim")
_MOST_LAYERS = 4096
_Share = Annotated[float, msgspec.Meta(gt=0, le=1)]
_Cap = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


def text_model(config: Mapping[str, Any], family: Family) -> Mapping[str, Any]:
    """The config with the text model's keys on its top level, where other families have them."""
    if family is not DIFFUSION_GEMMA:
        return config
    text = checked("text_config", config.get("text_config"), dict)
    flat = {**config, **_DEFAULTS, **text}
    flat |= {key: config.get(key) for key in ("architectures", "tie_word_embeddings", "canvas_length")}
    if config.get("eos_token_id") is not None:
        flat["eos_token_id"] = config["eos_token_id"]
    return {key: value for key, value in flat.items() if key not in _ROPE_KEYS}


def with_gemma_layers(spec: ModelSpec, config: Mapping[str, Any]) -> ModelSpec:
    """Complete a spec that was read from `text_model(config)` as if its layers were ordinary ones."""
    text = _DEFAULTS | config["text_config"]
    kinds = _layer_types(text, spec.layers)
    overrides = _overrides(text, kinds)
    full = _group(text, _FULL, kinds, overrides)
    sliding = _group(text, _SLIDING, kinds, overrides) if _SLIDING in kinds else None
    theta, unrotated, scaling = _rope(text, _FULL, full.head_size)
    mlp_size = checked("intermediate_size", text["intermediate_size"], Size)
    sliding_rope = _rope(text, _SLIDING, sliding.head_size) if sliding else (theta, unrotated, scaling)
    assert spec.gating is not None
    return replace(
        spec,
        kv_heads=full.kv_heads,
        head_size=full.head_size,
        sliding=sliding,
        rope_theta=theta,
        unrotated_size=unrotated,
        rope_scaling=scaling,
        mlp_size=mlp_size,
        gating=replace(spec.gating, normalized=True),  # even with one expert for each token
        activation="gelu",
        logit_cap=checked("final_logit_softcapping", text["final_logit_softcapping"], _Cap | None) or 0.0,
        gemma=GemmaSpec(mlp_size, *sliding_rope),
    )


def _layer_types(text: Mapping[str, Any], layers: int) -> list[str]:
    if layers > _MOST_LAYERS:
        raise invalid("num_hidden_layers", layers)
    kinds = checked("layer_types", text.get("layer_types"), list[_Kind] | None)
    if kinds is None:
        kinds = [_SLIDING if (layer + 1) % 6 else _FULL for layer in range(layers)]
    if len(kinds) != layers:
        raise ConfigError(f"config.json has {len(kinds)} layer_types, but its num_hidden_layers is {layers}")
    return [*kinds[:-1], _FULL]  # transformers makes the last layer a full one, whatever the list says


def _overrides(text: Mapping[str, Any], kinds: list[str]) -> dict[int, dict[str, Any]]:
    """The keys that some layers set for themselves, from either form of the config."""
    if "per_layer_config" not in text:
        own = {"head_dim": checked("global_head_dim", text["global_head_dim"], Size)}
        if (kv_heads := text.get("num_global_key_value_heads")) is not None:
            own["num_key_value_heads"] = checked("num_global_key_value_heads", kv_heads, Size)
        return {layer: own for layer, kind in enumerate(kinds) if kind == _FULL}
    overrides = {}
    for name, own in (
        checked("per_layer_config", text["per_layer_config"], dict[str, dict[str, Any]] | None) or {}
    ).items():
        if not (name.isdecimal() and len(name) < 10 and int(name) < len(kinds)):
            raise ConfigError(
                f"config.json has the layer {name!r} in per_layer_config, of {len(kinds)} layers"
            )
        if others := [key for key, value in own.items() if key not in _HEAD_KEYS and value != text.get(key)]:
            raise ConfigError(
                f"config.json sets {others[0]} in per_layer_config; only the heads' shape may differ"
            )
        overrides[int(name)] = own
    return overrides


def _group(
    text: Mapping[str, Any], kind: str, kinds: list[str], overrides: Mapping[int, dict[str, Any]]
) -> KVGroup:
    layers = tuple(layer for layer, other in enumerate(kinds) if other == kind)
    (kv_heads, head_size), *others = {
        tuple(checked(key, overrides.get(layer, {}).get(key, text[key]), Size) for key in _HEAD_KEYS)
        for layer in layers
    }
    if others:
        raise ConfigError(f"config.json gives its {kind} layers heads of several shapes in per_layer_config")
    if (heads := text["num_attention_heads"]) % kv_heads or head_size % 2:
        raise ConfigError(
            f"config.json cannot give {kind} layers {heads} heads and {kv_heads} KV heads of size {head_size}"
        )
    window = checked("sliding_window", text["sliding_window"], Size) if kind == _SLIDING else None
    return KVGroup(layers, kv_heads, head_size, window)


def _rope(text: Mapping[str, Any], kind: str, head_size: int) -> tuple[float, int, RopeScaling | None]:
    """The base, the number of dimensions that do not turn, and the scaling of one kind of layer."""
    name = _ROPE_KEYS[bool(text.get("rope_scaling"))]
    by_kind = checked(name, text.get(name), dict | None)
    place = f"{name}.{kind}"
    given = checked(place, (_DEFAULT_ROPES if by_kind is None else by_kind).get(kind), dict)
    given = {key: value for key, value in given.items() if value is not None}
    rope_type = given.pop("rope_type", given.pop("type", "default"))
    if rope_type not in ("default", "linear", "proportional"):
        raise ConfigError(
            f"config.json sets the rope_type of {place} to {rope_type!r}; "
            "DiffusionGemma has default, linear and proportional"
        )
    theta = checked(f"{place}.rope_theta", given.pop("rope_theta", None), Number)
    share = checked(f"{place}.partial_rotary_factor", given.pop("partial_rotary_factor", 1), _Share)
    factor = 1 if rope_type == "default" else checked(f"{place}.factor", given.pop("factor", 1), Number)
    if given:
        raise ConfigError(
            f"config.json sets {min(given)} in {place}, which {rope_type} RoPE does not support"
        )
    rotated = 2 * int(share * head_size // 2)
    if not rotated or (share < 1 and rope_type != "proportional"):
        raise invalid(f"{place}.partial_rotary_factor", share)
    return theta, head_size - rotated, None if factor == 1 else RopeScaling(kind="linear", factor=factor)
