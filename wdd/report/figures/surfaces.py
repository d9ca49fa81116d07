"""The paper's heatmaps: Figure 3, interpolated, and Figure 4, cell by cell."""

from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PatchCollection
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from wdd.report.figures.axes import axis_label, log_places, metric_label, ticks
from wdd.report.figures.canvas import SIDE_BY_SIDE, Picture, plain
from wdd.report.grid import Cell, Experiment, Plane
from wdd.report.metric import Metric
from wdd.report.wording import describe

_PIXELS = 240
_MOST_ANNOTATED = 16
_INCHES_FOR_A_NUMBER = 0.33
_MARGINS = 1.1  # inches of a panel that its ticks and labels take
_BLANKS: dict[str, dict[str, Any]] = {
    "not run": {"facecolor": "white", "edgecolor": "0.75", "hatch": "////", "linewidth": 0},
    "diverged": {"facecolor": "#f6d5d0", "edgecolor": "#e59a90", "hatch": "xxx", "linewidth": 0},
}
_MARKS: dict[str, dict[str, Any]] = {
    "decay negligible": {"marker": "o", "markersize": 3, "markeredgewidth": 0.5},
    "best": {"marker": "*", "markersize": 8, "markeredgewidth": 0.5},
}
_MARK_COLOURS: dict[str, Any] = {"linestyle": "none", "markerfacecolor": "white", "markeredgecolor": "black"}


def heatmap(
    experiment: Experiment, planes: list[Plane], width: float | None, *, interpolate: bool
) -> Picture:
    """A panel for each plane, on one colour scale."""
    metric = experiment.metric
    rows, columns = np.max([plane.shape for plane in planes], axis=0).clip(5, _MOST_ANNOTATED)
    size = (3.9, 3.3) if interpolate else (0.42 * columns + _MARGINS + 0.4, 0.3 * rows + 1.2)
    across = 3 if len(planes) in (3, 5, 6) or len(planes) > 8 else 2
    figure = Picture.of_panels(len(planes), size, across, width, narrowest=0.8 * size[0])
    scores = [_scores(plane, metric) for plane in planes]
    known = np.concatenate([each[~np.isnan(each)] for each in scores])
    scale, is_capped = _colour_scale(known, metric.scale * experiment.margin)
    entries: dict[str, Artist] = {}
    for axes, plane, values in zip(figure.axes, planes, scores, strict=True):
        has_room = figure.panel_width - _MARGINS >= _INCHES_FOR_A_NUMBER * len(plane.xs)
        has_numbers = has_room and not interpolate and max(plane.shape) <= _MOST_ANNOTATED
        entries |= _panel(axes, plane, values, scale, interpolate, has_numbers)
        figure.title(axes, plain(plane.method.title, describe(plane.method.held(plane.x, plane.y))))
        if has_numbers:
            _annotate(axes, plane, scale, metric)
    is_narrow = width is not None and width < SIDE_BY_SIDE
    figure.set_figheight(figure.get_figheight() + 0.5 * is_narrow)
    bar = figure.colorbar(
        scale,
        ax=figure.axes,
        label=metric_label(metric),
        location="bottom" if is_narrow else "right",
        extend="max" if is_capped else "neither",
        pad=0.02,
        aspect=26,
    )
    bar.outline.set_visible(False)
    figure.legend_below(entries)
    return figure


def _scores(plane: Plane, metric: Metric) -> np.ndarray:
    """Mean scores as (y, x), with NaN where a cell is missing or a seed diverged."""
    means = np.array([np.nan if cell.diverged else cell.score for cell in plane.cells])
    return plane.spread(plane.cells, metric.scale * means)


def _colour_scale(scores: np.ndarray, margin: float) -> tuple[ScalarMappable, bool]:
    """A scale that a few very bad cells cannot stretch until all the good ones look alike."""
    lowest, median, highest = np.quantile(scores if len(scores) else [0, 1], [0, 0.5, 1])
    top = max(lowest + margin / 10, min(highest, lowest + 3 * max(median - lowest, margin)))
    return ScalarMappable(Normalize(lowest, top)), bool(top < highest)


def bilinear(
    scores: np.ndarray, xs: np.ndarray, ys: np.ndarray, at_x: np.ndarray, at_y: np.ndarray
) -> np.ndarray:
    """Each pixel as a weighted mean of the known cells around it, so that none overshoots."""
    across = np.array([np.interp(at_x, xs, unit) for unit in np.eye(len(xs))])
    down = np.array([np.interp(at_y, ys, unit) for unit in np.eye(len(ys))]).T
    with np.errstate(invalid="ignore"):
        return (down @ np.nan_to_num(scores) @ across) / (down @ ~np.isnan(scores) @ across)


def _panel(
    axes: Axes, plane: Plane, scores: np.ndarray, scale: ScalarMappable, interpolate: bool, has_numbers: bool
) -> dict[str, Artist]:
    """Draw one plane, and return its legend. Figure 4's cells are of one size, to hold a number."""
    xs, ys = (log_places(axis) if interpolate else np.arange(len(axis)) for axis in (plane.xs, plane.ys))
    x_edges, y_edges = _edges(xs), _edges(ys)
    colours: dict[str, Any] = {"norm": scale.norm, "cmap": scale.cmap}
    if interpolate:
        extent = (x_edges[0], x_edges[-1], y_edges[0], y_edges[-1])
        pixels = bilinear(
            scores, xs, ys, np.linspace(*extent[:2], _PIXELS), np.linspace(*extent[2:], _PIXELS)
        )
        axes.imshow(pixels, extent=extent, origin="lower", aspect="auto", interpolation="nearest", **colours)
    else:
        axes.pcolormesh(x_edges, y_edges, scores, edgecolors="white", linewidth=0.4, **colours)
    axes.set_xticks(*ticks(plane.xs, xs, most=12), rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(*ticks(plane.ys, ys, most=16))
    axes.set(xlabel=axis_label(plane.x), ylabel=axis_label(plane.y))
    axes.set(xlim=x_edges[[0, -1]], ylim=y_edges[[0, -1]])
    axes.grid(False)
    axes.spines[:].set_visible(False)
    # Beside numbers, each kind of mark has a top corner of its own.
    marks = _marks(axes, plane, xs, ys + 0.3 * has_numbers, 0.34 * has_numbers)
    return _blanks(axes, plane, scores, x_edges, y_edges) | marks


def _edges(places: np.ndarray) -> np.ndarray:
    padded = np.concatenate([[2 * places[0] - places[1]], places, [2 * places[-1] - places[-2]]])
    return (padded[:-1] + padded[1:]) / 2


def _annotate(axes: Axes, plane: Plane, scale: ScalarMappable, metric: Metric) -> None:
    look: dict[str, Any] = {"ha": "center", "va": "center_baseline", "size": "x-small", "in_layout": False}
    for cell in plane.cells:
        if cell.runs:
            red, green, blue, _ = scale.to_rgba(np.array(metric.scale * cell.score))
            is_dark = not cell.diverged and 0.3 * red + 0.6 * green + 0.1 * blue < 0.5
            row, column = plane.place(cell)
            axes.text(
                column, row - 0.1, _cell_text(cell, metric), color="white" if is_dark else "black", **look
            )


def _cell_text(cell: Cell, metric: Metric) -> str:
    if cell.diverged:
        return f"{cell.diverged}/{len(cell.runs)}"
    text = f"{100 * cell.score:.1f}" if metric.is_error else f"{cell.score:z#.3g}".rstrip(".")
    return f"({text})" if cell.pending else text


def _blanks(
    axes: Axes, plane: Plane, scores: np.ndarray, xs: np.ndarray, ys: np.ndarray
) -> dict[str, Artist]:
    """Cover the cells that have no score. `xs` and `ys` are the cells' edges."""
    diverged = {plane.place(cell) for cell in plane.cells if cell.diverged}
    boxes: dict[str, list[Rectangle]] = {}
    for row, column in np.argwhere(np.isnan(scores)):
        box = Rectangle((xs[column], ys[row]), xs[column + 1] - xs[column], ys[row + 1] - ys[row])
        boxes.setdefault("diverged" if (row, column) in diverged else "not run", []).append(box)
    for name, some in boxes.items():
        axes.add_collection(PatchCollection(some, **_BLANKS[name]))
    return {name: Patch(**_BLANKS[name]) for name in boxes}


def _marks(axes: Axes, plane: Plane, xs: np.ndarray, ys: np.ndarray, apart: float) -> dict[str, Artist]:
    marked = {
        "best": [
            cell for cell in plane.cells if cell is plane.method.best and cell.diverged < len(cell.runs)
        ],
        "decay negligible": [cell for cell in plane.cells if cell.negligible],
    }
    for (name, cells), shift in zip(marked.items(), (apart, -apart), strict=True):
        rows, columns = np.array([plane.place(cell) for cell in cells], dtype=int).reshape(-1, 2).T
        axes.plot(xs[columns] + shift, ys[rows], **_MARKS[name], **_MARK_COLOURS)
    return {name: Line2D([], [], **_MARKS[name], **_MARK_COLOURS) for name, cells in marked.items() if cells}
