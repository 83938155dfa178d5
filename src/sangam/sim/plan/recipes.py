"""The settings that a plan chooses among."""

from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal

from sangam.core.settings import TokenBudget

TOKEN_BUDGETS = (512, 1024, 2048, 4096, 8192)
OVERFLOW_THRESHOLDS = (2048, 4096, 8192, 16384)

Family = Literal["colocated", "hybrid", "disaggregated", "auto"]


@dataclass(frozen=True)
class Recipe:
    """Prefill workers are a share, so that what was tried on a few workers carries over to many."""

    family: Family
    prefill_share: Fraction = Fraction(0)
    token_budget: TokenBudget = 8192  # None is the server's default, which is auto on several workers
    overflow_threshold: int = 8192

    @property
    def moves_kv(self) -> bool:
        return self.family != "colocated"

    def on(self, workers: int) -> "Recipe":
        """The nearest with whole workers. Two that behave alike come out equal."""
        if self.family == "colocated" or workers == 1:
            return Recipe("colocated", token_budget=self.token_budget)
        if self.family == "auto":
            return self
        share = Fraction(min(max(round(self.prefill_share * workers), 1), workers - 1), workers)
        if self.family == "disaggregated":
            return Recipe(self.family, share, overflow_threshold=self.overflow_threshold)
        return replace(self, prefill_share=share)

    def settings(self, workers: int) -> dict[str, Any]:
        """Fields of `Settings`: only those that matter in this layout."""
        recipe = self.on(workers)
        if recipe.family in ("colocated", "auto"):
            layout = f"auto:{workers}" if recipe.family == "auto" else f"{workers}C"
            return {"layout": layout, "token_budget": recipe.token_budget}
        prefill, threshold = int(recipe.prefill_share * workers), recipe.overflow_threshold
        if recipe.family == "disaggregated":
            return {"layout": f"{prefill}P{workers - prefill}D", "overflow_threshold": threshold}
        layout = f"{prefill}P{workers - prefill}C"
        return {"layout": layout, "token_budget": recipe.token_budget, "overflow_threshold": threshold}


AUTO = Recipe("auto", token_budget=None)
