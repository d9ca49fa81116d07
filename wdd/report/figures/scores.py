"""Final scores against a setting (the paper's Figure 1b)."""

from statistics import fmean
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from wdd.decay.wording import number
from wdd.report.figures.axes import axis_label, log_places, score_axis, ticks
from wdd.report.figures.canvas import Look, Picture, looks, plain
from wdd.report.grid import WEIGHT_DECAY, Cell, Experiment, Method
from wdd.report.wording import describe

DIVERGED: dict[str, Any] = {"marker": "x", "linestyle": "none", "markersize": 6, "clip_on": False}


def diverged_key() -> Line2D:
    return Line2D([], [], color=mpl.rcParams["text.color"], **DIVERGED)


def main_axis(experiment: Experiment) -> str | None:
    """λ if it varies, and otherwise the first axis that does."""
    varied = [flag for method in experiment.methods for flag in method.axes]
    return WEIGHT_DECAY if WEIGHT_DECAY in varied else next(iter(varied), None)


def line_of(method: Method, flag: str | None, through: Cell | None = None) -> list[Cell]:
    """A method's cells along `flag`, or its one best cell if it has no such axis."""
    return (method.along(flag, through=through) if flag else []) or [method.best]


def method_label(method: Method, flag: str | None, through: Cell | None = None) -> str:
    """Its title, and where its axes other than `flag` are held."""
    return plain(method.title, describe(method.held(flag or "", through=through)))


def score_by_setting(experiment: Experiment, width: float | None) -> Picture | None:
    """Figure 1b: each method's score along the main axis, with its other axes at their best."""
    if main_axis(experiment) is None:
        return None
    figure = Picture.of_panels(1, (5.2, 3.2), 1, width)
    figure.legend_below(score_panel(figure, figure.axes[0], experiment, {}))
    return figure


def score_panel(
    figure: Picture, axes: Axes, experiment: Experiment, through: dict[Method, Cell]
) -> dict[str, Artist]:
    """Draw each method's mean and range along the main axis, or side by side where there is none.

    A method's line passes through its cell in `through`, or else through its best.
    """
    flag, methods, scale = main_axis(experiment), experiment.methods, experiment.metric.scale
    rows = [line_of(method, flag, through.get(method)) for method in methods]
    values = sorted({cell.point[flag] for cells in rows for cell in cells if flag and flag in cell.point})
    places = dict(zip(values, log_places(values), strict=True))
    span = max(np.ptp(list(places.values()) or [0]), 0.1)
    inches = figure.panel_width - 0.8
    # Methods stand a little apart, so that their markers do not cover each other.
    nudge = min(0.11 * span / inches, 0.7 * span / max(map(len, rows)) / len(methods))
    entries: dict[str, Artist] = {}
    look_of = looks(methods)
    for index, (method, cells) in enumerate(zip(methods, rows, strict=True)):
        look = look_of[method]
        if flag is None:
            x = np.array([index])
        elif flag in cells[0].point:
            shift = nudge * (index - (len(methods) - 1) / 2)
            x = np.array([places[cell.point[flag]] + shift for cell in cells])
        else:  # the method has no such setting, so it is a level to compare with
            x = np.array([min(places.values(), default=0) - span / 6])
            axes.axhline(np.nan if cells[0].diverged else scale * cells[0].score, **look.line)
        entries[method_label(method, flag, through.get(method))] = _draw_cells(axes, x, cells, scale, look)
    drawn = [cell for cells in rows for cell in cells]
    ink = mpl.rcParams["text.color"]
    if any(cell.negligible for cell in drawn):
        entries["decay negligible"] = Line2D(
            [], [], color=ink, linestyle="none", marker="o", fillstyle="none"
        )
    if any(cell.diverged for cell in drawn):
        entries["diverged"] = diverged_key()
    axes.margins(x=0.06, y=0.08)
    if flag and values:
        letters = 2 + max(len(number(value)) for value in values)
        axes.set_xticks(
            *ticks(values, np.array(list(places.values())), most=max(1, int(14 * inches / letters)))
        )
        axes.set_xlabel(axis_label(flag))
    else:
        names = [plain(method.title) for method in methods]
        has_room = 0.08 * max(map(len, names)) * len(names) < figure.panel_width - 0.8
        axes.set_xticks(*((range(len(names)), names) if has_room else ([], [])))
        axes.set_xlim(-0.6, len(methods) - 0.4)
    score_axis([axes], experiment, [scale * cell.score for cell in drawn if cell.runs and not cell.diverged])
    better = " (lower is better)" if experiment.metric.lower_is_better else ""
    figure.title(axes, f"{'Best' if experiment.metric.option == 'lowest' else 'Final'} score{better}")
    return entries


def _draw_cells(axes: Axes, x: np.ndarray, cells: list[Cell], scale: int, look: Look) -> Line2D:
    """Means with their ranges. A missing or diverged cell breaks the line, and the latter gets a cross."""
    colour = look.colour
    scores = [cell.scores if cell.runs and not cell.diverged else [np.nan] for cell in cells]
    means, *ends = (scale * np.array([reduce(each) for each in scores]) for reduce in (fmean, min, max))
    (line,) = axes.plot(x, means, marker=look.marker, **look.line)
    axes.vlines(x, *ends, color=colour, linewidth=0.8)
    if hollow := [at for at, cell in enumerate(cells) if cell.negligible]:
        paper = axes.get_facecolor()
        axes.plot(x[hollow], means[hollow], look.marker, color=colour, markerfacecolor=paper, zorder=3)
    if crossed := [at for at, cell in enumerate(cells) if cell.diverged]:
        axes.plot(
            x[crossed], [1] * len(crossed), transform=axes.get_xaxis_transform(), color=colour, **DIVERGED
        )
    return line
