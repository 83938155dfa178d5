"""Sorts the keys of config.json that a family does not read: harmless, refused, or unknown.

A key that changes the function of any known family is refused in all of them, unless its value describes
what our transformer does anyway. A null always means that an option is off.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from sangam.core.errors import ConfigError
from sangam.kernels.experts.gating import Gating
from sangam.models.families import FAMILIES
from sangam.models.gemma.config import text_model
from sangam.models.quantization.known_keys import unknown_quantization_keys
from sangam.models.spec import ModelSpec

_READ_FOR_ALL = """
    architectures eos_token_id mask_token_id rope_parameters rope_scaling original_max_position_embeddings
    quantization_config compression_config
"""
# What transformers saves with any model: bookkeeping, choices of kernel, and defaults for its own sampler.
_OF_TRANSFORMERS = """
    auto_map model_type dtype torch_dtype use_cache return_dict output_attentions output_hidden_states
    output_router_logits torchscript use_bfloat16 pruned_heads chunk_size_feed_forward is_encoder_decoder
    is_decoder add_cross_attention tie_encoder_decoder finetuning_task id2label label2id num_labels prefix
    problem_type task_specific_params tokenizer_class pretraining_tp attn_implementation name_or_path
    experts_implementation gradient_checkpointing transformers.js_config keys_to_ignore_at_inference
    max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature
    top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size
    num_return_sequences output_scores return_dict_in_generate remove_invalid_values
"""
# Private keys, versions of tools, the ids of special tokens, and settings that only training uses.
_HARMLESS = re.compile(r"_.*|unsloth_.*|init(ializer)?_.*|.*_(version|token_id|dropout)|(.*_)?loss(_.*)?")

# Options that our transformer lacks, under the value that switches them off.
_OFF: Mapping[object, str] = {
    None: """
        clip_qkv swiglu_limit per_layer_config
        sliding_window sliding_window_size sliding_window_pattern window_size attention_window_size
        attention_chunk_size rope_local_base_freq scale_depth dim_model_base llama_4_scaling
        expert_capacity delete_token_id split_token_id shared_expert_intermediate_size kv_lora_rank
    """,
    False: """
        use_sliding_window alibi use_mrope rope_interleaved rope_interleave rope_traditional
        scale_logits scale_embedding scale_embeddings scale_attn_by_inverse_layer_idx input_emb_norm norm_head
        norm_softmax mlp_bias use_bias include_bias parallel_attn use_parallel_residual
    """,
    1: """
        logit_scale logits_scaling output_multiplier lm_head_multiplier embedding_multiplier embedding_scale
        scale_emb residual_multiplier key_multiplier rope_ratio no_rope_layers
        decoder_sparse_step moe_layer_freq
    """,
    "silu": "hidden_act hidden_activation activation_type",
    "full_attention": "layer_types",
    "default": "rope_type",
}
_BY_LAYER = ("layer_types", "moe_layer_freq", "no_rope_layers")


def refuse_unsupported_keys(config: Mapping[str, Any], spec: ModelSpec) -> None:
    assumed = _assumed(config, spec)
    refused = [
        f"{key} to {value!r}" + (f" (Sangam needs {assumed[key]!r})" * (assumed[key] is not None))
        for key, value in _unread(config, spec).items()
        if key in assumed and not _agrees(key, value, assumed[key])
    ]
    if refused:
        raise ConfigError(f"config.json sets options that are not supported: {', '.join(refused)}")


def unknown_keys(config: Mapping[str, Any], spec: ModelSpec) -> list[str]:
    config = text_model(config, FAMILIES[spec.architecture])
    unknown = _unread(config, spec).keys() - _assumed(config, spec).keys() - set(_OF_TRANSFORMERS.split())
    return sorted(
        [*(key for key in unknown if not _HARMLESS.fullmatch(key)), *unknown_quantization_keys(config)]
    )


def _unread(config: Mapping[str, Any], spec: ModelSpec) -> dict[str, Any]:
    family = FAMILIES[spec.architecture]
    known = {*_READ_FOR_ALL.split(), *family.harmless}.union(*family.config_keys.values())
    window = config.get("sliding_window")
    if config.get("use_sliding_window") is False or (type(window) is int and window >= spec.max_positions):
        known |= {"sliding_window", "max_window_layers"}
    return {key: value for key, value in config.items() if key not in known and value is not None}


def _assumed(config: Mapping[str, Any], spec: ModelSpec) -> dict[str, object]:
    """For each key that is known to change the function, the value that describes this model as we run it."""
    gating = spec.gating or Gating(experts=0, chosen=0)
    rotated = spec.head_size - spec.unrotated_size
    score_divisor = 1 if spec.gemma else spec.head_size
    described: Mapping[str, object] = {
        "is_causal": spec.causal_block == 1,
        "use_bidirectional_attention": spec.causal_block != 1,
        "attention_bias qkv_bias use_qkv_bias include_qkv_bias": spec.qkv_bias,
        "qk_norm use_qk_norm qk_layernorm attention_layer_norm": spec.qk_norm,
        "query_pre_attn_scalar": score_divisor,
        "attention_multiplier attention_scale softmax_scale": score_divisor**-0.5,
        "rotary_dim": rotated,
        "rotary_pct": rotated / spec.head_size,
        "mlp_only_layers": list(range(spec.layers - spec.expert_layers)) if spec.gating else [],
        "num_experts num_local_experts n_routed_experts": gating.experts,
        "num_shared_experts n_shared_experts": gating.shared,
        "score_function scoring_func moe_router_score_function": "sigmoid" if gating.sigmoid else "softmax",
        "moe_router_enable_expert_bias use_expert_bias": gating.biased,
        "n_group router_num_group": gating.groups,
        "topk_group router_topk_group": gating.kept_groups,
        "norm_topk_prob": gating.normalized,
        "routed_scaling_factor": gating.scale,
    }
    assumed = {key: value for value, keys in _OFF.items() for key in keys.split()}
    assumed |= {key: None for key in config if re.search("soft_?cap", key)}  # which has many spellings
    assumed |= {key: value for keys, value in described.items() for key in keys.split()}
    return assumed | dict(FAMILIES[spec.architecture].required)


def _agrees(key: str, value: object, assumed: object) -> bool:
    if isinstance(value, list) and key in _BY_LAYER:
        return all(item == assumed for item in value)
    if isinstance(value, float) and isinstance(assumed, float):
        return math.isclose(value, assumed, rel_tol=1e-6)
    return not value if assumed is None else value == assumed
