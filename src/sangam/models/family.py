"""What must be known of a family to load it, and the names that most families share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sangam.core.request.decoding import MethodName

# For each fact about a model, the keys of config.json that may state it. The first that is set wins.
# Most facts are fields of `ModelSpec` or `Gating`, and have their names.
USUAL_KEYS = {
    "vocab_size": ("vocab_size",),
    "hidden_size": ("hidden_size",),
    "mlp_size": ("intermediate_size",),
    "layers": ("num_hidden_layers",),
    "heads": ("num_attention_heads",),
    "kv_heads": ("num_key_value_heads", "num_attention_heads"),
    "head_size": ("head_dim",),
    "rotary_share": ("partial_rotary_factor",),
    "norm_eps": ("rms_norm_eps",),
    "rope_theta": ("rope_theta",),
    "max_positions": ("max_position_embeddings",),
    "tied_embeddings": ("tie_word_embeddings",),
}
USUAL_TENSORS = {
    "embedding": "model.embed_tokens",
    "attention_norm": "model.layers.{}.input_layernorm",
    "query": "model.layers.{}.self_attn.q_proj",
    "key": "model.layers.{}.self_attn.k_proj",
    "value": "model.layers.{}.self_attn.v_proj",
    "query_norm": "model.layers.{}.self_attn.q_norm",
    "key_norm": "model.layers.{}.self_attn.k_norm",
    "output": "model.layers.{}.self_attn.o_proj",
    "mlp_norm": "model.layers.{}.post_attention_layernorm",
    "gate": "model.layers.{}.mlp.gate_proj",
    "up": "model.layers.{}.mlp.up_proj",
    "down": "model.layers.{}.mlp.down_proj",
    "scorer": "model.layers.{}.mlp.gate",
    "expert_gate": "model.layers.{}.mlp.experts.{}.gate_proj",
    "expert_up": "model.layers.{}.mlp.experts.{}.up_proj",
    "expert_down": "model.layers.{}.mlp.experts.{}.down_proj",
    "final_norm": "model.norm",
    "head": "lm_head",
}
# Qwen's code uses a window only with `use_sliding_window`, which is refused.
QWEN_HARMLESS = ("sliding_window", "max_window_layers")

# How far a family has been checked.
_RANDOM = "tiny random weights match transformers; real weights not run"


@dataclass(frozen=True, kw_only=True)
class Family:
    """The checkpoints that share an architecture, and what must be known to load them."""

    name: str
    models: tuple[str, ...]  # on the hub
    checked: str = _RANDOM
    config_keys: Mapping[str, tuple[str, ...]] = field(default_factory=USUAL_KEYS.copy)
    facts: Mapping[str, float] = field(default_factory=dict)  # defaults for what config.json leaves out
    # Keys that the family's code ignores or uses only in training, beyond those that `other_keys` lists.
    harmless: tuple[str, ...] = QWEN_HARMLESS
    # The family's own options that we do not implement, with the value that we assume.
    required: Mapping[str, object] = field(default_factory=dict)
    # Our name -> the checkpoint's, without ".weight"; {} is the layer, and then the expert.
    tensors: Mapping[str, str] = field(default_factory=USUAL_TENSORS.copy)
    # Where one architecture was trained in two ways, only a word in the model's name tells which: the
    # size of its causal blocks, or None for full attention. The first is assumed.
    block_by_name: Mapping[str, int | None] = field(default_factory=dict)
    block_pattern: str | None = None  # finds the block size in the name, where config.json has none
    method: MethodName = "unmask"
    # Finds the minor version in the name, where only that tells whether the model edits: from 1 on, it does.
    version_pattern: str | None = None
    draft_folder: str | None = None  # may hold a PEFT adapter for the draft passes of self-speculation
    grows_canvas: bool = False  # the default of the request field `grow_canvas`
    scales_queries: bool = False  # by position, with the `llama_4_scaling_beta` among RoPE's settings
    mask_id: int  # as published; config.json and the tokenizer come first
    mask_token: str = "<|mask|>"  # for a tokenizer that does not say which token is its mask
    end_of_turn_tokens: tuple[str, ...] = ("<|im_end|>", "<|endoftext|>")  # no config need name them
    template_variables: Mapping[str, object] = field(default_factory=dict)
    reasoning_parser: str | None = None  # what --reasoning-parser auto stands for
    thinks_unasked: bool = False  # it writes a thought although its template has no switch for that
    trained_length: int | None = None  # where config.json claims more than the authors support

    @property
    def embedding_and_head(self) -> tuple[str, str]:
        """The names of the two tensors that may be tied."""
        return f"{self.tensors['embedding']}.weight", f"{self.tensors['head']}.weight"
