"""The shape and the conventions of a model, whatever its family."""

from dataclasses import dataclass, field
from typing import NamedTuple

from sangam.core.request.decoding import MethodName
from sangam.kernels.experts.gating import Gating
from sangam.kernels.matmul.epilogue import Activation
from sangam.models.quantization.config import QuantizationConfig
from sangam.models.rope import QueryScaling, RopeScaling

NO_MASK = -1  # the `mask_id` of an ordinary causal model, which never runs a masked row


@dataclass(frozen=True)
class KVGroup:
    """Layers whose KV has one shape and one lifetime. They share a pool, in the order of `layers`."""

    layers: tuple[int, ...]
    kv_heads: int
    head_size: int
    window: int | None = None  # a causal row sees this many keys, its own included; None is all of them

    @property
    def token_size(self) -> int:
        """The number of values that the pool holds for one token."""
        return 2 * len(self.layers) * self.kv_heads * self.head_size

    def pool_shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        return len(self.layers), 2, pages, self.kv_heads, page_size, self.head_size


class GemmaSpec(NamedTuple):
    """What only DiffusionGemma has. The RoPE in its `ModelSpec` is that of its full layers."""

    conditioning_size: int  # the width of self-conditioning's MLP, which is never sharded
    sliding_theta: float
    sliding_unrotated_size: int
    sliding_scaling: RopeScaling | None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    architecture: str  # the key of its family
    vocab_size: int  # rows of the embedding; the tokenizer may have fewer tokens
    hidden_size: int
    mlp_size: int  # of the layers without experts; 0 if there are none
    activation: Activation = "silu"  # of every gated MLP
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    sliding: KVGroup | None = None  # layers with a window; the two sizes above are then those of the others
    norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None = None
    query_scaling: QueryScaling | None = None
    rope_in_float32: bool = False
    unrotated_size: int = 0  # how many of each head's last dimensions RoPE does not rotate
    qkv_bias: bool = False
    output_bias: bool = False  # of attention's output projection
    qk_norm: bool = False  # an RMSNorm of each query and key head, before RoPE
    tied_embeddings: bool = False
    shifted: bool = False  # position i is predicted by output row i - 1
    mask_id: int
    eos_ids: tuple[int, ...]  # those that config.json declares; the tokenizer knows more
    max_positions: int
    # Block-causal attention: a position sees its own block, counted from position 0, and all earlier ones.
    causal_block: int | None = None  # None is full attention
    sub_block: int | None = None  # a block's parts of this size are finished from left to right
    # How it is decoded, unless a request says otherwise. A name may tell this, so no fingerprint has it.
    method: MethodName = field(default="unmask", repr=False)
    block_length: int | None = None  # where blocks are not those of `causal_block`, but begin anywhere
    edit_tokens: tuple[int, int] | None = None  # LLaDA2.2's DELETE and SPLIT
    logit_cap: float = 0.0  # the sampler takes cap * tanh(logit / cap); 0 is no cap
    gating: Gating | None = None  # None is a model without experts
    expert_size: int = 0
    expert_layers: int = 0  # how many of the last layers have experts in place of a dense MLP
    gemma: GemmaSpec | None = None  # its layers have both a dense MLP and experts
    quantization: QuantizationConfig | None = None  # how the checkpoint stores its matrices

    @property
    def kv_groups(self) -> tuple[KVGroup, ...]:
        """The layers that see every key, the last layer among them, and then any that have a window."""
        windowed = self.sliding.layers if self.sliding else ()
        layers = tuple(layer for layer in range(self.layers) if layer not in windowed)
        full = KVGroup(layers, self.kv_heads, self.head_size)
        return (full, self.sliding) if self.sliding else (full,)

    @property
    def routing_block(self) -> int:
        """So many aligned rows choose their experts together, and so must run together."""
        return self.gating.block if self.gating else 1

    @property
    def query_size(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_size(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def qkv_size(self) -> int:
        return self.query_size + 2 * self.kv_size

    @property
    def projection_parameters(self) -> int:
        """The number of parameters in the layers' matrices."""
        return self._projection_parameters(self.gating.all_experts if self.gating else 0)

    @property
    def active_projection_parameters(self) -> int:
        """The same, counting only the experts that one token uses."""
        return self._projection_parameters(self.gating.per_row if self.gating else 0)

    def _projection_parameters(self, experts: int) -> int:
        attention = sum(
            2 * len(group.layers) * (self.heads + group.kv_heads) * group.head_size
            for group in self.kv_groups
        )
        dense = (self.layers - self.expert_layers) * 3 * self.mlp_size
        if self.gemma:  # whose full layers have no matrix for their values
            attention -= len(self.kv_groups[0].layers) * self.kv_size
            dense = 3 * (self.layers * self.mlp_size + self.gemma.conditioning_size)
        scorer = self.gating.experts if self.gating else 0
        return self.hidden_size * (
            attention + dense + self.expert_layers * (scorer + experts * 3 * self.expert_size)
        )

    @property
    def parameters(self) -> int:
        norms = (8 * self.layers + 2 if self.gemma else 2 * self.layers + 1) * self.hidden_size
        norms += sum(2 * len(group.layers) * group.head_size for group in self.kv_groups) * self.qk_norm
        norms += 2 * self.layers if self.gemma else 0  # the scalars of its two modes
        biases = self.layers * (self.qkv_size * self.qkv_bias + self.hidden_size * self.output_bias)
        biases += self.expert_layers * self.gating.experts if self.gating and self.gating.biased else 0
        biases += self.expert_layers * self.gating.experts if self.gating and self.gating.rescaled else 0
        embeddings = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        return self.projection_parameters + norms + biases + embeddings
