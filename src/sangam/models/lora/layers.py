"""A model's layers for a step in which some rows have adapters. Other steps run the plain layers."""

import copy

from torch import Tensor

from sangam.kernels.lora.tables import AdapterStack, AdapterTiles
from sangam.kernels.matmul.epilogue import Epilogue, is_gated
from sangam.kernels.rowwise.reference import RMSNorm
from sangam.models.layers import Layer
from sangam.models.linear import Linear, LoadTarget, head_linear
from sangam.models.lora.stacks import AdapterWeights
from sangam.models.weights import Weights
from sangam.models.workspace import Workspace


class AdaptedModel:
    """Shares the base's weights. Set `tiles` to say which rows have which adapter, and then run it."""

    tiles: AdapterTiles

    def __init__(self, weights: Weights, adapters: AdapterWeights, max_rows: int) -> None:
        self.count = len(adapters.adapters)
        self._stacks = adapters.stacks
        self.normed, self.scratch = adapters.step_buffers(max_rows, weights.like)
        self.layers = [self._adapt(layer, index) for index, layer in enumerate(weights.layers)]
        self.head = head_linear(weights.head)
        self._wrap(self, None, "head")

    def _adapt(self, base: Layer, index: int) -> Layer:
        layer = copy.copy(base)
        layer.mlp = copy.copy(base.mlp)
        self._wrap(layer, index, "qkv", "output")
        self._wrap(layer.mlp, index, "gate_up", "down")
        return layer

    def _wrap(self, owner: object, index: int | None, *names: str) -> None:
        for name in names:
            if (stack := self._stacks.get((index, name))) is not None:
                setattr(owner, name, AdaptedLinear(getattr(owner, name), stack, self))


class AdaptedLinear(Linear):
    """A layer of any format, to whose product each row adds that with its own adapter's A and B."""

    def __init__(self, base: Linear, stack: AdapterStack, model: AdaptedModel) -> None:
        super().__init__(base.outputs, base.inputs, base.bias)
        self._base, self._stack, self._model = base, stack, model

    def target(self, rows: slice = slice(None)) -> LoadTarget:
        return self._base.target(rows)

    def apply(
        self, space: Workspace, x: Tensor, out: Tensor, epilogue: Epilogue, norm: RMSNorm | None = None
    ) -> None:
        kernels, stack, tiles, scratch = space.kernels, self._stack, self._model.tiles, self._model.scratch
        if norm is not None:  # not into the workspace, where an FP8 layer writes its rounded inputs
            kernels.rms_norm(x, norm, normed := self._model.normed[: len(x)])
            x = normed
        kernels.lora_shrink(x, stack, tiles, scratch)
        if is_gated(epilogue):  # the activation must wait for the adapters' terms
            self._base.apply(space, x, product := space.view("wide", len(x), self.outputs), "store")
            kernels.lora_expand(scratch, stack, tiles, product, out, epilogue)
        else:
            self._base.apply(space, x, out, epilogue)
            kernels.lora_expand(scratch, stack, tiles, out)
