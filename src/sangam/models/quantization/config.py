"""Reads a config.json's `quantization_config`, and refuses what `readers` would not read correctly."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from sangam.core.errors import ConfigError
from sangam.models.files import read_json
from sangam.models.values import Size

# Where older tools wrote their settings, and the method that each file implies.
LEGACY_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}

CONFIG_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' old name

# Not imported from the kernels, since the front process reads this file without torch.
CodeKind = Literal["int4", "int8", "fp4", "fp8"]
Packing = Literal["compressed-tensors", "fp8", "gptq", "gptq_v2", "awq", "modelopt"]

_GroupSize = Annotated[int, msgspec.Meta(ge=-1, lt=2**31)]  # -1 and 0 mean a whole row

# Keys that change the function in a way that we do not apply: rotations of the activations, low-rank
# corrections, a rounded KV cache and pruned experts. Every tool has its own names for them.
_UNSUPPORTED_KEYS = re.compile(
    r".*(rotation|hadamard|spinquant|quarot).*|transform_config|adapter"
    r"|kv_cache_(scheme|quant_algo)|static_(kv|attention)_dtype|moe_sparsity_config"
)
# ModelOpt sets these by default. Its weights do not depend on them, so we keep KV unrounded.
_MODELOPT_KV_KEYS = ("kv_cache_quant_algo", "kv_cache_scheme")


@dataclass(frozen=True)
class WeightRule:
    """One way in which the config says that some matrices are quantized. Their tensors tell which do."""

    kind: CodeKind
    group: int | None = None  # how many inputs share a scale; None is all of them
    rows: int = 1  # how many outputs share it: more than one in a block
    symmetric: bool = True
    reordered: bool = False  # whether groups are not consecutive inputs, so that a g_idx is needed


@dataclass(frozen=True)
class QuantizationConfig:
    """How a checkpoint stores its quantized matrices."""

    packing: Packing
    rules: tuple[WeightRule, ...]
    rounds_activations: bool = False  # whether it was made to run with quantized activations
    rounds_kv: bool = False  # or with a quantized KV cache, whose scales are then stored too

    @property
    def nearest(self) -> Literal["int4", "int8", "fp8"]:
        """The value of --quantization that costs most nearly the same."""
        kind = self.rules[0].kind if self.rules else "fp8"
        return "int4" if kind == "fp4" else kind


def with_legacy_settings(config: Mapping[str, Any], folder: Path) -> Mapping[str, Any]:
    """`config`, with the `quantization_config` of an older tool's own file if it has none."""
    if not any(config.get(key) for key in CONFIG_KEYS):
        for name, method in LEGACY_FILES.items():
            if (folder / name).exists():
                settings = {"quant_method": method} | read_json(folder / name)
                _read_settings(_Section(settings, name))  # so that an error names this file
                return {**config, "quantization_config": settings}
    return config


def read_quantization(config: Mapping[str, Any]) -> QuantizationConfig | None:
    """None for a checkpoint that is not quantized."""
    for key in CONFIG_KEYS:
        if config.get(key):
            return _read_settings(_Section(config, "config.json").section(key))
    return None


class _Section:
    """A JSON object in the config, whose errors give a key's whole path."""

    def __init__(self, values: Mapping[str, Any], file: str, path: str = "") -> None:
        self.values, self._file, self._path = values, file, path

    def get(self, key: str, kind: object, default: object = None) -> Any:
        value = self.values.get(key)
        try:
            return default if value is None else msgspec.convert(value, kind)
        except msgspec.ValidationError:
            raise ConfigError(f"{self._file} has an invalid {self._path}{key}: {value!r}") from None

    def choice(self, key: str, allowed: tuple[object, ...], default: object = None) -> Any:
        """The member of `allowed` that the key holds. Tools differ in case, and in - or _."""
        value = self.get(key, str | int | bool, default)
        for option in allowed:
            if _spelling(option) == _spelling(value):
                return option
        if value is None:
            raise ConfigError(f"{self._file} lacks {self._path}{key}")
        options = ", ".join(map(repr, allowed))
        raise ConfigError(f"{self._file} sets {self._path}{key} to {value!r}; Sangam reads only {options}")

    def refuse(self, *keys: str) -> None:
        for key in keys:
            if self.values.get(key):
                raise ConfigError(f"{self._file} sets {self._path}{key}, which is not supported")

    def refuse_unsupported(self, *allowed: str) -> None:
        self.refuse(*(key for key in self.values if _UNSUPPORTED_KEYS.fullmatch(key) and key not in allowed))

    def section(self, key: str) -> "_Section":
        return _Section(self.get(key, dict[str, Any], {}), self._file, f"{self._path}{key}.")

    def sections(self, key: str) -> list["_Section"]:
        parent = self.section(key)
        return [parent.section(name) for name in parent.values]


def _read_settings(section: _Section) -> QuantizationConfig:
    # Older releases of ModelOpt name no method.
    implied = "modelopt" if section.values.keys() & {"quant_algo", "quantization"} else None
    method = section.choice("quant_method", tuple(_METHODS), implied)
    section.refuse_unsupported(*(_MODELOPT_KV_KEYS if _METHODS[method] is _modelopt else ()))
    return _METHODS[method](section)


def _spelling(value: object) -> str:
    return str(value).lower().replace("_", "-")


def _config(packing: Packing, rules: list[WeightRule], rounds: bool = False) -> QuantizationConfig:
    return QuantizationConfig(packing, tuple(dict.fromkeys(rules)), rounds)


def _group(section: _Section, default: int | None = None, key: str = "group_size") -> int | None:
    size = section.get(key, _GroupSize, default)
    return size if size and size > 0 else None


_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)


def _compressed_tensors(section: _Section) -> QuantizationConfig:
    # A sparse model that is stored dense is one with many zeros.
    section.section("sparsity_config").choice("format", ("dense",), "dense")
    rules, rounds = [], False
    for group in section.sections("config_groups"):
        rounds |= any(group.section(f"{side}_activations").values for side in ("input", "output"))
        if (weights := group.section("weights")).values:
            (group if group.values.get("format") else section).choice("format", _COMPRESSED_FORMATS)
            rules.append(_compressed_rule(weights))
    return _config("compressed-tensors", rules, rounds)


def _compressed_rule(weights: _Section) -> WeightRule:
    weights.refuse("dynamic", "sub_block_structure")
    floating = weights.choice("type", ("int", "float"), "int") == "float"
    bits, group = weights.choice("num_bits", (4, 8), 8), _group(weights)
    symmetric = weights.choice("symmetric", (True,) if floating else (True, False), True)
    if floating and bits == 4:
        weights.choice("strategy", ("tensor_group",), "tensor_group")
        return WeightRule("fp4", weights.choice("group_size", (16,)))
    kind: CodeKind = "fp8" if floating else "int4" if bits == 4 else "int8"
    if weights.choice("strategy", ("tensor", "channel", "group", "block"), "group") != "block":
        return WeightRule(kind, group, symmetric=symmetric)
    rows, group = weights.get("block_structure", tuple[Size, Size], (128, 128))
    return WeightRule(kind, group, rows, symmetric)


def _fp8(section: _Section) -> QuantizationConfig:
    section.refuse("weight_scale_semantics")  # GPTQModel's scales have the usual name, but divide
    section.choice("expert_dtype", ("fp8",), "fp8")
    section.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    rows, group = section.get("weight_block_size", tuple[Size, Size], (1, None))
    return _config("fp8", [WeightRule("fp8", group, rows)], rounds=True)


def _integer_rules(section: _Section, overrides: str, widths: tuple[int, ...] = (4, 8)) -> list[WeightRule]:
    """The default rule, and those of the modules that `overrides` lists. 16 bits or more is unquantized."""
    default_bits, default_group = section.choice("bits", widths), _group(section)
    rules = []
    for part in (section, *section.sections(overrides)):
        if part.get("bits", int, default_bits) < 16:
            part.refuse_unsupported()
            part.choice("data_type", ("int", "int_sym", "int_asym"), "int")
            part.choice("pack_dtype", ("int32",), "int32")
            kind: CodeKind = "int4" if part.choice("bits", widths, default_bits) == 4 else "int8"
            symmetric = part.get("sym", bool, section.get("sym", bool, False))
            reordered = part.get("desc_act", bool, section.get("desc_act", bool, False))
            reordered &= not section.get("static_groups", bool, False)
            rules.append(WeightRule(kind, _group(part, default_group), 1, symmetric, reordered))
    return rules


def _gptq(section: _Section) -> QuantizationConfig:
    section.refuse("is_marlin_format", "activation")
    key = "checkpoint_format" if section.values.get("checkpoint_format") else "format"
    return _config(section.choice(key, ("gptq", "gptq_v2"), "gptq"), _integer_rules(section, "dynamic"))


def _awq(section: _Section) -> QuantizationConfig:
    for key in ("version", "format", "checkpoint_format"):
        section.choice(key, ("gemm",), "gemm")
    if _spelling(section.values.get("backend")) == "llm-awq":  # the other backends only name kernels
        section.choice("backend", ("autoawq",))
    for part in (section, *section.sections("dynamic")):
        part.choice("w_bit" if "w_bit" in part.values else "bits", (4, 16), 4)
    group = _group(section, key="q_group_size" if "q_group_size" in section.values else "group_size")
    groups = [group, *(_group(part, group) for part in section.sections("dynamic"))]
    symmetric = not section.get("zero_point", bool, True)
    return _config("awq", [WeightRule("int4", size, symmetric=symmetric) for size in groups])


_AUTO_ROUND_PACKINGS: Mapping[str, Packing] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def _auto_round(section: _Section) -> QuantizationConfig:
    # The packing decides whether zero points are stored less one, so it is never guessed.
    packing = _AUTO_ROUND_PACKINGS[section.choice("packing_format", tuple(_AUTO_ROUND_PACKINGS))]
    rules = _integer_rules(section, "extra_config", (4,) if packing == "awq" else (4, 8))
    return _config(packing, rules, rounds=section.get("act_bits", int, 16) < 16)


_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")


def _modelopt(section: _Section) -> QuantizationConfig:
    """hf_quant_config.json nests the keys that config.json has side by side."""
    if section.values.get("quantization"):
        (section := section.section("quantization")).refuse_unsupported(*_MODELOPT_KV_KEYS)
    mixed = section.choice("quant_algo", (*_MODELOPT_ALGORITHMS, "MIXED_PRECISION")) == "MIXED_PRECISION"
    rules, rounds = [], False
    for part in section.sections("quantized_layers") if mixed else [section]:
        algorithm = part.choice("quant_algo", _MODELOPT_ALGORITHMS)
        part.refuse("has_zero_point", "pre_quant_scale")
        fp4 = algorithm.endswith("NVFP4")
        rules.append(WeightRule("fp4", part.choice("group_size", (16,), 16)) if fp4 else WeightRule("fp8"))
        rounds |= not algorithm.startswith("W4A16")
    rounds_kv = any(_spelling(section.values.get(key) or None) != "none" for key in _MODELOPT_KV_KEYS)
    return replace(_config("modelopt", rules, rounds), rounds_kv=rounds_kv)


_METHODS: Mapping[str, Callable[[_Section], QuantizationConfig]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "awq": _awq,
    "auto-round": _auto_round,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
}
