"""Turns the sampler's outputs into a `Prediction` for each pass that has a `Query`."""

from typing import NamedTuple

from torch import Tensor

from sangam.core.step import Picks, Prediction, Step


class PendingPredictions(NamedTuple):
    """Copies on the host, with a row for each candidate of the step."""

    step: Step
    choice: Tensor
    confidence: Tensor
    summary: Tensor  # of `Kernels.summarize`; it has no rows where the model needs none

    def read(self) -> dict[int, Prediction]:
        """By slot. The step must have run."""
        drawn = best = Picks(self.choice.tolist(), self.confidence.tolist())
        tokens, probabilities, entropies, _ = self.summary.T.tolist()
        if tokens:
            best = Picks(list(map(int, tokens)), probabilities)
        whole, predictions, end = Prediction(drawn, best, entropies), {}, 0
        for slot, pass_ in self.step.passes.items():
            own = slice(end, end := end + len(pass_.candidates))
            if pass_.query:
                predictions[slot] = whole.part(own)
        return predictions
