"""One chart as a picture, on axes that hold every point."""

import io
import math
import threading
from functools import lru_cache
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

# TensorBoard answers requests in threads, and matplotlib's fonts are shared between figures.
_DRAWING = threading.Lock()


class Curve(NamedTuple):
    steps: tuple[int, ...]
    values: tuple[float, ...]
    colour: str
    dashes: str
    sets_axis: bool = True


def figure_of(curves: tuple[Curve, ...], logarithmic: bool) -> Figure:
    """`logarithmic` applies where it helps: to values that are never negative and span a factor of ten."""
    figure = Figure(figsize=(4.6, 2.7))
    axes = figure.add_axes((0.15, 0.16, 0.82, 0.81))
    values = [value for curve in curves if curve.sets_axis for value in curve.values if math.isfinite(value)]
    positive = [value for value in values if value > 0]
    if logarithmic and positive and min(values) >= 0 and max(positive) > 10 * min(positive):
        axes.set_yscale("log", nonpositive="mask")
        axes.yaxis.set_major_locator(LogLocator(numticks=9))
        axes.yaxis.set_minor_locator(NullLocator())
    elif positive and math.isclose(min(values), max(values), rel_tol=1e-4):
        axes.set_ylim(0, 2 * max(values))  # or the rounding of a constant would fill the chart
    for curve in sorted(curves, key=lambda curve: not curve.sets_axis):
        if not curve.sets_axis:
            axes.set_ylim(axes.get_ylim())
        axes.plot(
            curve.steps,
            curve.values,
            color=curve.colour,
            linestyle=curve.dashes,
            marker="o",
            markersize=4,
            markevery=[-1],
        )
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axes.set_xlabel("Step", labelpad=2)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


@lru_cache(maxsize=64)
def svg_of(curves: tuple[Curve, ...], logarithmic: bool) -> bytes:
    """Cached, because the tab asks every few seconds and most runs have ended."""
    picture = io.BytesIO()
    with _DRAWING:
        figure_of(curves, logarithmic).savefig(picture, format="svg")
    return picture.getvalue()
