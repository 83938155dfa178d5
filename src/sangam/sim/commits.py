"""How many tokens each pass of a block commits, in place of a model."""

import itertools
import random
import re
from dataclasses import dataclass

from sangam.core.errors import ConfigError
from sangam.core.request.methods.base import Method
from sangam.core.request.methods.choice import Methods
from sangam.core.request.state import RequestState
from sangam.core.scheduling.capacity import USUAL_BLOCK

Script = tuple[int, ...]  # the tokens of each pass of one block

_SCRIPTS = 2048  # blocks share this many, so that what is worked out for one can be kept
# For a mean: the a + b of the beta distribution from which each request's ease is drawn. At 2 tokens a
# pass, nine requests in ten then average 10 to 23 passes a block.
_EVENNESS = 14.0


class Commits:
    """`2` is exactly so many and `1-3` is drawn for each pass, both as in `sangam serve`.

    A decimal such as `2.5` is a mean, around which both blocks and requests vary, as with real weights.
    """

    def __init__(self, tokens_per_pass: str, seed: int, block: int = USUAL_BLOCK) -> None:
        self._seed, self._block = seed, block
        rng, count = random.Random(seed), _SCRIPTS * USUAL_BLOCK // max(block, USUAL_BLOCK)
        self._scripts: list[Script] = []
        if match := re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", tokens_per_pass):
            self._range = low, high = int(match[1]), int(match[2] or match[1])
            if 1 <= low <= high:
                self._scripts = [_drawn(low, high, block, rng) for _ in range(count if low < high else 1)]
                return
        elif re.fullmatch(r"[0-9]{1,3}\.[0-9]{1,9}", tokens_per_pass) and (
            1 <= (mean := float(tokens_per_pass)) <= block
        ):
            # A pass ends after each token but the last with this chance.
            self._mean, self._chance = mean, (block / mean - 1) / max(block - 1, 1)
            self._by_passes = [
                [_cut(cuts, block, rng) for _ in range(max(count // block, 1))] for cuts in range(block)
            ]
            return
        raise ConfigError(
            "--tokens-per-pass must be a count, a range such as 1-3, or a mean from 1.0 to "
            f"{block}.0, not {tokens_per_pass!r}"
        )

    def of_request(self, request: int, blocks: int) -> list[Script]:
        """They depend on nothing but the seed and the request, so all layouts get the same work."""
        rng = random.Random(self._seed << 32 | request)
        if self._scripts:
            return rng.choices(self._scripts, k=blocks)
        chance = self._chance
        if 0 < chance < 1:
            chance = rng.betavariate(_EVENNESS * chance, _EVENNESS * (1 - chance))
        draw, tokens = rng.random, range(self._block - 1)
        return [rng.choice(self._by_passes[sum([draw() < chance for _ in tokens])]) for _ in range(blocks)]

    def methods(self) -> Methods:
        """Those of `core`, which count their own commits as they do with dummy weights."""
        return Methods(forced_commits=self._range) if self._scripts else _MethodsWithMean(mean=self._mean)


@dataclass(frozen=True)
class _MethodsWithMean(Methods):
    """Each request gets the whole count below the mean or that above, so that the passes add up."""

    mean: float = 1.0

    def begin(self, state: RequestState) -> Method:
        low = int(self.mean)
        count = low + (random.Random(state.decoding.seed).random() < (1 - low / self.mean) * (low + 1))
        return Methods(forced_commits=(count, count)).begin(state)


def _drawn(low: int, high: int, masks: int, rng: random.Random) -> Script:
    script: list[int] = []
    while masks:
        script.append(min(rng.randint(low, high), masks))
        masks -= script[-1]
    return tuple(script)


def _cut(cuts: int, block: int, rng: random.Random) -> Script:
    ends = [0, *sorted(rng.sample(range(1, block), cuts)), block]
    return tuple(end - start for start, end in itertools.pairwise(ends))
