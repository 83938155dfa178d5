"""DiffusionGemma's forward. A step's rows may be of both modes: encoded causally, or open and denoised."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sangam.kernels.attention.tables import AttentionWork, PagedKV
from sangam.kernels.backend import Kernels
from sangam.kernels.gemma.tables import Branch, NormedCopy
from sangam.kernels.lora.tables import AdapterTiles
from sangam.kernels.rowwise.reference import RMSNorm
from sangam.models.collectives import RankGroup
from sangam.models.gemma.layers import GemmaLayer
from sangam.models.linear import DenseLinear
from sangam.models.sizes import kept_signals
from sangam.models.spec import ModelSpec
from sangam.models.transformer import Transformer, TrunkRows, attention_shapes, rope_table
from sangam.models.weights import Weights


def _rope_specs(spec: ModelSpec) -> list[ModelSpec]:
    """For each KV group, a spec that has its head size and its RoPE."""
    assert spec.gemma is not None
    _, theta, unrotated, scaling = spec.gemma
    sliding = replace(spec, rope_theta=theta, unrotated_size=unrotated, rope_scaling=scaling)
    return [spec, *(replace(sliding, head_size=group.head_size) for group in spec.kv_groups[1:])]


class GemmaTransformer(Transformer):
    """Each layer's last kernel also norms the rows for the next layer, in the format of its weights."""

    def __init__(
        self,
        weights: Weights,
        kernels: Kernels,
        max_rows: int,
        max_positions: int,
        group: RankGroup | None,
        slots: int,
    ) -> None:
        super().__init__(weights, kernels, max_rows, max_positions, group)
        assert weights.gemma is not None and isinstance(weights.embedding, Tensor)
        spec, like = self.spec, weights.like
        self._own, self._embedding = weights.gemma, weights.embedding
        self._attentions = [kernels.attention_for(shape) for shape in attention_shapes(spec)]
        self._ropes = [
            self._cos_sin,
            *(rope_table(one, max_positions).to(like) for one in _rope_specs(spec)[1:]),
        ]
        self._embedding_scale = torch.tensor(spec.hidden_size**0.5).to(like.dtype).item()
        # Row 0 stays zero, for the rows that have no signal. On a CPU, untouched slots take no memory.
        self._signals = like.new_empty(kept_signals(spec, slots), spec.hidden_size)
        self._signals[:1].zero_()

    def trunk(
        self,
        tokens: Tensor,
        rows: TrunkRows,
        kv_groups: Sequence[PagedKV],
        after_kv: Callable[[int], None] | None = None,
    ) -> None:
        spec, kernels, space, count = self.spec, self.kernels, self._space, len(rows.position)
        layers, hidden = self._own.layers, space.view("hidden", count, spec.hidden_size)
        if self.has_vocabulary:
            self._embed(tokens, rows, hidden)
        if self.group is not None:
            self.group.broadcast(hidden)
        for index, layer in enumerate(layers):
            qkv, kv = space.view("qkv", count, layer.qkv.outputs), kv_groups[layer.group]
            kv_row, attention = rows.window if layer.group and rows.window else (rows.kv_row, rows.attention)
            if index:
                layer.qkv.apply_staged(space, qkv, "store")
            else:
                layer.qkv.apply(
                    space, hidden, qkv, "store", RMSNorm(layer.gains["attention_norm"], spec.norm_eps)
                )
            kernels.norm_heads_and_store(
                qkv, spec.heads, rows.position, kv_row, self._ropes[layer.group], kv, layer.pool_layer,
                layer.qk_norm,
            )  # fmt: skip
            if after_kv is not None:
                after_kv(index)
            if index < spec.layers - 1:
                following = layers[index + 1]
                normed = NormedCopy(following.gains["attention_norm"], following.qkv.staged(space, count))
                self._attend(layer, qkv[:, : layer.query_size], attention, kv)
                self._add_branches(layer, hidden, rows.is_open, normed)

    def head(
        self, trunk_rows: Tensor, attention: AttentionWork, kv: PagedKV, adapters: AdapterTiles | None = None
    ) -> Tensor:
        """Only open rows have logits."""
        space, count, width = self._space, len(trunk_rows), self.spec.hidden_size
        layer, most = self._own.layers[-1], len(space.row_scales)
        hidden, queries = space.view("head_hidden", count, width), space.view("wide", count, layer.query_size)
        self.kernels.gather(space.view("hidden", most, width), trunk_rows, hidden)
        self.kernels.gather(
            space.view("qkv", most, layer.qkv.outputs)[:, : layer.query_size], trunk_rows, queries
        )
        self._attend(layer, queries, attention, kv)
        states = space.view("normed", count, width)
        self._add_branches(layer, hidden, None, NormedCopy(self._weights.final_norm.weight, states))
        return states

    def condition(self, probabilities: Tensor, signal_rows: Tensor) -> None:
        soft = self._space.view("expert_inputs", len(probabilities), self.spec.hidden_size)
        DenseLinear(self._embedding[: probabilities.shape[1]].T, None).apply(
            self._space, probabilities, soft, "store"
        )
        self.kernels.scatter(soft, signal_rows, self._signals[1:])

    def _embed(self, tokens: Tensor, rows: TrunkRows, hidden: Tensor) -> None:
        assert rows.is_open is not None and rows.signal_row is not None
        kernels, eps, scale = self.kernels, self.spec.norm_eps, self._embedding_scale
        signal, term = self._pair("expert_inputs", hidden)
        kernels.embed(tokens, rows.token_index, self._embedding, 0, hidden)
        kernels.gather(self._signals, rows.signal_row, signal)
        # The signal should be scaled as an embedding is. Under its norm, that comes to a smaller epsilon.
        norm = RMSNorm(self._own.signal_gain, eps / scale**2)
        self._own.signal_mlp.apply(self._space, signal, term, "store", norm)
        kernels.add_signal(hidden, scale, term, rows.is_open, eps)

    def _attend(self, layer: GemmaLayer, queries: Tensor, attention: AttentionWork, kv: PagedKV) -> None:
        """Leaves the projected result at the start of the buffer "branches"."""
        mixed = self._space.view("mixed", *queries.shape)
        self._attentions[layer.group].run(queries, attention, kv, layer.pool_layer, mixed)
        out = self._space.view("branches", len(queries), self.spec.hidden_size)
        layer.output.apply(self._space, mixed, out, "store")
        if self.group is not None:
            self.group.all_reduce(out)

    def _add_branches(
        self, layer: GemmaLayer, hidden: Tensor, is_open: Tensor | None, then: NormedCopy
    ) -> None:
        """Add what `_attend` left to `hidden`, and then both MLPs."""
        space, gains, eps, (count, width) = self._space, layer.gains, self.spec.norm_eps, hidden.shape
        first, second = self._pair("branches", hidden)
        room, for_router = self._pair("expert_inputs", hidden)
        for_experts = layer.mixture.staged(space, room)
        self.kernels.add_attention(
            hidden,
            Branch(first, gains["after_attention"]),
            NormedCopy(gains["mlp_norm"], layer.mlp.gate_up.staged(space, count)),
            NormedCopy(gains["expert_norm"], for_experts),
            NormedCopy(layer.router_gain, for_router),
            eps,
        )
        gated = space.view("mixed", count, layer.mlp.width)
        layer.mlp.gate_up.apply_staged(space, gated, layer.mlp.activation)
        layer.mlp.down.apply(space, gated, first, "store")
        layer.mixture.apply(space, for_experts, for_router, second, "store")
        if self.group is not None:
            self.group.all_reduce(space.view("branches", 2 * count, width))
        dense, experts = Branch(first, gains["after_mlp"]), Branch(second, gains["after_experts"])
        self.kernels.add_mlps(hidden, dense, experts, gains["after_both"], layer.scalars, is_open, then, eps)

    def _pair(self, buffer: str, like: Tensor) -> tuple[Tensor, ...]:
        return self._space.view(buffer, 2 * len(like), like.shape[1]).chunk(2)
