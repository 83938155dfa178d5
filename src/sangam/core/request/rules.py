"""Commit rules: how many of a pass's candidates are committed."""

import functools
import math
from collections import Counter
from collections.abc import Mapping
from itertools import takewhile
from typing import Any, NamedTuple

from sangam.core.request.decoding import Decoding
from sangam.core.request.state import MASKED

_LAST_TIME = 0.001  # Dream's `time` schedule runs from t = 1 down to this


class Commit(NamedTuple):
    """A pass's commit rule. The sampler commits its most confident candidates, as many as any field asks."""

    fewest: int = 1
    most: int = 1  # above `fewest`, the sampler draws a count between the two
    threshold: float = math.inf
    factor: float = 0.0  # 0 turns the factor rule off


def commit_rule(decoding: Decoding, block: int, block_pass: int, masks: int) -> Commit:
    """The rule for pass `block_pass` of a block that has `masks` masks left."""
    if decoding.steps is None:
        if decoding.factor is not None:
            return Commit(factor=decoding.factor)
        return Commit(threshold=decoding.threshold)

    blocks = decoding.blocks_until(decoding.gen_length)
    if decoding.template:
        steps = _steps_for_gaps(decoding.template, decoding.block_length, decoding.steps)[block]
    elif decoding.lead:  # as for gaps, of which only the first is short
        steps = max(1, min(len(decoding.offsets_of(0)), decoding.steps // blocks))
        if block > 0:
            steps = max(1, min(decoding.block_length, share(decoding.steps - steps, blocks - 1, block - 1)))
    else:
        steps = max(1, share(decoding.steps, blocks, block))
    if block_pass >= steps - 1:
        count = masks
    elif decoding.schedule == "even":
        offsets = decoding.offsets_of(block)
        gaps = decoding.template[offsets.start : offsets.stop].count(MASKED) or len(offsets)
        count = share(gaps, steps, block_pass)
    else:
        now, then = (1 - (1 - _LAST_TIME) * j / steps for j in (block_pass, block_pass + 1))
        count = math.floor(masks * (1 - then / now))
    return Commit(count, count)


def is_confident(place: Any, confidence: Any, count: int, threshold: float, factor: float) -> Any:
    """Whether a token is confident enough to be its pass's `place`th, counting from 1.

    With a `factor`, the bar rises with the place. Otherwise the first `count` tokens are taken whatever
    their confidence, and the others must reach `threshold`. Tensors are judged element by element.
    """
    if factor:
        return (place == 1) | (confidence >= 1 - factor / (place + 1))
    return (place <= count) | (confidence >= threshold)


def masks_to_fill(confidences: Mapping[int, float], rule: Commit) -> list[int]:
    """The keys of the masks that `rule` fills, given each one's confidence. The sampler does the same."""
    ranked = sorted(confidences, key=lambda mask: -confidences[mask])

    def is_filled(place: int) -> bool:
        last = bool(rule.factor) and place == len(ranked)
        return last or is_confident(place, confidences[ranked[place - 1]], rule.fewest, *rule[2:])

    return [ranked[place - 1] for place in takewhile(is_filled, range(1, len(ranked) + 1))]


@functools.lru_cache(256)
def _steps_for_gaps(canvas: tuple[int, ...], block_length: int, steps: int) -> dict[int, int]:
    """Share `steps` evenly among the blocks that have masks, but give none more passes than it has masks."""
    masks = Counter(offset // block_length for offset, token in enumerate(canvas) if token == MASKED)
    shares: dict[int, int] = {}
    for block in sorted(masks, key=lambda block: (masks[block], -block)):
        shares[block] = max(1, min(masks[block], steps // (len(masks) - len(shares))))
        steps -= shares[block]
    return shares


def share(total: int, parts: int, index: int) -> int:
    return total // parts + (index < total % parts)
