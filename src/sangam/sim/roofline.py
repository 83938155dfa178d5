"""Estimates how long a step takes, from a model's shape and a card's specifications.

Each part of a step moves some bytes and does some arithmetic. It takes the root of the sum of the squares
of those two times: the longer where one dominates, and more than either where they are alike.
"""

from math import hypot
from typing import NamedTuple

from sangam.models.sizes import graph_sizes
from sangam.models.spec import ModelSpec
from sangam.sim.cost import Work, along, padded
from sangam.sim.hardware import Card

ITEMSIZE = 2  # of activations, KV and unquantized weights

# A product with packed weights takes as long as the plain arithmetic of more rows. These are pairs of rows
# and how many more, from `python -m benchmarks.packed`. The last is the cost of unpacking the weights once.
_UNPACKING_ROWS = ((8, 51.0), (32, 112.0), (128, 215.0), (512, 245.0), (513, 245.0))
_FP4_UNPACKING = 2.4  # times as many
_COLLECTIVE_S = 10e-6  # the latency of a sum over the ranks; assumed


class Efficiencies(NamedTuple):
    """What is taken from measurement. `python -m benchmarks.efficiencies` finds them, from an H100."""

    # Shares of the card's peak rates:
    memory: float = 0.9  # 3.0 TB/s, which it sustains; too like `layer_s` for a fit to tell apart
    products: float = 0.714
    fp8_products: float = 0.619
    expert_products: float = 0.658
    prefill_attention: float = 0.531
    decode_attention: float = 0.301
    # The time for which a layer's kernels keep the card from working at those rates, as they start and end:
    layer_s: float = 33.8e-6
    experts_s: float = 10e-6  # more for a layer with experts
    # A decode's masks choose much the same experts, as if only this share of its rows were there. It is
    # assumed: this is about LLaDA2 mini's with random weights, and LLaDA-MoE's is 0.026.
    unlike_masks: float = 0.15
    # The host's time for a step, and for each pass in it:
    host_s: float = 0.23e-3
    host_pass_s: float = 53e-6


class MatrixFormat(NamedTuple):
    """How the layers' matrices are held and multiplied."""

    itemsize: float = ITEMSIZE  # with the scales
    fp8_arithmetic: bool = False
    unpacking: float = 0.0  # times `_UNPACKING_ROWS`

    @classmethod
    def of(cls, spec: ModelSpec, quantization: str | None, card: Card) -> "MatrixFormat":
        """That of the checkpoint, or else of --quantization."""
        stored = spec.quantization
        rule = stored.rules[0] if stored and stored.rules else None
        kind = rule.kind if rule else stored.nearest if stored else quantization
        if kind is None:
            return cls()
        rounds_inputs = stored is None or (stored.rounds_activations and not (rule and rule.group))
        if kind == "fp8" and rounds_inputs and card.fp8_tflops:
            return cls(1, fp8_arithmetic=True)
        if kind == "fp4":
            return cls(0.5 + 1 / 16, unpacking=_FP4_UNPACKING)
        group = (rule.group if rule else None) or 128
        return cls(0.5 + 3 / group if kind == "int4" else 1, unpacking=1.0)


def weight_bytes(spec: ModelSpec, matrices: MatrixFormat) -> int:
    """Of one rank's part of a model. Packed weights also need room to unpack the largest matrix."""
    projections = spec.projection_parameters
    largest = spec.hidden_size * max(2 * spec.mlp_size, spec.qkv_size) if matrices.unpacking else 0
    return int(projections * matrices.itemsize + (spec.parameters - projections + largest) * ITEMSIZE)


class Roofline:
    """Has the methods of a measured `StepCost`. With several `ranks`, `spec` is the part of the first."""

    def __init__(
        self,
        spec: ModelSpec,
        card: Card,
        matrices: MatrixFormat,
        fitted: Efficiencies,
        ranks: int = 1,
        link_bytes_per_s: float = 1.0,
    ) -> None:
        self.spec, self._matrices, self._fitted = spec, matrices, fitted
        self._ranks, self._link_bytes_per_s = ranks, link_bytes_per_s
        self._groups, self._graph_rows = spec.kv_groups, graph_sizes(spec, 2**31)
        self._byte_s = 1 / (card.memory_gb_per_s * 1e9 * fitted.memory)
        self._peak_s = 2 / (card.bf16_tflops * 1e12)  # a multiplication with its addition
        self._product_s = self._peak_s / fitted.products
        if matrices.fp8_arithmetic and card.fp8_tflops:
            self._product_s = 2 / (card.fp8_tflops * 1e12 * fitted.fp8_products)
        self._expert = 3 * spec.hidden_size * spec.expert_size  # parameters
        experts = spec.expert_layers * spec.gating.all_experts if spec.gating else 0
        self._dense = spec.projection_parameters - experts * self._expert

    def gap(self, work: Work) -> float:
        return self._fitted.host_s + self._fitted.host_pass_s * (work.prefills + work.decodes)

    def seconds(self, work: Work, heat: float) -> float:
        """A step that was scheduled ahead still waits for a host that is slower than the card."""
        rows = padded(work.prefill_rows + work.decode_rows, self._graph_rows)
        layers = self._layers(rows) + self.experts(work) + self._attention(work) + self._sums(rows)
        return max(layers + self._head(work.candidates), self.gap(work))

    def _layers(self, rows: int) -> float:
        """The products that every row takes, and the norms and RoPE between them."""
        spec = self.spec
        read = self._dense * self._matrices.itemsize * self._byte_s
        products = hypot(read, self._dense * self._as_rows(rows) * self._product_s)
        values = 2 * spec.qkv_size + (11 if spec.gemma else 4) * spec.hidden_size  # read or written
        return products + spec.layers * (self._fitted.layer_s + rows * values * ITEMSIZE * self._byte_s)

    def experts(self, work: Work) -> float:
        """Only the experts that some row chooses are read."""
        spec, fitted = self.spec, self._fitted
        if (gating := spec.gating) is None:
            return 0.0
        rows = work.prefill_rows + work.decode_rows
        share = 1.0 if spec.method == "denoise" else fitted.unlike_masks  # noise has no two rows alike
        unlike = work.prefill_rows + max(work.decode_rows * share, work.decodes)
        missed = (1 - gating.chosen / gating.experts) ** unlike
        if gating.capacity:
            missed = max(missed, (1 - gating.capacity / gating.experts) ** (rows / gating.block))
        chosen, pairs = gating.experts * (1 - missed) + gating.shared, rows * gating.per_row
        values = pairs * (3 * spec.hidden_size + 2 * spec.expert_size)
        moved = chosen * self._expert * self._matrices.itemsize + values * ITEMSIZE
        arithmetic = chosen * self._expert * self._as_rows(pairs / chosen) * self._product_s
        arithmetic *= fitted.products / fitted.expert_products
        return spec.expert_layers * (fitted.experts_s + hypot(moved * self._byte_s, arithmetic))

    def _attention(self, work: Work) -> float:
        """By the average prefill and the average decode."""
        seconds, fitted, causal = 0.0, self._fitted, self.spec.causal_block is not None
        for passes, rows, pairs, efficiency, halved in (
            (work.prefills, work.prefill_rows, work.prefill_pairs, fitted.prefill_attention, causal),
            (work.decodes, work.decode_rows, work.decode_pairs, fitted.decode_attention, False),
        ):
            for group in self._groups if passes else ():
                keys, own = pairs / rows, rows / passes
                seen = keys - own / 2 if halved else keys
                if group.window:
                    keys, seen = min(keys, group.window + own), min(seen, group.window + own * (not halved))
                width = 2 * len(group.layers) * self.spec.heads * group.head_size
                read = passes * keys * group.token_size * ITEMSIZE * self._byte_s
                seconds += hypot(read, rows * seen * width * self._peak_s / efficiency)
        return seconds

    def _head(self, candidates: int) -> float:
        """The logits are written, and read by the sampler.

        DiffusionGemma also caps them, makes probabilities of them, and multiplies those by its embedding.
        """
        if not candidates:
            return 0.0
        spec = self.spec
        products, sweeps = (2, 6) if spec.gemma else (1, 2)
        size = spec.vocab_size * spec.hidden_size
        product = hypot(
            size * ITEMSIZE * self._byte_s, size * candidates * self._peak_s / self._fitted.products
        )
        return products * product + sweeps * candidates * spec.vocab_size * ITEMSIZE * self._byte_s

    def _sums(self, rows: int) -> float:
        """Each layer's two sums over the ranks, by a ring. DiffusionGemma's second is of two branches."""
        if (ranks := self._ranks) == 1:
            return 0.0
        spec = self.spec
        sent = (3 if spec.gemma else 2) * rows * spec.hidden_size * ITEMSIZE * 2 * (ranks - 1) / ranks
        return spec.layers * (2 * _COLLECTIVE_S + sent / self._link_bytes_per_s)

    def _as_rows(self, rows: float) -> float:
        unpacking = self._matrices.unpacking
        return rows + unpacking * along(_UNPACKING_ROWS, round(rows)) if unpacking else rows
