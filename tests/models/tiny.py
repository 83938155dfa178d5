"""Tiny random checkpoints in each family's published layout, written without Sangam's tables.

`write_tiny(tmp_path, "sdar")` gives a folder to serve. Each is a `transformers` backbone under other names.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

WORDS = Path(__file__).parents[1] / "data" / "oracle" / "tiny-dream"  # lends its 480 ordinary tokens
FIRST_ADDED = 480
SIZES = {
    "vocab_size": 496,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
}
QWEN_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
LLADA_TOKENS = ("<|endoftext|>", "<|startoftext|>", "<|mdm_mask|>")
LLADA_CHAT_TOKENS = (*LLADA_TOKENS, "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
ROLE_TOKENS = ("<|endoftext|>", "<role>", "</role>", "<|mask|>", "<|role_end|>")
ROLE_CHAT = (
    "<role>SYSTEM</role>detailed thinking off<|role_end|>{% for turn in messages %}"
    "<role>{{ 'HUMAN' if turn.role == 'user' else turn.role | upper }}</role>{{ turn.content }}<|role_end|>"
    "{% endfor %}<role>ASSISTANT</role>"
)
QWEN_CHAT = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
LLADA_CHAT = (
    "<|startoftext|>{% for turn in messages %}<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n"
    "{{ turn.content }}<|eot_id|>{% endfor %}<|start_header_id|>assistant<|end_header_id|>\n\n"
)


def as_llada(config, tensors):
    keys = {
        "hidden_size": "d_model",
        "intermediate_size": "mlp_hidden_size",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "num_key_value_heads": "n_kv_heads",
        "max_position_embeddings": "max_sequence_length",
        "tie_word_embeddings": "weight_tying",
    }
    names = {
        "model.embed_tokens": "model.transformer.wte",
        "model.layers": "model.transformer.blocks",
        "model.norm": "model.transformer.ln_f",
        "lm_head": "model.transformer.ff_out",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ff_norm",
        "self_attn.o_proj": "attn_out",
        "self_attn.": "",
        "mlp.gate_proj": "ff_proj",
        "mlp.up_proj": "up_proj",
        "mlp.down_proj": "ff_out",
    }
    return {keys.get(key, key): value for key, value in config.items()}, renamed(tensors, names)


def as_llada_moe(config, tensors):
    dropped = ("intermediate_size", "moe_intermediate_size")
    return {key: value for key, value in config.items() if key not in dropped} | {
        "dense_intermediate_size": config["intermediate_size"],
        "expert_intermediate_size": config["moe_intermediate_size"],
        "moe_layer_freq": [1] * config["num_hidden_layers"],
        "norm_topk_prob": None,
        "qk_layernorm": True,
    }, tensors


def as_llada2(config, tensors):
    for index in range(config["num_hidden_layers"]):
        parts = [tensors.pop(f"model.layers.{index}.self_attn.{part}_proj.weight") for part in "qkv"]
        tensors[f"model.layers.{index}.attention.query_key_value.weight"] = torch.cat(parts)
    keys = {"n_routed_experts": "num_experts", "n_shared_experts": "num_shared_experts"}
    names = {
        "embed_tokens": "word_embeddings",
        "self_attn.q_norm": "attention.query_layernorm",
        "self_attn.k_norm": "attention.key_layernorm",
        "self_attn.o_proj": "attention.dense",
        "e_score_correction_bias": "expert_bias",
    }
    del config["use_qk_norm"]  # the published config leaves it to its default
    return {keys.get(key, key): value for key, value in config.items()}, renamed(tensors, names)


def renamed(tensors, names):
    for old, new in names.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


@dataclass(frozen=True)
class Tiny:
    architecture: str
    backbone: str  # its `model_type` in transformers
    tokens: tuple[str, ...]  # added after the ordinary ones
    options: dict = field(default_factory=dict)  # of the backbone, beyond SIZES
    config: dict = field(default_factory=dict)  # what the published config.json adds
    named: dict = field(default_factory=dict)  # in tokenizer_config.json
    chat: str | None = QWEN_CHAT
    tokenizer_json: bool = True
    publish: Callable = lambda config, tensors: (config, tensors)


MASKED = (*QWEN_TOKENS, "<|mask|>")
NAMED_MASK = {"mask_token": "<|mask|>"}
TIED = {"tie_word_embeddings": True}
WIDE_HEADS = {"head_dim": 64}
# Their original length is so short that the scaling shows in a short prompt.
YARN_ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE = YARN_ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SOFTMAX_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "norm_topk_prob": False,
}
GROUPED_EXPERTS = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "head_dim": 64,
    "partial_rotary_factor": 0.5,
    "use_qk_norm": True,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 48,
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
TINY = {
    "llada": Tiny(
        "LLaDAModelLM", "llama", LLADA_CHAT_TOKENS, {"rope_theta": 5e5, "rms_norm_eps": 1e-5},
        {"mask_token_id": 482}, chat=LLADA_CHAT, publish=as_llada,
    ),
    "llada-base": Tiny(
        "LLaDAModelLM", "llama", LLADA_TOKENS, config={"mask_token_id": 482},
        chat=LLADA_CHAT, publish=as_llada,
    ),
    "illada": Tiny("ILLaDAForCausalLM", "llama", (*QWEN_TOKENS, "<[MASK]>"), TIED),
    "dream": Tiny("DreamModel", "qwen2", MASKED, config={"mask_token_id": 483}, tokenizer_json=False),
    "diffucoder": Tiny(
        "DreamModel", "qwen2", (*MASKED, "<|dlm_pad|>"), config={"mask_token_id": 483},
        named={"pad_token": "<|dlm_pad|>"}, chat=None, tokenizer_json=False,
    ),
    "qwen3-mdlm": Tiny("A2DQwen3LMHeadModel", "qwen3", MASKED, WIDE_HEADS | TIED, named=NAMED_MASK),
    "qwen3-bd3lm": Tiny("A2DQwen3LMHeadModel", "qwen3", MASKED, WIDE_HEADS | TIED, named=NAMED_MASK),
    "qwen2-mdlm": Tiny("A2DQwen2LMHeadModel", "qwen2", MASKED, TIED, named=NAMED_MASK),
    "qwen2-bd3lm": Tiny("A2DQwen2LMHeadModel", "qwen2", MASKED, TIED, named=NAMED_MASK),
    "sdar": Tiny(
        "SDARForCausalLM", "qwen3", (*QWEN_TOKENS, "<|MASK|>"), WIDE_HEADS,
        named={"mask_token": "<|MASK|>"}, tokenizer_json=False,
    ),
    "sdar-moe": Tiny(
        "SDARMoeForCausalLM", "qwen3_moe", (*QWEN_TOKENS, "<|MASK|>"),
        WIDE_HEADS | SOFTMAX_EXPERTS | {"norm_topk_prob": True}, named={"mask_token": "<|MASK|>"},
    ),
    "fast-dllm": Tiny(
        "Fast_dLLM_QwenForCausalLM", "qwen2", (*QWEN_TOKENS, "|<MASK>|"), config={"bd_size": 32}
    ),
    "llada-moe": Tiny(
        "LLaDAMoEModel", "qwen3_moe", ROLE_TOKENS, SOFTMAX_EXPERTS, chat=ROLE_CHAT, publish=as_llada_moe
    ),
    "llada2": Tiny(
        "LLaDA2MoeModelLM", "glm4_moe", ROLE_TOKENS, GROUPED_EXPERTS, {"eos_token_id": None}, NAMED_MASK,
        chat=ROLE_CHAT, publish=as_llada2,
    ),
    "llama": Tiny("LlamaForCausalLM", "llama", QWEN_TOKENS, config={"eos_token_id": 482}),
    "qwen2": Tiny("Qwen2ForCausalLM", "qwen2", QWEN_TOKENS),
    "qwen3": Tiny("Qwen3ForCausalLM", "qwen3", QWEN_TOKENS, WIDE_HEADS),
}  # fmt: skip


def backbone_tensors(name, seed=0):
    """In bfloat16. The head is large, so that confidences range from near 0 to near 1."""
    tiny, generator = TINY[name], torch.Generator().manual_seed(seed)
    config = SIZES | tiny.options
    hidden, head = config["hidden_size"], config.get("head_dim", 32)
    tensors = {}

    def draw(name, *shape, mean=0.0, spread=0.3):
        tensors[name] = (mean + spread * torch.randn(shape, generator=generator)).bfloat16()

    def linear(name, rows, columns, gain=1):
        draw(f"{name}.weight", rows, columns, spread=gain * columns**-0.5)

    def mlp(name, width):
        linear(f"{name}.gate_proj", width, hidden)
        linear(f"{name}.up_proj", width, hidden)
        linear(f"{name}.down_proj", hidden, width, gain=2)

    linear("model.embed_tokens", config["vocab_size"], hidden, gain=3)
    draw("model.norm.weight", hidden, mean=1)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden, gain=6)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            draw(f"{layer}.{norm}.weight", hidden, mean=1)
        for part in "qkv":
            rows = head * config["num_attention_heads" if part == "q" else "num_key_value_heads"]
            linear(f"{layer}.self_attn.{part}_proj", rows, hidden, gain=1.5)
            if tiny.backbone == "qwen2":
                draw(f"{layer}.self_attn.{part}_proj.bias", rows)
            elif tiny.backbone != "llama" and part != "v":
                draw(f"{layer}.self_attn.{part}_norm.weight", head, mean=1.5)
        linear(f"{layer}.self_attn.o_proj", hidden, head * config["num_attention_heads"])
        experts = config.get("num_experts") or config.get("n_routed_experts")
        if not experts or index < config.get("first_k_dense_replace", 0):
            mlp(f"{layer}.mlp", config["intermediate_size"])
            continue
        linear(f"{layer}.mlp.gate", experts, hidden)
        for expert in range(experts):
            mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])
        if tiny.backbone == "glm4_moe":
            draw(f"{layer}.mlp.gate.e_score_correction_bias", experts, spread=0.1)
            mlp(f"{layer}.mlp.shared_experts", config["moe_intermediate_size"])
    return tensors


def write_tiny(parent, name, seed=0, **config_changes):
    """The folder is `parent / name`, since mdlm and bd3lm differ only by name."""
    tiny, folder = TINY[name], parent / name
    folder.mkdir(parents=True)
    config, tensors = tiny.publish(SIZES | tiny.options, backbone_tensors(name, seed))
    config |= {"architectures": [tiny.architecture], "eos_token_id": FIRST_ADDED} | tiny.config
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    _write_tokenizer(folder, tiny)
    return folder


def _write_tokenizer(folder, tiny):
    added = {
        FIRST_ADDED + index: {"content": token, "special": "MASK" not in token, "normalized": False}
        for index, token in enumerate(tiny.tokens)
    }
    config = {"added_tokens_decoder": added, "eos_token": tiny.tokens[0], "pad_token": tiny.tokens[0]}
    if tiny.backbone == "qwen3":
        (folder / "chat_template.jinja").write_text(tiny.chat + "\n")
    elif tiny.chat:
        config["chat_template"] = tiny.chat + "\n"  # Jinja drops one final newline
    (folder / "tokenizer_config.json").write_text(json.dumps(config | tiny.named))
    if not tiny.tokenizer_json:
        for file in ("vocab.json", "merges.txt"):
            shutil.copyfile(WORDS / file, folder / file)
        return
    tokenizer = Tokenizer(models.BPE.from_file(str(WORDS / "vocab.json"), str(WORDS / "merges.txt")))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(**entry) for entry in added.values()])
    tokenizer.save(str(folder / "tokenizer.json"))
