"""One table for each family: how its config.json and its tensor names map onto our transformer."""

from collections.abc import Mapping
from dataclasses import replace

from sangam.models.family import QWEN_HARMLESS, USUAL_KEYS, USUAL_TENSORS, Family
from sangam.models.gemma.family import DIFFUSION_GEMMA
from sangam.models.spec import NO_MASK

# Except in Qwen2's kin, `attention_bias` gives all four of attention's projections a bias.
_LLAMA_KEYS = USUAL_KEYS | {"qkv_bias": ("attention_bias",), "output_bias": ("attention_bias",)}
_QWEN2_HARMLESS = (*QWEN_HARMLESS, "attention_bias")  # its q, k and v have a bias whatever this says
_TRAINED = "tiny trained weights match the research code; real weights not run"
_QWEN2 = {"qkv_bias": True}
_QWEN3 = {"qk_norm": True}

LLADA = Family(
    name="LLaDA",
    models=("GSAI-ML/LLaDA-8B-Instruct", "GSAI-ML/LLaDA-8B-Base", "GSAI-ML/LLaDA-1.5"),
    checked=_TRAINED,
    config_keys=USUAL_KEYS
    | {
        "vocab_size": ("embedding_size", "vocab_size"),
        "hidden_size": ("d_model",),
        "mlp_size": ("mlp_hidden_size",),
        "layers": ("n_layers",),
        "heads": ("n_heads",),
        "kv_heads": ("n_kv_heads", "n_heads"),
        "max_positions": ("max_sequence_length",),
        "tied_embeddings": ("weight_tying",),
        "rope_in_float32": ("rope_full_precision",),
    },
    facts={"rope_in_float32": True},
    harmless=(
        *("alibi_bias_max", "attention_layer_norm_with_affine", "flash_attention", "flash_attn_varlen"),
        *("mlp_ratio", "precision", "train_max_sequence_length"),
        # Trainers add transformers' names for what the keys above state.
        *(key for keys in USUAL_KEYS.values() for key in keys),
    ),
    required={
        "block_type": "llama",
        "block_group_size": 1,
        "layer_norm_type": "rms",
        "layer_norm_with_affine": True,
        "bias_for_layer_norm": False,
        "multi_query_attention": False,
        "rope": True,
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
    mask_id=126336,
    mask_token="<|mdm_mask|>",
    end_of_turn_tokens=("<|eot_id|>",),
)

DREAM = Family(
    name="Dream",
    models=(
        "Dream-org/Dream-v0-Instruct-7B",
        "Dream-org/Dream-v0-Base-7B",
        "Dream-org/Dream-Coder-v0-Instruct-7B",
        "apple/DiffuCoder-7B-Instruct",
        "apple/DiffuCoder-7B-cpGRPO",
    ),
    checked=_TRAINED,
    facts=_QWEN2 | {"shifted": True},
    harmless=_QWEN2_HARMLESS,
    mask_id=151666,
    end_of_turn_tokens=("<|im_end|>", "<|dlm_pad|>"),
    trained_length=2048,
)

# Its published config has not been seen, so nothing has a default but what Llama's format implies.
ILLADA = Family(
    name="iLLaDA",
    models=("GSAI-ML/iLLaDA-8B-Instruct", "GSAI-ML/iLLaDA-8B-Base"),
    checked="tiny random weights match Llama under a full mask; its real config, code and weights not seen",
    config_keys=_LLAMA_KEYS,
    harmless=(),
    grows_canvas=True,
    mask_id=5,
    mask_token="<[MASK]>",
    reasoning_parser="think",
    thinks_unasked=True,
)

DLLM_QWEN3 = Family(
    name="dllm Qwen3",
    models=("dllm-hub/Qwen3-0.6B-diffusion-mdlm-v0.1", "dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1"),
    config_keys=_LLAMA_KEYS,
    facts=_QWEN3,
    block_by_name={"mdlm": None, "bd3lm": 32},
    mask_id=151669,
    template_variables={"enable_thinking": False},
)

DLLM_QWEN2 = replace(
    DLLM_QWEN3,
    name="dllm Qwen2.5",
    models=(
        "dllm-hub/Qwen2.5-Coder-0.5B-Instruct-diffusion-mdlm-v0.1",
        "dllm-hub/Qwen2.5-Coder-0.5B-Instruct-diffusion-bd3lm-v0.1",
    ),
    config_keys=USUAL_KEYS,
    facts=_QWEN2,
    harmless=_QWEN2_HARMLESS,
    mask_id=151665,
)

SDAR = Family(
    name="SDAR",
    models=("JetLM/SDAR-1.7B-Chat", "JetLM/SDAR-4B-Chat", "JetLM/SDAR-8B-Chat"),
    config_keys=_LLAMA_KEYS | {"causal_block": ("block_size",)},
    facts=_QWEN3 | {"causal_block": 4},
    harmless=(
        *QWEN_HARMLESS,
        *("debug", "ep_size", "fuse_cross_entropy", "micro_forward", "skip_checkpoint", "use_deepep"),
    ),
    block_pattern=r"(?i)sdar.*-b([1-9][0-9]{0,2})$",
    mask_id=151669,
    mask_token="<|MASK|>",
)

FAST_DLLM = Family(
    name="Fast-dLLM v2",
    models=("Efficient-Large-Model/Fast_dLLM_v2_1.5B", "Efficient-Large-Model/Fast_dLLM_v2_7B"),
    config_keys=USUAL_KEYS | {"causal_block": ("bd_size",)},
    facts=_QWEN2 | {"shifted": True, "causal_block": 32, "sub_block": 8},
    harmless=(*_QWEN2_HARMLESS, "complementary_mask", "conplemenrary_mask", "mask_token"),  # sic
    mask_id=151665,
    mask_token="|<MASK>|",
)

_EXPERT_KEYS = USUAL_KEYS | {
    "experts": ("num_experts", "num_local_experts"),
    "chosen": ("num_experts_per_tok",),
}

SDAR_MOE = replace(
    SDAR,
    name="SDAR MoE",
    models=("JetLM/SDAR-30B-A3B-Chat",),
    config_keys=_EXPERT_KEYS
    | _LLAMA_KEYS
    | {
        "causal_block": ("block_size",),
        "expert_size": ("moe_intermediate_size",),
        "normalized": ("norm_topk_prob",),
    },
)

LLADA_MOE = Family(
    name="LLaDA-MoE",
    models=("inclusionAI/LLaDA-MoE-7B-A1B-Instruct", "inclusionAI/LLaDA-MoE-7B-A1B-Base"),
    config_keys=_EXPERT_KEYS
    | _LLAMA_KEYS
    | {"expert_size": ("expert_intermediate_size", "moe_intermediate_size"), "qk_norm": ("qk_layernorm",)},
    facts=_QWEN3,
    harmless=("dense_intermediate_size",),
    mask_id=156895,
    end_of_turn_tokens=("<|role_end|>", "<|endoftext|>"),
)

LLADA2 = Family(
    name="LLaDA2",
    models=tuple(f"inclusionAI/LLaDA2.{minor}-{size}" for minor in range(3) for size in ("mini", "flash")),
    config_keys=_EXPERT_KEYS
    | {
        "causal_block": ("block_size",),
        "qk_norm": ("use_qk_norm",),
        "expert_size": ("moe_intermediate_size",),
        "shared": ("num_shared_experts",),
        "dense_layers": ("first_k_dense_replace",),
        "groups": ("n_group",),
        "kept_groups": ("topk_group",),
        "scale": ("routed_scaling_factor",),
        "capacity": ("expert_capacity",),
        "delete_token": ("delete_token_id",),
        "split_token": ("split_token_id",),
    },
    facts={
        "causal_block": 32,
        "qk_norm": True,
        "rotary_share": 0.5,
        "sigmoid": True,
        "biased": True,
        "groups": 8,
        "kept_groups": 4,
        "normalized": True,
        "scale": 2.5,
    },
    harmless=(*QWEN_HARMLESS, "router_dtype"),
    required={"norm_topk_prob": True, "use_rmsnorm": True, "using_split_qkv_in_self_attention": False},
    tensors=USUAL_TENSORS
    | {
        "embedding": "model.word_embeddings",
        "qkv": "model.layers.{}.attention.query_key_value",
        "query_norm": "model.layers.{}.attention.query_layernorm",
        "key_norm": "model.layers.{}.attention.key_layernorm",
        "output": "model.layers.{}.attention.dense",
        "shared_gate": "model.layers.{}.mlp.shared_experts.gate_proj",
        "shared_up": "model.layers.{}.mlp.shared_experts.up_proj",
        "shared_down": "model.layers.{}.mlp.shared_experts.down_proj",
    },
    # Not a size or a setting, as in LLaDA2-1B, LLaDA2-1.5B and llada2_1epoch.
    version_pattern=r"(?i)llada[-_. ]?v?2[-_.]?([012])(?!\.?[0-9]|(?!mini|flash)[a-z])",
    mask_id=156895,
    end_of_turn_tokens=LLADA_MOE.end_of_turn_tokens,
)

# Its kept KV is causal token by token. Whether a row predicts itself or the next depends on the pass.
NEMOTRON = Family(
    name="Nemotron-Labs-Diffusion",
    models=tuple(f"nvidia/Nemotron-Labs-Diffusion-{size}" for size in ("3B", "8B", "14B", "8B-Base")),
    config_keys=_LLAMA_KEYS | {"block_length": ("block_size",)},
    facts={"causal_block": 1, "block_length": 32},
    harmless=("dp_varying_mask_ratio",),
    required={"dlm_paradigm": "bidirectional"},
    tensors={part: name.replace("model.", "encoder.") for part, name in USUAL_TENSORS.items()}
    | {"head": "diffusion_head"},
    method="speculate",
    draft_folder="linear_spec_lora",
    scales_queries=True,
    mask_id=100,
    mask_token="<SPECIAL_100>",
    reasoning_parser="think",
    end_of_turn_tokens=("<|im_end|>",),
)

# An ordinary causal model is a block-causal one with blocks of one token and shifted logits.
_CAUSAL = {"shifted": True, "causal_block": 1}

LLAMA = Family(
    name="Llama",
    models=("HuggingFaceTB/SmolLM2-135M-Instruct",),
    checked="the real weights of SmolLM2 match transformers",
    config_keys=_LLAMA_KEYS,
    facts=_CAUSAL | {"rope_theta": 10000},  # Llama 2's config is older than the key
    harmless=("is_llama_config",),
    mask_id=NO_MASK,
    end_of_turn_tokens=(),
)
QWEN2 = Family(
    name="Qwen2",
    models=("Qwen/Qwen2.5-0.5B-Instruct",),
    facts=_QWEN2 | _CAUSAL,
    harmless=_QWEN2_HARMLESS,
    mask_id=NO_MASK,
)
QWEN3 = Family(
    name="Qwen3",
    models=("Qwen/Qwen3-0.6B",),
    config_keys=_LLAMA_KEYS,
    facts=_QWEN3 | _CAUSAL,
    mask_id=NO_MASK,
)

# Keyed by `architectures[0]`, since `model_type` is shared between unlike models.
FAMILIES: Mapping[str, Family] = {
    "LLaDAModelLM": LLADA,
    "ILLaDAForCausalLM": ILLADA,
    "DreamModel": DREAM,
    "A2DQwen3LMHeadModel": DLLM_QWEN3,
    "A2DQwen2LMHeadModel": DLLM_QWEN2,
    "SDARForCausalLM": SDAR,
    "SDARMoeForCausalLM": SDAR_MOE,
    "Fast_dLLM_QwenForCausalLM": FAST_DLLM,
    "LLaDAMoEModel": LLADA_MOE,
    "LLaDAMoEModelLM": LLADA_MOE,
    "LLaDA2MoeModelLM": LLADA2,
    "NemotronLabsDiffusionModel": NEMOTRON,
    "DiffusionGemmaForBlockDiffusion": DIFFUSION_GEMMA,
    "LlamaForCausalLM": LLAMA,
    "Qwen2ForCausalLM": QWEN2,
    "Qwen3ForCausalLM": QWEN3,
}

# Diffusion models that a user may well expect to find above.
UNSUPPORTED: Mapping[str, str] = {
    "ModernBertForMaskedLM": "ModernBERT is an encoder, with other layers than these families have",
}
