"""One table for each family: how its config.json and its tensor names map onto our transformer."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sangam.core.errors import ConfigError
from sangam.models.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    config_keys: Mapping[str, tuple[str, ...]]  # spec field -> config keys; the first that is set wins
    required: Mapping[str, object]  # options that we do not implement, with the value that we assume
    tensors: Mapping[str, str]  # our name -> the checkpoint's, without ".weight"; {} is the layer
    rope_in_float32: bool
    qkv_bias: bool
    shifted: bool
    end_of_turn_tokens: tuple[str, ...]  # end a reply although no config says so; may be absent
    trained_length: int | None = None  # where config.json claims more than the authors support


LLADA = Family(
    name="LLaDA",
    config_keys={
        "vocab_size": ("embedding_size", "vocab_size"),
        "hidden_size": ("d_model",),
        "mlp_size": ("mlp_hidden_size",),
        "layers": ("n_layers",),
        "heads": ("n_heads",),
        "kv_heads": ("n_kv_heads", "n_heads"),
        "max_positions": ("max_sequence_length",),
        "tied_embeddings": ("weight_tying",),
    },
    required={
        "block_type": "llama",
        "activation_type": "silu",
        "layer_norm_type": "rms",
        "rope": True,
        "alibi": False,
        "include_bias": False,
        "include_qkv_bias": False,
        "attention_layer_norm": False,
        "input_emb_norm": False,
        "scale_logits": False,
        "clip_qkv": None,
    },
    tensors={
        "embedding": "model.transformer.wte",
        "attention_norm": "model.transformer.blocks.{}.attn_norm",
        "query": "model.transformer.blocks.{}.q_proj",
        "key": "model.transformer.blocks.{}.k_proj",
        "value": "model.transformer.blocks.{}.v_proj",
        "output": "model.transformer.blocks.{}.attn_out",
        "mlp_norm": "model.transformer.blocks.{}.ff_norm",
        "gate": "model.transformer.blocks.{}.ff_proj",
        "up": "model.transformer.blocks.{}.up_proj",
        "down": "model.transformer.blocks.{}.ff_out",
        "final_norm": "model.transformer.ln_f",
        "head": "model.transformer.ff_out",
    },
    rope_in_float32=True,
    qkv_bias=False,
    shifted=False,
    end_of_turn_tokens=("<|eot_id|>",),
)

DREAM = Family(
    name="Dream",
    config_keys={
        "vocab_size": ("vocab_size",),
        "hidden_size": ("hidden_size",),
        "mlp_size": ("intermediate_size",),
        "layers": ("num_hidden_layers",),
        "heads": ("num_attention_heads",),
        "kv_heads": ("num_key_value_heads", "num_attention_heads"),
        "max_positions": ("max_position_embeddings",),
        "tied_embeddings": ("tie_word_embeddings",),
    },
    required={"hidden_act": "silu", "use_sliding_window": False},
    tensors={
        "embedding": "model.embed_tokens",
        "attention_norm": "model.layers.{}.input_layernorm",
        "query": "model.layers.{}.self_attn.q_proj",
        "key": "model.layers.{}.self_attn.k_proj",
        "value": "model.layers.{}.self_attn.v_proj",
        "output": "model.layers.{}.self_attn.o_proj",
        "mlp_norm": "model.layers.{}.post_attention_layernorm",
        "gate": "model.layers.{}.mlp.gate_proj",
        "up": "model.layers.{}.mlp.up_proj",
        "down": "model.layers.{}.mlp.down_proj",
        "final_norm": "model.norm",
        "head": "lm_head",
    },
    rope_in_float32=False,
    qkv_bias=True,
    shifted=True,
    end_of_turn_tokens=("<|im_end|>",),
    trained_length=2048,
)

# Keyed by `architectures[0]`, since `model_type` is shared between unlike models.
FAMILIES: Mapping[str, Family] = {"LLaDAModelLM": LLADA, "DreamModel": DREAM}
_REQUIRED_OF_ALL = {"quantization_config": None, "rope_scaling": None, "rope_type": "default"}


def spec_from_config(config: Mapping[str, Any]) -> ModelSpec:
    names = config.get("architectures")
    architecture = names[0] if isinstance(names, list) and names else None
    if not isinstance(architecture, str) or architecture not in FAMILIES:
        raise ConfigError(
            f"config.json has the architecture {architecture!r}; Sangam serves {', '.join(FAMILIES)}"
        )
    family = FAMILIES[architecture]
    rope = config.get("rope_parameters") or {}  # where transformers 5 saves rope_theta and any scaling
    if not isinstance(rope, dict):
        raise _invalid("rope_parameters", rope)
    config = {**config, **rope}
    for key, assumed in {**family.required, **_REQUIRED_OF_ALL}.items():
        if config.get(key) is not None and config[key] != assumed:
            raise ConfigError(f"config.json sets {key} to {config[key]!r}; only {assumed!r} is supported")

    def size(name: str) -> int:
        return int(_number(config, family.config_keys[name], (int,)))

    spec = ModelSpec(
        architecture=architecture,
        vocab_size=size("vocab_size"),
        hidden_size=size("hidden_size"),
        mlp_size=size("mlp_size"),
        layers=size("layers"),
        heads=size("heads"),
        kv_heads=size("kv_heads"),
        head_size=size("hidden_size") // size("heads"),
        norm_eps=float(_number(config, ("rms_norm_eps",), (int, float))),
        rope_theta=float(_number(config, ("rope_theta",), (int, float))),
        rope_in_float32=family.rope_in_float32,
        qkv_bias=family.qkv_bias,
        tied_embeddings=any(_flag(config, key) for key in family.config_keys["tied_embeddings"]),
        shifted=family.shifted,
        mask_id=int(_number(config, ("mask_token_id",), (int,), above=-1)),
        eos_ids=_token_ids(config, "eos_token_id"),
        max_positions=size("max_positions"),
    )
    if spec.heads % spec.kv_heads or spec.query_size != spec.hidden_size or spec.head_size % 2:
        raise ConfigError(
            f"config.json cannot share a width of {spec.hidden_size} among {spec.heads} heads "
            f"and {spec.kv_heads} KV heads"
        )
    if spec.mask_id >= spec.vocab_size:
        raise ConfigError(f"config.json has mask_token_id {spec.mask_id}, outside its vocabulary")
    return spec


def _number(
    config: Mapping[str, Any], keys: tuple[str, ...], kinds: tuple[type, ...], above: int = 0
) -> float:
    for key in keys:
        value: float | None = config.get(key)
        if value is None:
            continue
        if type(value) not in kinds or not above < value <= sys.float_info.max:
            raise _invalid(key, value)
        return value
    raise ConfigError(f"config.json lacks {keys[0]}")


def _flag(config: Mapping[str, Any], key: str) -> bool:
    if not isinstance(value := config.get(key), bool | None):
        raise _invalid(key, value)
    return bool(value)


def _token_ids(config: Mapping[str, Any], key: str) -> tuple[int, ...]:
    value = config.get(key)
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int and token >= 0 for token in ids):
        raise _invalid(key, value)
    return tuple(ids)


def _invalid(key: str, value: object) -> ConfigError:
    return ConfigError(f"config.json has an invalid {key}: {value!r}")
