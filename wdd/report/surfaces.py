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

from wdd.report.canvas import Picture, legend_below, log_places, panels, plain, ticks
from wdd.report.grid import Cell, Plane
from wdd.report.wording import describe, symbol

_COLOUR_MAP = "viridis_r"
_PIXELS = 240
_MOST_ANNOTATED = 16
_BLANKS: dict[str, dict[str, Any]] = {
    "not run": {"facecolor": "white", "edgecolor": "0.75", "hatch": "////", "linewidth": 0},
    "diverged": {"facecolor": "#f6d5d0", "edgecolor": "#e59a90", "hatch": "xxx", "linewidth": 0},
}
_MARKS: dict[str, dict[str, Any]] = {
    "decay negligible": {"marker": "o", "markersize": 3, "markeredgewidth": 0.5},
    "best": {"marker": "*", "markersize": 8.5, "markeredgewidth": 0.5},
}
_MARK_COLOURS: dict[str, Any] = {"linestyle": "none", "markerfacecolor": "white", "markeredgecolor": "black"}


def heatmap(planes: list[Plane], error_name: str, *, interpolate: bool) -> Picture:
    """A panel for each plane, on one colour scale."""
    rows, columns = np.max([plane.shape for plane in planes], axis=0).clip(6, _MOST_ANNOTATED)
    size = (3.9, 3.3) if interpolate else (0.36 * columns + 1.0, 0.27 * rows + 1.15)
    figure, grid = panels(len(planes), size, 3 if len(planes) in (3, 5, 6) or len(planes) > 8 else 2)
    errors = [_errors(plane) for plane in planes]
    scale, is_capped = _colour_scale(np.concatenate([each[~np.isnan(each)] for each in errors]))
    entries: dict[str, Artist] = {}
    for axes, plane, values in zip(grid, planes, errors, strict=True):
        entries |= _panel(axes, plane, values, scale, interpolate)
    label = f"{error_name}, %".replace(" (", "\n(")
    bar = figure.colorbar(
        scale, ax=grid, label=label, extend="max" if is_capped else "neither", pad=0.02, aspect=26
    )
    bar.outline.set_visible(False)
    legend_below(figure, entries)
    return figure


def _errors(plane: Plane) -> np.ndarray:
    """Mean errors in percent, as (y, x), with NaN where a cell is missing or a seed diverged."""
    return plane.spread(plane.cells, np.array([np.nan if c.diverged else 100 * c.error for c in plane.cells]))


def _colour_scale(errors: np.ndarray) -> tuple[ScalarMappable, bool]:
    """A scale that a few very bad cells cannot stretch until all the good ones look alike."""
    lowest, median, highest = np.quantile(errors if len(errors) else [0, 100], [0, 0.5, 1])
    top = max(lowest + 0.1, min(highest, lowest + max(3 * (median - lowest), 3)))
    return ScalarMappable(Normalize(lowest, top), _COLOUR_MAP), bool(top < highest)


def bilinear(
    errors: np.ndarray, xs: np.ndarray, ys: np.ndarray, at_x: np.ndarray, at_y: np.ndarray
) -> np.ndarray:
    """Each pixel as a weighted mean of the known cells around it, so that none overshoots."""
    across = np.array([np.interp(at_x, xs, unit) for unit in np.eye(len(xs))])
    down = np.array([np.interp(at_y, ys, unit) for unit in np.eye(len(ys))]).T
    with np.errstate(invalid="ignore"):
        return (down @ np.nan_to_num(errors) @ across) / (down @ ~np.isnan(errors) @ across)


def _panel(
    axes: Axes, plane: Plane, errors: np.ndarray, scale: ScalarMappable, interpolate: bool
) -> dict[str, Artist]:
    """Draw one plane, and return its legend. Figure 4's cells are of one size, to hold a number."""
    xs, ys = (log_places(axis) if interpolate else np.arange(len(axis)) for axis in (plane.xs, plane.ys))
    x_edges, y_edges = _edges(xs), _edges(ys)
    colours: dict[str, Any] = {"norm": scale.norm, "cmap": scale.cmap}
    if interpolate:
        extent = (x_edges[0], x_edges[-1], y_edges[0], y_edges[-1])
        pixels = bilinear(
            errors, xs, ys, np.linspace(*extent[:2], _PIXELS), np.linspace(*extent[2:], _PIXELS)
        )
        axes.imshow(pixels, extent=extent, origin="lower", aspect="auto", interpolation="nearest", **colours)
    else:
        axes.pcolormesh(x_edges, y_edges, errors, edgecolors="white", linewidth=0.4, **colours)
        if max(plane.shape) <= _MOST_ANNOTATED:
            _annotate(axes, plane, scale)
    axes.set_xticks(*ticks(plane.xs, xs, most=12), rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(*ticks(plane.ys, ys, most=16))
    axes.set(xlabel=plain(symbol(plane.x)), ylabel=plain(symbol(plane.y)))
    axes.set(xlim=x_edges[[0, -1]], ylim=y_edges[[0, -1]])
    axes.set_title(plain(plane.method.label, describe(plane.method.held(plane.x, plane.y))))
    axes.spines[:].set_visible(False)
    # In Figure 4 the marks sit in a corner, clear of the numbers.
    mark_xs, mark_ys = (xs, ys) if interpolate else (xs + 0.37, ys + 0.31)
    return _blanks(axes, plane, errors, x_edges, y_edges) | _marks(axes, plane, mark_xs, mark_ys)


def _edges(places: np.ndarray) -> np.ndarray:
    padded = np.concatenate([[2 * places[0] - places[1]], places, [2 * places[-1] - places[-2]]])
    return (padded[:-1] + padded[1:]) / 2


def _annotate(axes: Axes, plane: Plane, scale: ScalarMappable) -> None:
    for cell in plane.cells:
        if cell.runs:
            is_dark = not cell.diverged and 100 * cell.error > np.interp(0.45, (0, 1), scale.get_clim())
            row, column = plane.place(cell)
            look: dict[str, Any] = {"ha": "center", "va": "center_baseline", "size": 7, "in_layout": False}
            axes.text(column, row - 0.05, _cell_text(cell), color="white" if is_dark else "black", **look)


def _cell_text(cell: Cell) -> str:
    if cell.diverged:
        return f"{cell.diverged}/{len(cell.runs)}"
    return f"({100 * cell.error:.1f})" if cell.pending else f"{100 * cell.error:.1f}"


def _blanks(
    axes: Axes, plane: Plane, errors: np.ndarray, xs: np.ndarray, ys: np.ndarray
) -> dict[str, Artist]:
    """Cover the cells that have no error. `xs` and `ys` are the cells' edges."""
    diverged = {plane.place(cell) for cell in plane.cells if cell.diverged}
    boxes: dict[str, list[Rectangle]] = {}
    for row, column in np.argwhere(np.isnan(errors)):
        box = Rectangle((xs[column], ys[row]), xs[column + 1] - xs[column], ys[row + 1] - ys[row])
        boxes.setdefault("diverged" if (row, column) in diverged else "not run", []).append(box)
    for name, some in boxes.items():
        axes.add_collection(PatchCollection(some, **_BLANKS[name]))
    return {name: Patch(**_BLANKS[name]) for name in boxes}


def _marks(axes: Axes, plane: Plane, xs: np.ndarray, ys: np.ndarray) -> dict[str, Artist]:
    marked = {
        "best": [
            cell for cell in plane.cells if cell is plane.method.best and cell.diverged < len(cell.runs)
        ],
        "decay negligible": [cell for cell in plane.cells if cell.negligible],
    }
    for name, cells in marked.items():
        places = np.array([plane.place(cell) for cell in cells], dtype=int).reshape(-1, 2)
        axes.plot(xs[places[:, 1]], ys[places[:, 0]], **_MARKS[name], **_MARK_COLOURS)
    return {name: Line2D([], [], **_MARKS[name], **_MARK_COLOURS) for name, cells in marked.items() if cells}
