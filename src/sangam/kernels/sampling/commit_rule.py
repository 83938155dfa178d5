"""The commit rule, which decides how many of its candidates a pass writes to the canvas.

The reference calls it. `kernel.commit` is the same rule in Triton, and
tests/kernels/test_commit_rule.py holds it to this one.
"""

import torch
from torch import Tensor

from sangam.core.request.rules import is_confident
from sangam.kernels.sampling import noise
from sangam.kernels.sampling.tables import PassCounts, PassRule


def commit_count(ranked: Tensor, counts: PassCounts, rule: PassRule) -> int:
    """How many masked candidates a pass commits, given their confidences from highest to lowest."""
    drawn = counts.fewest + noise.mix(counts.key_low ^ counts.key_high) % (counts.most - counts.fewest + 1)
    places = torch.arange(1, len(ranked) + 1, device=ranked.device)
    taken = torch.as_tensor(is_confident(places, ranked, drawn, rule.threshold, rule.factor))
    if rule.factor:
        taken[-1:] = True  # as in Fast-dLLM, the last candidate is not held to its bar
    return int(taken.cumprod(0).sum())
