"""Draws a figure with matplotlib."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from sangam.bench.words import part_name
from sangam.core.timing import PARTS
from sangam.sim.paper.figures import Figure, Panel
from sangam.sim.paper.runs import Point, Summary

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7")
_MARKERS = "os^D"
_PANEL_INCHES = (3.6, 2.8)


def draw(figure: Figure, caption: str, runs: Mapping[Point, Summary], path: Path) -> None:
    shape = len(figure.rows), len(figure.rows[0])
    canvas = Canvas((_PANEL_INCHES[0] * shape[1], _PANEL_INCHES[1] * shape[0] + 0.3), layout="constrained")
    canvas.suptitle(caption, wrap=True)
    panels = [panel for row in figure.rows for panel in row]
    kinds = {"curve": _curve, "distribution": _distribution, "breakdown": _breakdown}
    for axes, panel in zip(canvas.subplots(*shape, squeeze=False).flat, panels, strict=True):
        axes.set_prop_cycle(color=_COLOURS)
        kinds[panel.kind](axes, panel, runs)
        axes.set_title(panel.title, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize="small", frameon=False)
    canvas.savefig(path, dpi=90)


def _curve(axes: Axes, panel: Panel, runs: Mapping[Point, Summary]) -> None:
    for (name, points), marker in zip(panel.series.items(), _MARKERS, strict=False):
        seconds = [getattr(runs[point], panel.shows) for point in points]
        axes.plot([point.rate for point in points], seconds, marker=marker, markersize=4, label=name)
    low, high = axes.dataLim.intervaly
    if high > 20 * low:  # one overloaded run would flatten the rest
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="y", which="minor", labelleft=False)
    else:
        axes.set_ylim(0, 1.08 * high)
    axes.set(xlabel="requests/s", ylabel=f"{panel.shows} latency, s")


def _distribution(axes: Axes, panel: Panel, runs: Mapping[Point, Summary]) -> None:
    for name, [point] in panel.series.items():
        seconds = runs[point].percentiles[panel.shows][:100]
        axes.plot(seconds, range(100), marker="o", markevery=[99], label=f"{name}, p99 {seconds[99]:.1f} s")
    axes.set(xlabel=f"{part_name(panel.shows)}, s", ylabel="% of requests")


def _breakdown(axes: Axes, panel: Panel, runs: Mapping[Point, Summary]) -> None:
    bars = {
        f"{band}, {name}": runs[point].bands[band]
        for band in ("median", "tail")
        for name, [point] in panel.series.items()
    }
    left = np.zeros(len(bars))
    for part, seconds in zip(PARTS, np.array(list(bars.values())).T, strict=True):
        if seconds.any():
            axes.barh(list(bars), seconds, left=left, label=part_name(part))
            left = left + seconds
    axes.invert_yaxis()
    axes.set(xlabel="s")
