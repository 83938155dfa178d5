"""The top-k routing rule of a mixture of experts. A *share* is a routing weight. Needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Gating:
    experts: int  # the routed experts
    chosen: int  # top-k
    shared: int = 0  # more experts, numbered after those, which every row takes with a share of 1
    sigmoid: bool = False  # scores each expert alone; otherwise the scores are a softmax
    biased: bool = False  # a bias is added to the scores for choosing, but not for the shares
    groups: int = 1  # of consecutive experts, ranked by the sum of their best two
    kept_groups: int = 1
    # Block routing, of sigmoid scores: each aligned `block` of rows chooses only among the `capacity` experts
    # that any of its rows scores highest. So a step must hold whole blocks.
    capacity: int = 0  # 0 is no block routing
    block: int = 1
    normalized: bool = False  # the chosen experts' scores are divided by their sum
    scale: float = 1.0  # and multiplied by this, to give their shares
    rescaled: bool = False  # and then by a learned factor for each expert

    @property
    def all_experts(self) -> int:
        return self.experts + self.shared

    @property
    def per_row(self) -> int:
        return self.chosen + self.shared
