"""Reads a config.json into a ModelSpec, using its family's entry in `families`."""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from sangam.core.errors import ConfigError
from sangam.kernels.experts.gating import Gating
from sangam.models.families import FAMILIES, UNSUPPORTED
from sangam.models.family import Family
from sangam.models.files import read_json
from sangam.models.gemma.config import text_model, with_gemma_layers
from sangam.models.gemma.family import DIFFUSION_GEMMA
from sangam.models.other_keys import refuse_unsupported_keys
from sangam.models.quantization.config import read_quantization, with_legacy_settings
from sangam.models.rope_config import nested_rope_keys, read_query_scaling, read_rope_scaling
from sangam.models.spec import NO_MASK, ModelSpec
from sangam.models.values import Count, Number, Size, TokenId, checked, invalid

_KIND_OF_FIELD: Mapping[object, object] = {int: Size, int | None: Size, float: Number, bool: bool}
_Dataclass = TypeVar("_Dataclass", ModelSpec, Gating)


def read_config(folder: Path) -> Mapping[str, Any]:
    return with_legacy_settings(read_json(folder / "config.json"), folder)


def spec_from_config(
    config: Mapping[str, Any],
    find_mask: Callable[[Family], int] = lambda family: family.mask_id,
    embedding_rows: int | None = None,
) -> ModelSpec:
    """`find_mask` gives the mask's id where the config does not. `embedding_rows` is from the weights."""
    architecture = _architecture(config)
    family = FAMILIES[architecture]
    whole, config = config, text_model(config, family)
    facts = _Facts(config, family)
    hidden_size, heads, kv_heads = facts.read("hidden_size"), facts.read("heads"), facts.read("kv_heads")
    head_size = facts.read("head_size", default=0 if hidden_size % heads else hidden_size // heads)
    if heads % kv_heads or not head_size or head_size % 2:
        raise ConfigError(
            f"config.json cannot share a width of {hidden_size} among {heads} heads and {kv_heads} KV heads"
        )
    rotary_size = int(head_size * min(share := facts.read("rotary_share", Number, 1), 2))
    if not 0 < rotary_size <= head_size or rotary_size % 2:
        raise invalid("partial_rotary_factor", share)
    layers, gating = facts.read("layers"), _gating(facts) if "experts" in family.config_keys else None
    dense_layers = min(facts.read("dense_layers", Count, 0), layers) if gating else layers
    eos = checked("eos_token_id", config.get("eos_token_id"), TokenId | tuple[TokenId, ...] | None)
    max_positions = facts.read("max_positions")
    scaling = read_rope_scaling(
        config, facts.read("rope_theta", Number), max_positions, family.scales_queries
    )
    if scaling and scaling.kind == "yarn":  # which is added to a config without a change of its length
        max_positions = max(max_positions, int(scaling.original_positions * scaling.factor))
    edit_tokens = _edit_tokens(facts)
    spec = facts.build(
        ModelSpec,
        architecture=architecture,
        vocab_size=_vocab_size(config, family, embedding_rows) or facts.read("vocab_size"),
        rope_scaling=scaling,
        query_scaling=read_query_scaling(config),
        max_positions=max_positions,
        mlp_size=facts.read("mlp_size") if dense_layers else 0,
        head_size=head_size,
        unrotated_size=head_size - rotary_size,
        mask_id=_mask_id(config, family, find_mask),
        eos_ids=(eos,) if isinstance(eos, int) else eos or (),
        activation="silu",
        method="edit" if edit_tokens else family.method,
        edit_tokens=edit_tokens,
        sliding=None,
        gemma=None,
        gating=gating,
        expert_size=facts.read("expert_size") if gating else 0,
        expert_layers=layers - dense_layers,
        quantization=read_quantization(config),
    )
    if family is DIFFUSION_GEMMA:
        spec = with_gemma_layers(spec, whole)
    refuse_unsupported_keys(config, spec)
    if spec.mask_id >= spec.vocab_size:
        raise ConfigError(
            f"config.json has {spec.vocab_size} tokens, too few for the mask_token_id {spec.mask_id}"
        )
    if edit_tokens and (
        max(edit_tokens) >= spec.vocab_size or {*edit_tokens} & {spec.mask_id, *spec.eos_ids}
    ):
        raise ConfigError(
            f"config.json has the delete_token_id and split_token_id {edit_tokens}, which must be among its "
            f"{spec.vocab_size} tokens, and neither the mask nor an eos"
        )
    return spec


def _architecture(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    name = names[0] if isinstance(names, list) and names else None
    if isinstance(name, str):
        name = name.removeprefix("FSDP")  # torch's `fully_shard` renames the class that it wraps
    if not isinstance(name, str) or name not in FAMILIES:
        cause = UNSUPPORTED.get(str(name)) or f"Sangam serves {', '.join(FAMILIES)}"
        raise ConfigError(
            f"config.json has the unsupported architecture {name!r}; {cause} (see `sangam models`)"
        )
    return name


class _Facts:
    """Looks up and validates a model's settings: in config.json, then `Family.facts`, then a default."""

    def __init__(self, config: Mapping[str, Any], family: Family) -> None:
        self._config, self._family = {**config, **nested_rope_keys(config)}, family

    def read(self, name: str, kind: object = Size, default: object = MISSING) -> Any:
        keys = self._family.config_keys.get(name, ())
        for key in keys:
            if self._config.get(key) is not None:
                return checked(key, self._config[key], kind)
        if (value := self._family.facts.get(name, default)) is MISSING:
            raise ConfigError(f"config.json lacks {keys[0]}")
        return value

    def build(self, cls: type[_Dataclass], **values: Any) -> _Dataclass:
        """Each field that `values` lacks is read as the fact of the same name."""
        for field in fields(cls):
            if field.name not in values:
                values[field.name] = self.read(field.name, _KIND_OF_FIELD[field.type], field.default)
        return cls(**values)


def _vocab_size(config: Mapping[str, Any], family: Family, embedding_rows: int | None) -> int | None:
    """LLaDA states two sizes, and resizing its embedding updates only one. The weights tell which holds."""
    keys = family.config_keys["vocab_size"]
    sizes: list[int] = [checked(key, config[key], Size) for key in keys if config.get(key) is not None]
    return embedding_rows if embedding_rows in sizes else max(sizes, default=None)


def _gating(facts: _Facts) -> Gating:
    gating = facts.build(
        Gating, shared=facts.read("shared", Count, 0), capacity=facts.read("capacity", Count, 0)
    )
    if gating.capacity:  # such a config still names groups, which its model does not use
        if gating.capacity < gating.chosen:
            raise ConfigError(
                f"config.json cannot choose {gating.chosen} experts with expert_capacity {gating.capacity}"
            )
        gating = replace(gating, block=facts.read("causal_block"), groups=1, kept_groups=1)
    experts, chosen, groups, kept = gating.experts, gating.chosen, gating.groups, gating.kept_groups
    members = experts // groups
    if experts % groups or kept > groups or chosen > kept * members or (kept < groups and members < 2):
        within = f" in {kept} of {groups} groups" * (max(kept, groups) > 1)
        raise ConfigError(f"config.json cannot choose {chosen} of {experts} experts{within}")
    if gating.shared > 1:
        raise ConfigError(f"config.json has {gating.shared} shared experts; at most one is supported")
    return replace(gating, normalized=gating.normalized and chosen > 1)


def _edit_tokens(facts: _Facts) -> tuple[int, int] | None:
    delete, split = (facts.read(name, TokenId, None) for name in ("delete_token", "split_token"))
    if delete is None and split is None:
        return None
    if delete is None or split is None or delete == split:
        raise ConfigError(
            f"config.json needs a delete_token_id and a split_token_id that differ, not {delete} and {split}"
        )
    return delete, split


def _mask_id(config: Mapping[str, Any], family: Family, find_mask: Callable[[Family], int]) -> int:
    if family.mask_id == NO_MASK:
        return NO_MASK
    declared: int | None = checked("mask_token_id", config.get("mask_token_id"), TokenId | None)
    return find_mask(family) if declared is None else declared
