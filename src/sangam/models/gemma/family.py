"""DiffusionGemma's entry in `families`: the names of its config's keys and of its tensors."""

from sangam.models.family import USUAL_KEYS, USUAL_TENSORS, Family
from sangam.models.spec import NO_MASK

_LAYER = "model.decoder.layers.{}."

DIFFUSION_GEMMA = Family(
    name="DiffusionGemma",
    models=("google/diffusiongemma-26B-A4B-it",),
    # These are keys of `text_config`. `models/gemma/config.py` reads what differs between its layers.
    config_keys={
        fact: keys
        for fact, keys in USUAL_KEYS.items()
        if fact not in ("rotary_share", "rope_theta", "tied_embeddings")
    }
    | {
        "experts": ("num_experts",),
        "chosen": ("top_k_experts",),
        "expert_size": ("moe_intermediate_size",),
        "block_length": ("canvas_length",),
        "by_layer": (
            *("text_config", "layer_types", "sliding_window", "final_logit_softcapping"),
            *("per_layer_config", "global_head_dim", "num_global_key_value_heads"),
        ),
    },
    facts={
        "causal_block": 1,
        "block_length": 256,
        "qk_norm": True,
        "rescaled": True,
        "rope_theta": 1e6,
        "tied_embeddings": True,
    },
    harmless=(
        *("vision_config", "vision_soft_tokens_per_image", "vocab_size_per_layer_input"),
        *("rope_theta", "partial_rotary_factor"),  # each kind of layer has its own
    ),
    required={
        "tie_word_embeddings": True,  # without it the encoder has weights of its own
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_act": "gelu_pytorch_tanh",
        "use_bidirectional_attention": "vision",
        # Gemma 4's options.
        "enable_moe_block": True,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
    },
    tensors={part: name.replace("model.", "model.decoder.") for part, name in USUAL_TENSORS.items()}
    | {
        "after_attention": _LAYER + "post_attention_layernorm",
        "mlp_norm": _LAYER + "pre_feedforward_layernorm",
        "after_mlp": _LAYER + "post_feedforward_layernorm_1",
        "expert_norm": _LAYER + "pre_feedforward_layernorm_2",
        "after_experts": _LAYER + "post_feedforward_layernorm_2",
        "after_both": _LAYER + "post_feedforward_layernorm",
        "router": _LAYER + "router",
        "scorer": _LAYER + "router.proj",
        "signal_norm": "model.decoder.self_conditioning.pre_norm",
    }
    | {f"expert_{part}": _LAYER + f"experts.{{}}.{part}_proj" for part in ("gate", "up", "down")}
    | {f"signal_{part}": f"model.decoder.self_conditioning.{part}_proj" for part in ("gate", "up", "down")},
    method="denoise",
    mask_id=NO_MASK,
    reasoning_parser="gemma4",
    end_of_turn_tokens=("<turn|>", "<|tool_response>"),
)
