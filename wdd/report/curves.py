"""The paper's line plots: Figures 1a, 1b and 2."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from wdd.report.canvas import Picture, legend_below, line_style, log_places, panels, plain, ticks
from wdd.report.grid import WEIGHT_DECAY, Cell, Experiment, Method
from wdd.report.wording import describe, symbol
from wdd.runs.tables import Runs

_MOST_PANELS = 12
_DIVERGED: dict[str, Any] = {"marker": "x", "linestyle": "none", "markersize": 6, "clip_on": False}


@dataclass(frozen=True)
class History:
    """The logged values of runs, by epoch."""

    runs: Runs

    @cached_property
    def _rows(self) -> dict:
        return self.runs.epochs.groupby("run").indices

    def of(self, cell: Cell, tag: str) -> pd.DataFrame:
        """A row for each epoch, counted from 1, and a column for each of the cell's runs."""
        epochs = self.runs.epochs
        columns = {}
        for run in cell.runs.values() if tag in epochs else ():
            rows = self._rows.get(run.folder, [])
            columns[run.folder] = pd.Series(
                epochs[tag].to_numpy()[rows], epochs["epoch"].to_numpy()[rows] + 1
            )
        return pd.DataFrame(columns, dtype=float)


def effective_decay(experiment: Experiment, history: History) -> Picture | None:
    """Figure 1a: the logged effective factor by epoch, at each method's best setting that has decay."""
    figure, (axes,) = panels(1, (4.6, 2.9), 1)
    entries: dict[str, Artist] = {}
    for index, method in enumerate(experiment.methods):
        decayed = [cell for cell in method.ended if cell.point.get(WEIGHT_DECAY)]
        if not decayed:
            continue
        cell = method.best if method.best in decayed else min(decayed, key=lambda cell: cell.error)
        factors = history.of(cell, "decay/effective").mean(axis=1)
        factors = factors[np.isfinite(factors) & (factors > 0)]
        if len(factors):
            shown = {flag: v for flag, v in cell.point.items() if flag in (*method.axes, WEIGHT_DECAY)}
            (entries[plain(method.label, describe(shown))],) = _line(axes, factors, index)
    axes.set(xlabel="epoch", ylabel="effective decay factor, d / lr", yscale="log")
    legend_below(figure, entries)
    return figure if entries else None


def main_axis(experiment: Experiment) -> str | None:
    """λ if it varies, and otherwise the first axis that does."""
    varied = [flag for method in experiment.methods for flag in method.axes]
    return WEIGHT_DECAY if WEIGHT_DECAY in varied else next(iter(varied), None)


def error_by_setting(experiment: Experiment, error_name: str) -> Picture | None:
    """Figure 1b: each method's error along the main axis, with its other axes at their best."""
    flag = main_axis(experiment)
    if flag is None:
        return None
    values = sorted({cell.point[flag] for method in experiment.methods for cell in method.along(flag)})
    if not values:
        return None
    places = dict(zip(values, log_places(values), strict=True))
    figure, (axes,) = panels(1, (5.2, 3.1), 1)
    entries: dict[str, Artist] = {}
    for index, method in enumerate(experiment.methods):
        cells, style = method.along(flag), line_style(index)
        x = np.array([places[cell.point[flag]] for cell in cells])
        # A missing or diverged cell is a gap in the line.
        errors = [cell.errors if cell.runs and not cell.diverged else [np.nan] for cell in cells]
        means, *ends = ([100 * reduce(each) for each in errors] for reduce in (fmean, min, max))
        (entries[_label(method, flag)],) = axes.plot(x, means, "o", markersize=4, **style)
        axes.plot([x, x], ends, color=style["color"], linewidth=0.8, marker="_", markeredgewidth=0.8)
        _mark(axes, x, np.array(means), cells, index)
    if any(cell.negligible for cell in experiment.cells):
        entries["decay negligible"] = Line2D(
            [], [], color="0.3", linestyle="none", marker="o", mfc="white", ms=4
        )
    if any(cell.diverged for method in experiment.methods for cell in method.along(flag)):
        entries["diverged"] = Line2D([], [], color="0.3", **_DIVERGED)
    axes.set_xticks(*ticks(values, np.array(list(places.values())), most=9))
    axes.set(xlabel=plain(symbol(flag)), ylabel=f"{error_name}, %".replace(" (", "\n("))
    axes.grid(axis="y", color="0.92")
    legend_below(figure, entries)
    return figure


def _mark(axes: Axes, x: np.ndarray, y: np.ndarray, cells: list[Cell], index: int) -> None:
    """Hollow out the cells with negligible decay, and put a cross above those that diverged."""
    colour = line_style(index)["color"]
    if hollow := [at for at, cell in enumerate(cells) if cell.negligible]:
        axes.plot(x[hollow], y[hollow], "o", color=colour, markerfacecolor="white", markersize=4, zorder=3)
    if crossed := [at for at, cell in enumerate(cells) if cell.diverged]:
        height = [1 - 0.04 * (index % 6)] * len(crossed)
        axes.plot(x[crossed], height, transform=axes.get_xaxis_transform(), color=colour, **_DIVERGED)


def error_by_epoch(experiment: Experiment, history: History) -> Picture | None:
    """Figure 2: test error by epoch, with a panel for each value of the main axis."""
    flag = main_axis(experiment) or WEIGHT_DECAY
    rows = [method.along(flag) or [method.best] for method in experiment.methods]
    longest = max(map(len, rows))
    # Methods may each have a range of their own, so a panel holds the n-th value of each.
    ranks = np.unique(np.linspace(0, longest - 1, min(longest, _MOST_PANELS)).round().astype(int))
    size = (2.9, 2.4) if longest > 1 else (4.6, 2.9)
    figure, grid = panels(len(ranks), size, 3 if len(ranks) < 10 else 4, sharey=True)
    for axes, rank in zip(grid, ranks, strict=True):
        cells = {index: row[rank] for index, row in enumerate(rows) if rank < len(row)}
        _panel(axes, cells, flag, lambda cell: 100 * history.of(cell, "test/error"))
    entries: dict[str, Artist] = {
        _label(method, flag): Line2D([], [], **line_style(index))
        for index, method in enumerate(experiment.methods)
    }
    if any(cell.diverged for row in rows for cell in row):
        entries["a seed diverged"] = Line2D([], [], color="0.3", **_DIVERGED)
    legend_below(figure, entries)
    return figure if any(axes.collections for axes in grid) else None


def _panel(axes: Axes, cells: dict[int, Cell], flag: str, errors_of: Callable[[Cell], pd.DataFrame]) -> None:
    settings = {
        index: plain(describe({flag: cell.point[flag]}) if flag in cell.point else "")
        for index, cell in cells.items()
    }
    for index, cell in cells.items():
        # The curve ends where the first seed does: the mean of the survivors would flatter the method.
        errors, colour = errors_of(cell).dropna(), line_style(index)["color"]
        if len(errors):
            mean = errors.mean(axis=1)
            _line(axes, mean, index)
            band = errors.min(axis=1), errors.max(axis=1)
            axes.fill_between(errors.index, *band, color=colour, alpha=0.18, linewidth=0)
            if cell.diverged:
                axes.plot(mean.index[-1], mean.iloc[-1], color=colour, **_DIVERGED)
        elif cell.diverged:
            axes.plot(0, 1, transform=axes.transAxes, color=colour, **_DIVERGED)
    if len(set(settings.values())) == 1:
        axes.set_title(next(iter(settings.values())))
    else:
        keys = [Line2D([], [], **line_style(index)) for index in cells]
        look: dict[str, Any] = {"ncols": 2, "labelspacing": 0.2, "columnspacing": 1, "borderaxespad": 0}
        axes.legend(keys, settings.values(), loc="lower center", bbox_to_anchor=(0.5, 1), **look)
    is_first = axes.get_subplotspec().is_first_col()  # type: ignore[union-attr]
    axes.set(xlabel="epoch", ylabel="test error, %" if is_first else "")
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)


def _line(axes: Axes, by_epoch: pd.Series, index: int) -> list[Line2D]:
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10], min_n_ticks=1))
    return axes.plot(by_epoch.index, by_epoch, marker="o" if len(by_epoch) == 1 else "", **line_style(index))


def _label(method: Method, flag: str) -> str:
    return plain(method.label, describe(method.held(flag)))
