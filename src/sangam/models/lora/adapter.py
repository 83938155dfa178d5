"""Works out what an adapter does to each of a model's tensors, from its config and header. Needs no torch."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from sangam.core.errors import ConfigError
from sangam.models.families import FAMILIES
from sangam.models.headers import FLOAT_TYPES, locate_tensors
from sangam.models.lora.config import ADAPTER_CONFIG, LoraConfig, read_lora_config
from sangam.models.lora.sources import ADAPTER_WEIGHTS, AdapterSource
from sangam.models.spec import ModelSpec

# A state dict that PEFT did not save itself still has the adapter's name, "default", in its keys.
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?:(?P<lora>lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.default)?(?:\.weight)?"
    r"|(?:(?P<copy>base_layer|original_module|modules_to_save)(?:\.default)?\.)?"
    r"(?P<kind>weight|bias|expert_bias))"
)
SERVED_UNMERGED = ("query", "key", "value", "qkv", "output", "gate", "up", "down", "head")
_ROLES = {
    "lora_A": "a",
    "lora_B": "b",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_magnitude_vector": "magnitude",
    "base_layer": "base",
    "original_module": "base",
}


@dataclass(frozen=True, kw_only=True)
class Change:
    """What an adapter does to one tensor. Its strings are names of tensors in the adapter's file."""

    part: str  # the tensor's key in `Family.tensors`
    layer: int | None = None
    base: str | None = None  # PEFT's copy of the base's tensor, which replaces it and any tied to it
    trained: str | None = None  # replaces only this tensor, as for `modules_to_save`
    a: str | None = None
    b: str | None = None
    magnitude: str | None = None  # DoRA's
    rank: int = 0
    scale: float = 0


@dataclass(frozen=True)
class Adapter:
    """A PEFT folder, as it applies to one model."""

    source: AdapterSource
    folder: Path
    changes: Mapping[str, Change]  # by the name of the model's tensor
    shapes: Mapping[str, list[int]]  # of the tensors in its file
    random: bool = False  # it has no file, and is drawn as the weights of --load-format dummy are

    @property
    def file(self) -> Path:
        return self.folder / ADAPTER_WEIGHTS

    def merged_spec(self, base: ModelSpec) -> ModelSpec:
        """An adapter that changes the embedding or the LM head unties the two, and may resize them."""
        outer = [change for change in self.changes.values() if change.part in ("embedding", "head")]
        copies = [self.shapes[key] for change in outer if (key := change.trained or change.base)]
        return replace(
            base,
            tied_embeddings=base.tied_embeddings and not outer,
            vocab_size=next((shape[0] for shape in copies if shape), base.vocab_size),
        )

    def require_unmerged(self, spec: ModelSpec) -> None:
        """Refuse what cannot differ between the rows of a batch. A saved head's values are checked later."""
        for name, change in self.changes.items():
            copy = change.trained or change.base
            outer = change.part in ("embedding", "head")
            if change.magnitude:
                cause = "sets use_dora"
            elif copy and not (outer and self.shapes[copy] == [spec.vocab_size, spec.hidden_size]):
                cause = f"has its own {name} ({'modules_to_save' if name.endswith('.weight') else 'bias'})"
            elif change.a and change.part not in SERVED_UNMERGED:
                cause = f"changes {name}, and embeddings, routers and experts cannot differ between requests"
            else:
                continue
            raise ConfigError(f"{self.folder} {cause}; such an adapter can only be merged: serve it as MODEL")

    def check_shapes(self, model_shapes: Mapping[str, list[int]]) -> None:
        """Refuse an adapter that was trained on another model, or whose ranks are not its config's."""
        for name, change in self.changes.items():
            if (shape := model_shapes.get(name)) is None or (change.a and len(shape) != 2):
                raise ConfigError(f"{self.file} changes {name}, but the model has no such matrix or tensor")
            # PEFT stores an embedding's A and B as for its transpose.
            outputs, inputs = shape[:: -1 if change.part == "embedding" else 1] if change.a else (0, 0)
            implied = {change.a: [change.rank, inputs], change.b: [outputs, change.rank]}
            implied |= {change.magnitude: [outputs], change.base: shape, change.trained: shape}
            for key, expected in implied.items():
                if key is not None and self.shapes[key] != expected:
                    cause = f"the model and r = {change.rank} imply" if change.a else "the model implies"
                    raise ConfigError(
                        f"{self.file}: {key} has the shape {self.shapes[key]}, but {cause} {expected}"
                    )


def read_adapter(source: AdapterSource, folder: Path, spec: ModelSpec, warn: bool = False) -> Adapter:
    if spec.gemma:  # PEFT adapts its encoder and its decoder apart, though they share their weights
        raise ConfigError(f"{folder} is a LoRA adapter, and adapters of DiffusionGemma are not supported")
    config, file = read_lora_config(folder, warn), folder / ADAPTER_WEIGHTS
    stored = locate_tensors(folder, [file])
    roles: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for key, location in stored.items():
        if not (match := _KEY.fullmatch(key)) or "lora_" in match["module"]:
            raise ConfigError(f"{file} has the tensor {key}, which is not supported")
        if location.dtype not in FLOAT_TYPES:
            raise ConfigError(f"{file}: {key} is {location.dtype}; quantized adapters are not supported")
        role = _ROLES.get(match["lora"] or match["copy"], "trained")
        if (first := roles[match["module"], match["kind"] or "weight"].setdefault(role, key)) != key:
            raise ConfigError(f"{file} stores one tensor twice, as {first} and as {key}")
    if not roles:
        raise ConfigError(f"{file} has no tensors")

    changes = {}
    for (module, kind), keys in roles.items():
        if (place := _place_of(module, spec)) is None:
            family = FAMILIES[spec.architecture].name
            raise ConfigError(f"{file} changes the module {module}, which {family} models do not have")
        own_name, part, layer = place
        if (name := f"{own_name}.{kind}") in changes:
            raise ConfigError(f"{file} changes {name} under two names")
        _require_complete(file, module, keys, config)
        changes[name] = Change(
            part=part, layer=layer, rank=config.rank_of(module), scale=config.scale_of(module), **keys
        )
    saved = [name.rpartition(".")[0] for name, change in changes.items() if change.trained]
    for listed in config.modules_to_save or ():
        if _is_in_model(listed, spec) and not any(f"{listed}." in f"{module}." for module in saved):
            raise ConfigError(f"{ADAPTER_CONFIG} has {listed} in modules_to_save, but {file} lacks it")
    return Adapter(source, folder, changes, {key: location.shape for key, location in stored.items()})


def _place_of(module: str, spec: ModelSpec) -> tuple[str, str, int | None] | None:
    """The module's name in the checkpoint, its key in `Family.tensors`, and its layer."""
    for name in (module, f"model.{module}"):  # the adapter may be of the model without its LM head
        template, numbers = re.sub(r"\.[0-9]{1,6}\.", ".{}.", name), re.findall(r"\.([0-9]{1,6})\.", name)
        for part, known in FAMILIES[spec.architecture].tensors.items():
            if template == known and "{" not in name:
                return name, part, int(numbers[0]) if numbers else None
    return None


def _is_in_model(listed: str, spec: ModelSpec) -> bool:
    """PEFT adds the heads of classifiers to `modules_to_save`, whether the model has them or not."""
    return any(name.format(0, 0).endswith(listed) for name in FAMILIES[spec.architecture].tensors.values())


def _require_complete(file: Path, module: str, keys: Mapping[str, str], config: LoraConfig) -> None:
    present = keys.keys() & {"a", "b", "magnitude"}
    if present and not present >= {"a", "b"}:
        raise ConfigError(f"{file} lacks lora_{'B' if 'a' in present else 'A'} of {module}")
    if present and ("magnitude" in present) != bool(config.use_dora):
        setting, has = ("sets", "lacks") if config.use_dora else ("does not set", "has")
        raise ConfigError(
            f"{ADAPTER_CONFIG} {setting} use_dora, but {file} {has} a lora_magnitude_vector for {module}"
        )
