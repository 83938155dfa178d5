"""Turns the sampler's outputs into a `Prediction` for each pass that has a `Query`."""

from itertools import repeat
from typing import NamedTuple

from torch import Tensor

from sangam.core.step import Pick, Prediction, Step


class PendingPredictions(NamedTuple):
    """Copies on the host, with a row for each candidate of the step."""

    step: Step
    choice: Tensor
    confidence: Tensor
    summary: Tensor  # of `Kernels.summarize`; it has no rows where the model needs none

    def read(self) -> dict[int, Prediction]:
        """By slot. The step must have run."""
        drawn = best = _picks(self.choice, self.confidence)
        if len(self.summary):
            best = _picks(self.summary[:, 0].int(), self.summary[:, 1])
        entropies = self.summary[:, 2].tolist()
        predictions, end = {}, 0
        for slot, pass_ in self.step.passes.items():
            own = slice(end, end := end + len(pass_.candidates))
            if pass_.query:
                predictions[slot] = Prediction(drawn[own], best[own], entropies[own])
        return predictions


def _picks(tokens: Tensor, confidences: Tensor) -> list[Pick]:
    return list(map(Pick._make, zip(tokens.tolist(), confidences.tolist(), repeat(None))))
