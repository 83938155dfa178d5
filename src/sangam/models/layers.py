"""The weights of one transformer layer, and the two kinds of MLP: dense, and a mixture of experts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from sangam.kernels.experts.gating import Gating
from sangam.kernels.experts.tables import Experts, expert_of, outputs_of
from sangam.kernels.fp8 import FP8, FP8Matrix
from sangam.kernels.matmul.epilogue import Activation
from sangam.kernels.rowwise.reference import RMSNorm
from sangam.models.families import FAMILIES
from sangam.models.formats import WeightFormats
from sangam.models.linear import Linear, LoadTarget
from sangam.models.spec import ModelSpec
from sangam.models.workspace import Workspace

Targets = Iterator[tuple[str, LoadTarget]]  # each with its name in the checkpoint
_GATE_UP_ROWS = slice(0, None, 2), slice(1, None, 2)  # as `activate` reads them


def mlp_names(names: Mapping[str, str], kind: str, layer: int, expert: int = 0) -> list[str]:
    """The checkpoint's names for an MLP's gate, up and down matrices."""
    return [f"{names[kind + part].format(layer, expert)}.weight" for part in ("gate", "up", "down")]


class DenseMLP:
    def __init__(
        self,
        names: list[str],
        hidden: int,
        width: int,
        formats: WeightFormats,
        like: Tensor,
        activation: Activation,
    ) -> None:
        self._names, self.width, self.activation = names, width, activation
        self.gate_up = formats.linear(names[:2], (2 * width, hidden), like, gated=True)
        self.down = formats.linear(names[2:], (hidden, width), like)

    def add_to(self, out: Tensor, space: Workspace, hidden: Tensor, norm: RMSNorm | None) -> None:
        self.apply(space, hidden, out, "add", norm)

    def apply(
        self,
        space: Workspace,
        x: Tensor,
        out: Tensor,
        epilogue: Literal["store", "add"],
        norm: RMSNorm | None = None,
    ) -> None:
        gated = space.view("mixed", len(x), self.width)
        self.gate_up.apply(space, x, gated, self.activation, norm)
        self.down.apply(space, gated, out, epilogue)

    def targets(self) -> Targets:
        return zip(self._names, [*map(self.gate_up.target, _GATE_UP_ROWS), self.down.target()], strict=True)


class ExpertMLP:
    """Its matrices are stacked for grouped products, a shared expert's last unless its format differs."""

    def __init__(
        self, spec: ModelSpec, gating: Gating, layer: int, formats: WeightFormats, like: Tensor
    ) -> None:
        tensors, hidden, width = FAMILIES[spec.architecture].tensors, spec.hidden_size, spec.expert_size
        self.width, self._scorer = width, tensors["scorer"].format(layer)
        self._names = names = [mlp_names(tensors, "expert_", layer, one) for one in range(gating.experts)]
        self.shared: DenseMLP | None = None
        if gating.shared:
            shared = mlp_names(tensors, "shared_", layer)
            if all(
                formats.scheme([shared[part], names[0][part]]) or not formats.scheme([names[0][part]])
                for part in (slice(2), slice(2, 3))
            ):
                names.append(shared)
            else:
                # FP8 inputs would be written over the normed rows that they are made from.
                self.shared = DenseMLP(
                    shared, hidden, width, replace(formats, w8a8=False), like, spec.activation
                )
                gating = replace(gating, shared=0)
        self.experts = Experts(
            gating,
            scorer=like.new_empty(gating.experts, hidden),
            bias=like.new_empty(gating.experts, dtype=torch.float32) if gating.biased else None,
            gate_up=formats.stack([one[:2] for one in names], (2 * width, hidden), like),
            down=formats.stack([one[2:] for one in names], (hidden, width), like),
            activation=spec.activation,
            factors=like.new_empty(gating.experts, dtype=torch.float32) if gating.rescaled else None,
        )

    def add_to(self, out: Tensor, space: Workspace, hidden: Tensor, norm: RMSNorm) -> None:
        normed = space.normed(hidden, norm)
        self.apply(space, normed, normed, out, "add")

    def staged(self, space: Workspace, room: Tensor) -> Tensor | FP8Matrix:
        """`room`, in the form in which the experts read their inputs."""
        if not isinstance(self.experts.gate_up, FP8Matrix):
            return room
        assert space.expert_scratch is not None
        values = room.view(FP8).as_strided(room.shape, room.stride())
        return FP8Matrix(values, space.expert_scratch.scales[: len(room)])

    def apply(
        self,
        space: Workspace,
        x: Tensor | FP8Matrix,
        scored: Tensor,
        out: Tensor,
        epilogue: Literal["store", "add"],
    ) -> None:
        """The router reads `scored`, and the experts `x`. Neither may be in the buffers "mixed" or "wide"."""
        assert space.expert_scratch is not None
        pairs = len(out) * self.experts.gating.per_row
        gated, products = space.view("mixed", pairs, self.width), space.view("wide", pairs, out.shape[1])
        space.kernels.mix_experts(
            x, scored, self.experts, space.expert_scratch, gated, products, out, epilogue
        )
        if self.shared is not None:
            assert isinstance(x, Tensor)
            self.shared.add_to(out, space, x, None)

    def targets(self) -> Targets:
        experts = self.experts
        yield f"{self._scorer}.weight", experts.scorer
        if experts.bias is not None:
            yield f"{self._scorer}.expert_bias", experts.bias
        for expert, names in enumerate(self._names):
            gate, up = (outputs_of(expert_of(experts.gate_up, expert), rows) for rows in _GATE_UP_ROWS)
            yield from zip(names, (gate, up, expert_of(experts.down, expert)), strict=True)
        if self.shared is not None:
            yield from self.shared.targets()


class Layer:
    def __init__(self, spec: ModelSpec, index: int, formats: WeightFormats, like: Tensor) -> None:
        self._tensors, self._index = FAMILIES[spec.architecture].tensors, index
        hidden, queries, kv = spec.hidden_size, spec.query_size, spec.kv_size
        apart = {"query": slice(queries), "key": slice(queries, -kv), "value": slice(-kv, None)}
        self._qkv_rows = {"qkv": slice(None)} if "qkv" in self._tensors else apart
        self.attention_norm = RMSNorm(like.new_empty(hidden), spec.norm_eps)
        qkv_names = [self._name(part) for part in self._qkv_rows]
        self.qkv = formats.linear(qkv_names, (spec.qkv_size, hidden), like, spec.qkv_bias)
        self.qk_norm = RMSNorm(like.new_empty(2, spec.head_size), spec.norm_eps) if spec.qk_norm else None
        self.output = formats.linear([self._name("output")], (hidden, queries), like)
        # Not a part of `output`, whose product is summed over the ranks.
        self.output_bias = like.new_empty(hidden) if spec.output_bias else None
        self.mlp_norm = RMSNorm(like.new_empty(hidden), spec.norm_eps)
        self.mlp = (
            ExpertMLP(spec, spec.gating, index, formats, like)
            if spec.gating and index >= spec.layers - spec.expert_layers
            else DenseMLP(
                mlp_names(self._tensors, "", index), hidden, spec.mlp_size, formats, like, spec.activation
            )
        )

    def targets(self) -> Targets:
        name = self._name
        yield name("attention_norm"), self.attention_norm.weight
        for part, rows in self._qkv_rows.items():
            yield name(part), self.qkv.target(rows)
            if self.qkv.bias is not None:
                yield name(part, "bias"), self.qkv.bias[rows]
        if self.qk_norm is not None:
            yield name("query_norm"), self.qk_norm.weight[0]
            yield name("key_norm"), self.qk_norm.weight[1]
        yield name("output"), self.output.target()
        if self.output_bias is not None:
            yield name("output", "bias"), self.output_bias
        yield name("mlp_norm"), self.mlp_norm.weight
        yield from self.mlp.targets()

    def linears(self) -> list[Linear]:
        dense = self.mlp if isinstance(self.mlp, DenseMLP) else self.mlp.shared
        return [self.qkv, self.output, *((dense.gate_up, dense.down) if dense else ())]

    def _name(self, part: str, kind: str = "weight") -> str:
        return f"{self._tensors[part].format(self._index)}.{kind}"
