"""When a simulated request's first token becomes final."""

import random
from bisect import bisect_right
from itertools import accumulate

from sangam.sim.commits import Script


def first_token_at(script: Script, request: int, prefilled: float, resumed: float, ended: float) -> float:
    """From the first block's `script`, and when its prefill ended, its decodes began, and they ended.

    The block's positions are taken to be committed in any order, as they are with random weights. Real
    weights lean to the left, so their first token comes sooner.
    """
    place = random.Random(request).randrange(sum(script))
    decodes = bisect_right(list(accumulate(script)), place)
    return resumed + (ended - resumed) * decodes / (len(script) - 1) if decodes else prefilled
