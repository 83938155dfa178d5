"""Lays out charts in pixels, for `page.html` to draw as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

WIDTH, HEIGHT = 480, 280
LEFT, RIGHT, TOP, BOTTOM = 58, 462, 12, 236
_MOST_TICKS = 6

Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    style: Literal["line", "dots", "both", "guide"] = "line"


@dataclass(frozen=True)
class Axis:
    """From 0 to a round number."""

    label: str
    step: float
    steps: int
    start_px: float
    end_px: float

    def place(self, value: float) -> float:
        return round(self.start_px + (self.end_px - self.start_px) * value / (self.step * self.steps), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        values = (index * self.step for index in range(self.steps + 1))
        return [(self.place(value), f"{value:,.10g}") for value in values]


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]  # in pixels


def chart(title: str, x_label: str, y_label: str, series: Sequence[Series]) -> Chart:
    points = [point for each in series for point in each.points]
    x = _axis(x_label, max((x for x, _ in points), default=0), LEFT, RIGHT)
    y = _axis(y_label, max((y for _, y in points), default=0), BOTTOM, TOP)

    def in_pixels(each: Series) -> Series:
        # Points that share a pixel are drawn once, which bounds the page's size but hides no outlier.
        digits = 0 if each.style == "dots" else 1
        placed = ((round(x.place(a), digits), round(y.place(b), digits)) for a, b in each.points)
        return Series(each.name, list(dict.fromkeys(placed)), each.style)

    return Chart(title, x, y, [in_pixels(each) for each in series if each.points])


def _axis(label: str, highest: float, start_px: float, end_px: float) -> Axis:
    highest = highest if highest > 0 else 1
    power = 10.0 ** math.floor(math.log10(highest / _MOST_TICKS))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * _MOST_TICKS >= highest)
    return Axis(label, step, math.ceil(round(highest / step, 9)), start_px, end_px)
