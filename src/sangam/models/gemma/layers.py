"""The weights of DiffusionGemma's layers, and of its self-conditioning."""

from torch import Tensor

from sangam.kernels.rowwise.reference import RMSNorm
from sangam.models.formats import UNQUANTIZED, WeightFormats
from sangam.models.gemma.family import DIFFUSION_GEMMA
from sangam.models.layers import DenseMLP, ExpertMLP, Targets, mlp_names
from sangam.models.linear import Linear
from sangam.models.spec import ModelSpec

_TENSORS = DIFFUSION_GEMMA.tensors
_NORMS = (
    *("attention_norm", "after_attention", "mlp_norm", "after_mlp"),
    *("expert_norm", "after_experts", "after_both"),
)


class GemmaLayer:
    """Attention, and then a dense MLP beside a mixture of experts. Each has a norm before and after it."""

    def __init__(self, spec: ModelSpec, index: int, formats: WeightFormats, like: Tensor) -> None:
        assert spec.gating is not None
        self._index, hidden = index, spec.hidden_size
        self.group = int(index not in spec.kv_groups[0].layers)  # its place in `kv_groups`
        group = spec.kv_groups[self.group]
        self.pool_layer = group.layers.index(index)
        self.query_size = queries = spec.heads * group.head_size
        keys = queries + group.kv_heads * group.head_size
        self._qkv_rows = {"query": slice(queries), "key": slice(queries, keys)}
        if group.window:  # a full layer makes its values from the product that gives its keys
            self._qkv_rows["value"] = slice(keys, None)
        outputs = 2 * keys - queries if group.window else keys
        self.qkv = formats.linear([self._name(part) for part in self._qkv_rows], (outputs, hidden), like)
        self.qk_norm = RMSNorm(like.new_empty(2, group.head_size), spec.norm_eps)
        self.output = formats.linear([self._name("output")], (hidden, queries), like)
        names = mlp_names(_TENSORS, "", index)
        self.mlp = DenseMLP(names, hidden, spec.mlp_size, formats, like, spec.activation)
        self.mixture = ExpertMLP(spec, spec.gating, index, formats, like)
        self.gains = {name: like.new_empty(hidden) for name in _NORMS}
        self.router_gain = like.new_empty(hidden)
        self.scalars = like.new_empty(2)  # of encoded rows, and of open ones

    def targets(self) -> Targets:
        name, index, factors = self._name, self._index, self.mixture.experts.factors
        assert factors is not None
        yield from ((name(part), gain) for part, gain in self.gains.items())
        yield from ((name(part), self.qkv.target(rows)) for part, rows in self._qkv_rows.items())
        yield name("query_norm"), self.qk_norm.weight[0]
        yield name("key_norm"), self.qk_norm.weight[1]
        yield name("output"), self.output.target()
        yield name("router", "scale"), self.router_gain
        yield name("router", "per_expert_scale"), factors
        yield f"model.encoder.language_model.layers.{index}.layer_scalar", self.scalars[:1]
        yield f"model.decoder.layers.{index}.layer_scalar", self.scalars[1:]
        yield from self.mlp.targets()
        yield from self.mixture.targets()

    def _name(self, part: str, kind: str = "weight") -> str:
        return f"{_TENSORS[part].format(self._index)}.{kind}"


class GemmaWeights:
    """All but the embedding and the final norm. Self-conditioning is on the rank that has the embedding."""

    def __init__(self, spec: ModelSpec, formats: WeightFormats, like: Tensor) -> None:
        assert spec.gemma is not None
        self.layers = [GemmaLayer(spec, index, formats, like) for index in range(spec.layers)]
        self._conditions = bool(spec.vocab_size)
        hidden, width = spec.hidden_size, spec.gemma.conditioning_size * self._conditions
        self.signal_gain = like.new_empty(hidden)
        names = mlp_names(_TENSORS, "signal_", 0)
        self.signal_mlp = DenseMLP(names, hidden, width, UNQUANTIZED, like, spec.activation)

    def targets(self) -> Targets:
        if self._conditions:
            yield f"{_TENSORS['signal_norm']}.weight", self.signal_gain
            yield from self.signal_mlp.targets()
        for layer in self.layers:
            yield from layer.targets()

    def linears(self) -> list[Linear]:
        return [one for it in self.layers for one in (it.qkv, it.output, it.mlp.gate_up, it.mlp.down)]
