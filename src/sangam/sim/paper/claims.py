"""The paper's claims, each with a rule that says whether the simulated runs bear it out."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sangam.sim.paper.figures import BUDGETS, LAYOUTS, RATES, SPLITS, one_at_a_time
from sangam.sim.paper.runs import DREAM_ARXIV, DREAM_CHAT, LLADA_ARXIV, LLADA_CHAT, Pair, Point, Summary

Runs = Mapping[Point, Summary]

_CLEAR = 1.02  # a smaller lead than this is a tie
_FAR = 2.0
_ABOUT = 1.25


class Claim(NamedTuple):
    figure: int
    says: str
    paper: str
    ours: str
    holds: bool
    fitted: bool = False  # a constant of the paper profile, or the swing, was set from these figures
    faint: bool = False  # the lead is under half of the paper's

    @property
    def verdict(self) -> str:
        word = "**no**" if not self.holds else "**in direction only**" if self.faint else "yes"
        return word + (" (fitted)" if self.fitted and self.holds else "")


def judge(runs: Runs) -> list[Claim]:
    groups = _splits, _batching, _layouts, _parts, _budgets, _hybrids
    return [claim for group in groups for claim in group(runs)]


def table(steady: Iterable[Claim], swinging: Iterable[Claim]) -> str:
    lines = [
        "| Figure | Claim | Paper | Steady | Reproduces | ShareGPT swinging (an assumption) | Reproduces |",
        "|---|---|---|---|---|---|---|",
    ]
    for claim, other in zip(steady, swinging, strict=True):
        cells = [claim.figure, claim.says, claim.paper, claim.ours, claim.verdict]
        cells += ["the same" if other.ours == claim.ours else other.ours, other.verdict]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def count(claims: Iterable[Claim]) -> int:
    """How many hold in full."""
    return sum(bool(claim.holds and not claim.faint) for claim in claims)


def _below(*values: float, by: float = _CLEAR) -> bool:
    return all(low * by < high for low, high in pairwise(values))


def _about(ours: float, theirs: float) -> bool:
    return theirs / _ABOUT <= ours <= theirs * _ABOUT


def _faint(lower: float, higher: float, their_ratio: float) -> bool:
    return higher - lower < (1 - their_ratio) / 2 * higher


def _seconds(*values: float) -> str:
    return ", ".join(f"{value:.1f}" for value in values) + " s"


def _changes(*pairs: tuple[float, float]) -> str:
    return ", ".join(f"{new / old - 1:+z.0%}" for new, old in pairs)


def _splits(runs: Runs) -> Iterator[Claim]:
    few, even, many = (runs[Point(LLADA_CHAT, split, 6.5)] for split in SPLITS)
    says = f"{LLADA_CHAT} at 6.5/s: 5P3D is far ahead of 4P4D and 6P2D (medians)"
    ours, ahead = _seconds(even.at(50), few.at(50), many.at(50)), min(few.at(50), many.at(50))
    yield Claim(5, says, "under 5, 28, 23 s", ours, _below(even.at(50), ahead, by=_FAR), fitted=True)
    parts = "prefill_queue_s", "decode_queue_s"
    (few_prefill, few_decode), (many_prefill, many_decode) = (
        [run.at(50, part) for part in parts] for run in (few, many)
    )
    says = "4P4D queues for prefill and 6P2D for decode (median waits)"
    holds = _below(few_decode, few_prefill, by=_FAR) and _below(many_prefill, many_decode, by=_FAR)
    yield Claim(5, says, "24, 8 s", _seconds(few_prefill, many_decode), holds, fitted=True)


def _batching(runs: Runs) -> Iterator[Claim]:
    for pair, theirs in ((LLADA_CHAT, "3 times"), (LLADA_ARXIV, "2.5 to 3 times")):
        alone, mean = one_at_a_time(pair), runs[Point(pair, "1C", 1.0)].mean
        # A queue's delay goes as 1 / (capacity - rate), so the inverse is nearly straight.
        inverses = [-1 / runs[point].mean for point in alone]
        gain = 1 / np.interp(-1 / mean, inverses, [point.rate for point in alone])
        says = (
            f"{pair}: batching at 1/s carries 2.5 to 3 times the load of one at a time, at equal mean latency"
        )
        bound = "over " if -1 / mean < inverses[0] else "under " if -1 / mean > inverses[-1] else ""
        yield Claim(8, says, theirs, f"{bound}{gain:.1f} times", 2.5 <= round(float(gain), 1) <= 3)
    mean = runs[one_at_a_time(LLADA_CHAT)[-1]].mean
    says = f"{LLADA_CHAT}, one at a time at 0.5/s (mean)"
    yield Claim(8, says, "20.7 s", _seconds(mean), _about(mean, 20.7))


def _three(runs: Runs, pair: Pair, rate: float) -> list[Summary]:
    """Colocated, disaggregated, hybrid."""
    return [runs[Point(pair, layout, rate)] for layout in LAYOUTS]


def _layouts(runs: Runs) -> Iterator[Claim]:
    colocated, split, hybrid = _three(runs, LLADA_CHAT, 7.5)
    means = colocated.mean, hybrid.mean, split.mean
    says = f"{LLADA_CHAT} at 7.5/s: 8C < 5P3C < 5P3D (means)"
    yield Claim(9, says, "7.1, 9.0, 11.8 s", _seconds(*means), _below(*means))
    holds = all(map(_about, means, (7.1, 9.0, 11.8)))
    yield Claim(9, "The size of those three means", "7.1, 9.0, 11.8 s", _seconds(*means), holds)

    colocated, split, hybrid = _three(runs, DREAM_ARXIV, 7)
    for name, run, ratios in (("5P3C", hybrid, (0.83, 0.84)), ("5P3D", split, (0.88, 0.88))):
        pairs = (run.mean, colocated.mean), (run.p99, colocated.p99)
        says = f"{DREAM_ARXIV} at 7/s: {name} is ahead of 8C (mean, p99)"
        theirs, holds = _changes(*((ratio, 1) for ratio in ratios)), all(_below(*pair) for pair in pairs)
        yield Claim(9, says, theirs, _changes(*pairs), holds, faint=_faint(*pairs[0], ratios[0]))
    colocated, split, _ = _three(runs, DREAM_ARXIV, 9.5)
    means_there = colocated.mean, split.mean
    says = f"{DREAM_ARXIV} at 9.5/s: 8C is ahead of 5P3D (means)"
    yield Claim(9, says, "5.8, 7.2 s", _seconds(*means_there), _below(*means_there), fitted=True)

    highest = {pair: _three(runs, pair, rates[-1]) for pair, rates in RATES.items()}
    last = [_below(max(one.mean, other.mean), split.mean) for one, split, other in highest.values()]
    says = "5P3D saturates first: at the highest rate its mean is the worst"
    yield Claim(9, says, "4 of 4 pairs", _tally(RATES, last), all(last))
    others = [pair for pair in RATES if pair != DREAM_ARXIV]
    first = [
        all(_below(colocated.mean, run.mean) and _below(colocated.p99, run.p99) for run in rest)
        for colocated, *rest in map(highest.__getitem__, others)
    ]
    says = f"8C has the lowest mean and p99 at the highest rate, {DREAM_ARXIV} aside"
    yield Claim(9, says, "3 of 3 pairs", _tally(others, first), all(first))
    worst = max(
        runs[Point(pair, "5P3C", rate)].mean / runs[Point(pair, "5P3D", rate)].mean
        for pair, rates in RATES.items()
        for rate in rates
    )
    yield Claim(9, "5P3C's mean is never above 5P3D's", "never", f"{worst - 1:+.0%} at worst", worst < _CLEAR)


def _tally(pairs: Iterable[Pair], verdicts: list[bool]) -> str:
    against = [str(pair) for pair, holds in zip(pairs, verdicts, strict=True) if not holds]
    return f"{sum(verdicts)} of {len(verdicts)}" + (f": not {', '.join(against)}" if against else "")


def _parts(runs: Runs) -> Iterator[Claim]:
    colocated, split, hybrid = (run.at(99, "prefill_queue_s") for run in _three(runs, LLADA_CHAT, 6.5))
    says = f"{LLADA_CHAT} at 6.5/s: 5P3D queues longer for prefill than 8C and 5P3C (p99)"
    ours, pair = _seconds(split, colocated, hybrid), (max(colocated, hybrid), split)
    yield Claim(10, says, "11.6, 6.4, 6.4 s", ours, _below(*pair), faint=_faint(*pair, 6.4 / 11.6))
    dream = _three(runs, DREAM_ARXIV, 8.5)
    colocated, split, hybrid = (run.at(99, "prefill_queue_s") for run in dream)
    says = f"{DREAM_ARXIV} at 8.5/s: 5P3C < 5P3D < 8C in prefill queueing (p99)"
    yield Claim(
        10, says, "1.1 s for 5P3C", _seconds(hybrid, split, colocated), _below(hybrid, split, colocated)
    )
    colocated, split, hybrid = (run.at(99, "decode_s") for run in dream)
    says = f"{DREAM_ARXIV} at 8.5/s: 5P3D < 5P3C < 8C in decode time (p99)"
    yield Claim(
        10, says, "5.6, 6.2, 7.3 s", _seconds(split, hybrid, colocated), _below(split, hybrid, colocated)
    )


def _budgets(runs: Runs) -> Iterator[Claim]:
    def p99(pair: Pair, rate: float) -> dict[int, float]:
        return {budget: runs[Point(pair, "8C", rate, budget)].p99 for budget in BUDGETS}

    highest = {pair: p99(pair, rates[-1]) for pair, rates in RATES.items()}
    first = [_below(max(tails[budget] for budget in BUDGETS[1:]), tails[512]) for tails in highest.values()]
    says = "τ = 512 saturates first: at the highest rate its p99 is the worst"
    yield Claim(11, says, "4 of 4 pairs", _tally(RATES, first), all(first))
    tails = highest[LLADA_CHAT]
    says = f"{LLADA_CHAT} at 7.5/s: τ = 512 has about twice the p99 of 1024"
    ours = _seconds(tails[512], tails[1024])
    yield Claim(11, says, "45.6, 22.1 s", ours, _about(tails[512] / tails[1024], 2))
    for pair, low, high in ((LLADA_CHAT, 6, 7.5), (DREAM_CHAT, 7, 8.5)):
        swept = [p99(pair, rate) for rate in RATES[pair] if low <= rate <= high]
        best = [min(tails, key=tails.__getitem__) for tails in swept]
        says = f"{pair}, {low} to {high}/s: the τ with the lowest p99"
        ours = ", ".join(map(str, best))
        yield Claim(11, says, "1024", ours, set(best) == {1024}, fitted=True)
    best = [min(highest[pair], key=highest[pair].__getitem__) for pair in (LLADA_ARXIV, DREAM_ARXIV)]
    holds = all(
        highest[pair][16384] < _CLEAR * min(highest[pair].values()) for pair in (LLADA_ARXIV, DREAM_ARXIV)
    )
    says = "arXiv at the highest rate: no τ has a lower p99 than 16384 (best τ for LLaDA, Dream)"
    yield Claim(11, says, "16384, 16384", ", ".join(map(str, best)), holds)


def _hybrids(runs: Runs) -> Iterator[Claim]:
    def low_and_high(layout: str, rate: float, figure: str) -> tuple[float, float]:
        low, high = (
            getattr(runs[Point(LLADA_CHAT, layout, rate, budget)], figure) for budget in (1024, 4096)
        )
        return low, high

    for layout, rates, theirs in (("5P3C", (7, 7.5), "-8%, -14%"), ("3P5C", (6, 7.5), "-5%, -19%")):
        pairs = [low_and_high(layout, rate, "p99") for rate in rates]
        says = f"{layout}: τ = 1024 has a lower p99 than 4096, at {rates[0]} and {rates[1]}/s"
        yield Claim(12, says, theirs, _changes(*pairs), all(_below(*pair) for pair in pairs))
    low, high = low_and_high("3P5C", 7.5, "mean")
    says = "3P5C at 7.5/s: τ = 1024 has a higher mean than 4096"
    yield Claim(12, says, "+9%", _changes((low, high)), _below(high, low), faint=_faint(high, low, 1 / 1.09))
