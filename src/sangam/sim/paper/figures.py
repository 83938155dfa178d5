"""Figures 5 and 8 to 12, as data: which runs each panel shows, and what of them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from sangam.sim.paper.runs import DREAM_ARXIV, DREAM_CHAT, LLADA_ARXIV, LLADA_CHAT, Pair, Point

LAYOUTS = ("8C", "5P3D", "5P3C")
SPLITS = ("4P4D", "5P3D", "6P2D")
BUDGETS = (512, 1024, 2048, 16384)
# These span the rates that the paper's text names.
RATES: Mapping[Pair, Sequence[float]] = {
    LLADA_CHAT: (5, 6, 6.5, 7, 7.5),
    LLADA_ARXIV: (5, 6, 7, 8),
    DREAM_CHAT: (6, 7, 8, 8.5),
    DREAM_ARXIV: (5, 7, 8.5, 9.5),
}
_STABLE_RATE = {LLADA_CHAT: 6.5, LLADA_ARXIV: 6, DREAM_CHAT: 7, DREAM_ARXIV: 7}


class Panel(NamedTuple):
    """A curve is against the rate. A distribution or a breakdown has one point in each series."""

    kind: Literal["curve", "distribution", "breakdown"]
    title: str
    shows: str  # mean or p99 for a curve, and a part or latency_s for a distribution
    series: Mapping[str, Sequence[Point]]

    @property
    def pair(self) -> Pair:
        return next(iter(self.series.values()))[0].pair


class Figure(NamedTuple):
    title: str
    rows: Sequence[Sequence[Panel]]

    def points(self) -> Iterator[Point]:
        for row in self.rows:
            for panel in row:
                for points in panel.series.values():
                    yield from points

    def of_chat(self) -> "Figure":
        """Only the panels of ShareGPT."""
        rows = [[panel for panel in row if panel.pair.is_chat] for row in self.rows]
        return Figure(self.title, list(filter(None, rows)))


def one_at_a_time(pair: Pair) -> list[Point]:
    rates = (0.1, 0.3, 0.4, 0.5) if pair == LLADA_CHAT else (0.1, 0.3, 0.4, 0.5, 0.6, 0.7)
    return [Point(pair, "1C", rate, slots=1) for rate in rates]


def _sweep(pair: Pair, layout: str, budget: int = 1024) -> list[Point]:
    return [Point(pair, layout, rate, budget) for rate in RATES[pair]]


def _splits(part: str) -> Panel:
    series = {split: [Point(LLADA_CHAT, split, 6.5)] for split in SPLITS}
    return Panel("distribution", f"{LLADA_CHAT}, 6.5/s", part, series)


def _batching(pair: Pair, shows: str) -> Panel:
    batched = [Point(pair, "1C", rate) for rate in (0.1, 0.5, 0.8, 1.0)]
    return Panel("curve", str(pair), shows, {"one at a time": one_at_a_time(pair), "batched": batched})


def _layouts(pair: Pair, shows: str) -> Panel:
    return Panel("curve", str(pair), shows, {layout: _sweep(pair, layout) for layout in LAYOUTS})


def _parts(pair: Pair, rate: float, part: str) -> Panel:
    series = {layout: [Point(pair, layout, rate)] for layout in LAYOUTS}
    return Panel("distribution", f"{pair}, {rate}/s", part, series)


def _budgets(pair: Pair) -> Panel:
    return Panel("curve", str(pair), "p99", {f"τ {budget}": _sweep(pair, "8C", budget) for budget in BUDGETS})


def _breakdown(pair: Pair) -> Panel:
    rate = _STABLE_RATE[pair]
    series = {f"τ {budget}": [Point(pair, "8C", rate, budget)] for budget in BUDGETS}
    return Panel("breakdown", f"{pair}, {rate}/s", "latency_s", series)


def _hybrid(layout: str, shows: str) -> Panel:
    series = {f"τ {budget}": _sweep(LLADA_CHAT, layout, budget) for budget in (1024, 4096)}
    return Panel("curve", f"{LLADA_CHAT}, {layout}", shows, series)


_MEAN_AND_P99 = ("mean", "p99")

FIGURES: Mapping[int, Figure] = {
    5: Figure(
        "Static splits", [[_splits(part) for part in ("latency_s", "prefill_queue_s", "decode_queue_s")]]
    ),
    8: Figure(
        "Batching on one GPU",
        [[_batching(pair, shows) for pair in (LLADA_CHAT, LLADA_ARXIV)] for shows in _MEAN_AND_P99],
    ),
    9: Figure("Layouts against load", [[_layouts(pair, shows) for pair in RATES] for shows in _MEAN_AND_P99]),
    10: Figure(
        "Prefill queueing and decode time",
        [
            [_parts(pair, rate, part) for part in ("prefill_queue_s", "decode_s")]
            for pair, rate in ((LLADA_CHAT, 6.5), (DREAM_ARXIV, 8.5))
        ],
    ),
    11: Figure("The token budget in 8C", [list(map(_budgets, RATES)), list(map(_breakdown, RATES))]),
    12: Figure(
        "The token budget in hybrid layouts",
        [[_hybrid(layout, shows) for shows in _MEAN_AND_P99] for layout in ("5P3C", "3P5C")],
    ),
}
