"""A pre-norm transformer over the packed rows (tokens) of many requests.

The forward has two parts. The *trunk* runs every row as far as writing the last layer's KV. The *head*
runs the rest of that layer, only for the rows whose logits the sampler needs. With block routing no
row may be left out before a router, so the trunk runs all of the last layer too.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from sangam.kernels.attention.tables import AttentionShape, AttentionWork, PagedKV
from sangam.kernels.backend import Kernels
from sangam.kernels.lora.tables import AdapterTiles
from sangam.models.collectives import RankGroup
from sangam.models.layers import Layer
from sangam.models.linear import head_linear
from sangam.models.lora.layers import AdaptedModel
from sangam.models.lora.stacks import AdapterWeights
from sangam.models.spec import ModelSpec
from sangam.models.weights import Weights
from sangam.models.workspace import Workspace


@dataclass(frozen=True)
class TrunkRows:
    """The trunk's inputs, with an entry for each row."""

    token_index: Tensor  # into the flat token table
    position: Tensor
    kv_row: Tensor  # vLLM's slot mapping: page * page_size + offset, or -1 for padding
    attention: AttentionWork
    adapters: AdapterTiles | None = None  # None if every row is the base model's
    # Only for DiffusionGemma:
    window: tuple[Tensor, AttentionWork] | None = None  # `kv_row` and `attention` for the sliding layers
    is_open: Tensor | None = None  # 1 for a row that is denoised, and 0 for one that is encoded
    signal_row: Tensor | None = None  # one more than `condition` was given for the row, or 0 for no signal


def attention_shapes(spec: ModelSpec) -> list[AttentionShape]:
    """One for each of `spec.kv_groups`."""
    scale = 1.0 if spec.gemma else None
    return [
        AttentionShape(spec.heads, one.kv_heads, one.head_size, scale, one.window or 0)
        for one in spec.kv_groups
    ]


def rope_table(spec: ModelSpec, positions: int) -> Tensor:
    """The cosines, and then the sines, of each position's angles. The kernels know no more of RoPE."""
    rotated, scaling = spec.head_size - spec.unrotated_size, spec.rope_scaling
    spread = spec.head_size if spec.gemma else rotated  # proportional RoPE leaves out the slowest pairs
    frequencies = 1 / spec.rope_theta ** (torch.arange(0, rotated, 2).float() / spread)
    if scaling:
        frequencies *= torch.tensor(scaling.multipliers(spec.rope_theta, rotated))
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat((angles.cos(), angles.sin()), 1) * (scaling.magnitude if scaling else 1)


def query_scales(spec: ModelSpec, positions: int) -> Tensor | None:
    """What the queries at each position are multiplied by, or None if that is always 1."""
    if (scaling := spec.query_scaling) is None or positions <= scaling.period:
        return None
    return 1 + scaling.beta * torch.log1p(torch.arange(positions) // scaling.period)


class Transformer:
    def __init__(
        self,
        weights: Weights,
        kernels: Kernels,
        max_rows: int,
        max_positions: int,
        group: RankGroup | None = None,
        adapters: AdapterWeights | None = None,
    ) -> None:
        """With a `group`, `weights` are one rank's part, and all the ranks must run each forward together."""
        self.group = group
        self.has_vocabulary = group is None or group.rank == 0
        self.spec = spec = weights.spec
        self.kernels = kernels
        self._weights = weights
        self.adapted = AdaptedModel(weights, adapters, max_rows) if adapters else None
        self._head, like = head_linear(weights.head), weights.like
        self._space = Workspace(spec, kernels, max_rows, like, sharded=group is not None)
        self._space.buffers["unpacked"] = weights.unpacked
        self._cos_sin = rope_table(spec, max_positions).to(
            like.device, torch.float32 if spec.rope_in_float32 else like.dtype
        )
        scales = query_scales(spec, max_positions)
        self._query_scales = None if scales is None else scales.to(self._cos_sin)

    @property
    def variants(self) -> list[int]:
        """The number of adapters in each of its forwards. Only steps that use one need the last.

        The plain forward runs just as it would without any adapters, but rounds differently from the other.
        """
        if self.adapted is None:
            return [0]
        return [self.adapted.count] if self.kernels.deterministic else [0, self.adapted.count]

    def trunk(
        self,
        tokens: Tensor,
        rows: TrunkRows,
        kv_groups: Sequence[PagedKV],
        after_kv: Callable[[int], None] | None = None,
    ) -> None:
        """`after_kv` is called with each layer's number once that layer's KV write has been launched."""
        spec, kernels, space, count = self.spec, self.kernels, self._space, len(rows.position)
        [kv] = kv_groups
        hidden, qkv = space.view("hidden", count, spec.hidden_size), space.view("qkv", count, spec.qkv_size)
        if self.has_vocabulary:
            self._look_up(tokens, rows.token_index, hidden)
        if self.group is not None:
            self.group.broadcast(hidden)
        for index, layer in enumerate(self._layers(rows.adapters)):
            layer.qkv.apply(space, hidden, qkv, "store", layer.attention_norm)
            kernels.rope_and_store(
                qkv, rows.position, rows.kv_row, self._cos_sin, kv, index, layer.qk_norm, self._query_scales
            )
            if after_kv is not None:
                after_kv(index)
            if index < spec.layers - 1 or spec.routing_block > 1:
                self._finish_layer(layer, index, hidden, qkv[:, : spec.query_size], rows.attention, kv)

    def head(
        self, trunk_rows: Tensor, attention: AttentionWork, kv: PagedKV, adapters: AdapterTiles | None = None
    ) -> Tensor:
        """The final, normed hidden states of these rows of the latest `trunk` call."""
        spec, space, count = self.spec, self._space, len(trunk_rows)
        hidden = space.view("head_hidden", count, spec.hidden_size)
        self.kernels.gather(space.buffers["hidden"].view(-1, spec.hidden_size), trunk_rows, hidden)
        if spec.routing_block == 1:
            queries = space.view("wide", count, spec.query_size)
            all_queries = space.buffers["qkv"].view(-1, spec.qkv_size)[:, : spec.query_size]
            self.kernels.gather(all_queries, trunk_rows, queries)
            self._finish_layer(self._layers(adapters)[-1], spec.layers - 1, hidden, queries, attention, kv)
        return space.normed(hidden, self._weights.final_norm)

    def logits(self, states: Tensor, adapters: AdapterTiles | None = None) -> Tensor:
        """The logits of at most LOGIT_ROWS states. The next call overwrites the result."""
        out = self._space.view("wide", len(states), self.spec.vocab_size)
        head = self._head if adapters is None else self._adapted_for(adapters).head
        head.apply(self._space, states, out, "store")
        return out

    def condition(self, probabilities: Tensor, signal_rows: Tensor) -> None:
        """Keep each row's expected embedding for its next pass, in a model with self-conditioning.

        `probabilities` have the model's dtype. A signal row is slot * `spec.block_length` + the offset in
        the canvas, or negative for padding. The result of `head` stays valid.
        """
        raise NotImplementedError(f"{self.spec.architecture} has no self-conditioning")

    def _look_up(self, tokens: Tensor, index: Tensor, out: Tensor) -> None:
        embedding, mask_id = self._weights.embedding, max(self.spec.mask_id, 0)
        if isinstance(embedding, Tensor):
            self.kernels.embed(tokens, index, embedding, mask_id, out)
        else:
            ids = tokens[index]
            out.copy_(embedding.read(torch.where(ids < 0, mask_id, ids)))

    def _layers(self, adapters: AdapterTiles | None) -> list[Layer]:
        return self._weights.layers if adapters is None else self._adapted_for(adapters).layers

    def _adapted_for(self, tiles: AdapterTiles) -> AdaptedModel:
        assert self.adapted is not None
        self.adapted.tiles = tiles
        return self.adapted

    def _finish_layer(
        self, layer: Layer, index: int, hidden: Tensor, queries: Tensor, attention: AttentionWork, kv: PagedKV
    ) -> None:
        """Add the layer's attention, and then its MLP, to `hidden`."""
        mixed = self._space.view("mixed", *queries.shape)
        self.kernels.attention(queries, attention, kv, index, mixed)
        with self._adding_to(hidden) as out:
            layer.output.apply(self._space, mixed, out, "add")
        if layer.output_bias is not None:
            hidden.add_(layer.output_bias)
        with self._adding_to(hidden) as out:
            layer.mlp.add_to(out, self._space, hidden, layer.mlp_norm)

    @contextmanager
    def _adding_to(self, hidden: Tensor) -> Iterator[Tensor]:
        """What is added to the tensor that this yields, on any rank, ends up in every rank's `hidden`."""
        if self.group is None:
            yield hidden
        else:
            yield (partial := self._space.view("partial", *hidden.shape).zero_())
            self.group.all_reduce(partial)
            hidden.add_(partial)
