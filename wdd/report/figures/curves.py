"""Logged values over the course of training: the paper's Figures 1a and 2."""

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullFormatter

from wdd.decay.wording import number
from wdd.report.comparison import Comparison, matched_cells
from wdd.report.figures.axes import score_axis
from wdd.report.figures.canvas import Look, Picture, looks, plain
from wdd.report.figures.scores import DIVERGED, diverged_key, line_of, main_axis, method_label
from wdd.report.grid import WEIGHT_DECAY, Cell, Experiment, Method
from wdd.report.sorting import group
from wdd.report.wording import describe, listed
from wdd.runs.tables import Runs

_MOST_PANELS = 12


def _logged(runs: Runs, cell: Cell, tag: str, clock: str) -> pd.DataFrame:
    """A column for each of the cell's runs that logged `tag`, by `clock`: "epoch" or "step", from 1."""
    tables = {run.folder: runs.metrics_of(run.folder) for run in cell.runs.values()}
    columns = {
        folder: pd.Series(table[tag].to_numpy(), table[clock].to_numpy() + 1)
        for folder, table in tables.items()
        if tag in table.column_names
    }
    return pd.DataFrame(columns, dtype=float).replace([np.inf, -np.inf], np.nan)


def effective_decay(
    experiment: Experiment, leads: list[Comparison], runs: Runs, width: float | None
) -> Picture | None:
    """Figure 1a: the logged effective factor, at the setting where the methods differ most."""
    figure = Picture.of_panels(1, (4.6, 2.9), 1, width)
    (axes,) = figure.axes
    gaps = [gap for lead in leads for gap in lead.by_setting if gap.verdict != "no verdict"]
    widest = max(gaps, key=lambda gap: gap.weight, default=None)
    entries: dict[str, Artist] = {}
    look_of = looks(experiment.methods)
    for method in experiment.methods:
        cells = sorted(method.cells, key=lambda cell: cell.rank)
        if widest and widest.cells:
            there = widest.cells[0]
            matched = [own for own, other in matched_cells(method, widest.method) if other is there]
            same_decay = [c for c in cells if c.point.get(WEIGHT_DECAY) == there.point.get(WEIGHT_DECAY)]
            cells = matched + same_decay + cells
        for cell in cells:
            factors = _logged(runs, cell, "decay/effective", experiment.clock).mean(axis=1)
            if len(factors := factors[factors > 0]):
                shown = {flag: v for flag, v in cell.point.items() if flag in (*method.axes, WEIGHT_DECAY)}
                entries[plain(method.title, describe(shown))] = _line(axes, factors, look_of[method])
                break
        else:
            entries[f"{plain(method.title)}: not drawn, as it logged no decay"] = Line2D(
                [], [], linestyle="none"
            )
    if not axes.lines:
        return None
    low, high = np.log10(axes.dataLim.intervaly)
    axes.set_ylim(10 ** np.floor(low - 0.05), 10 ** np.ceil(high + 0.05))  # whole decades, which have labels
    axes.set_yscale("log")
    axes.set(xlabel=experiment.clock, ylabel="effective decay factor, d / lr")
    axes.yaxis.set_major_formatter(lambda value, _: number(value))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(True, axis="y")
    is_tuned = any(method.axes for method in experiment.methods)
    where = " where the methods differ most" if widest else " at each method's best setting"
    figure.title(axes, f"Effective decay{where}" if is_tuned else "Effective decay")
    figure.legend_below(entries)
    return figure


def score_curves(experiment: Experiment, runs: Runs, width: float | None) -> Picture | None:
    """Figure 2: the metric during training, with a panel for each value of the main axis."""
    flag, metric = main_axis(experiment), experiment.metric
    rows = {method: line_of(method, flag) for method in experiment.methods}
    longest, look_of = max(map(len, rows.values())), looks(experiment.methods)
    # Methods may each have a range of their own, so a panel holds the n-th value of each.
    ranks = np.unique(np.linspace(0, longest - 1, min(longest, _MOST_PANELS)).round().astype(int))
    size = (3.1, 2.6) if longest > 1 else (4.6, 2.9)
    across = 2 if len(ranks) == 4 else 3 if len(ranks) < 10 else 4
    figure = Picture.of_panels(len(ranks), size, across, width, sharey=True)
    finals = []
    for axes, rank in zip(figure.axes, ranks, strict=True):
        # A method with one setting is what the others are measured against, so it is in every panel.
        cells = {
            method: row[rank if len(row) > 1 else 0]
            for method, row in rows.items()
            if rank < len(row) or len(row) == 1
        }
        for place, (method, cell) in enumerate(cells.items()):
            scores = metric.scale * _logged(runs, cell, metric.tag, experiment.clock)
            finals += _band(axes, scores.dropna(), cell, look_of[method], place)
        figure.title(axes, _panel_title(cells, flag), 0.5)
        axes.set_xlabel(experiment.clock)
    if not finals:
        return None
    score_axis(figure.axes, experiment, finals)
    entries: dict[str, Artist] = {
        method_label(method, flag): Line2D([], [], **look_of[method].line) for method in rows
    }
    if any(cell.diverged for row in rows.values() for cell in row):
        entries["a seed diverged"] = diverged_key()
    figure.legend_below(entries)
    return figure


def _panel_title(cells: dict[Method, Cell], flag: str | None) -> str:
    """The value that most methods have in this panel, and below it any other method's."""
    if flag is None:
        return "Score during training"
    placed = [method for method, cell in cells.items() if flag in cell.point]
    by_value = group(placed, lambda method: describe({flag: cells[method].point[flag]}))
    values = sorted(by_value, key=lambda value: -len(by_value[value]))
    lines = [f"{listed(plain(m.title) for m in by_value[value])}: {plain(value)}" for value in values]
    if values and 2 * len(by_value[values[0]]) > len(placed):
        lines[0] = plain(values[0])
    return "\n".join(lines)


def _band(axes: Axes, scores: pd.DataFrame, cell: Cell, look: Look, place: int) -> list[float]:
    """Draw the mean over seeds in their range, and return its last value, if it has one.

    The curve ends where the first seed's does: the mean of the survivors would flatter the method.
    """
    colour, mean = look.colour, scores.mean(axis=1)
    if len(scores):
        _line(axes, mean, look)
        axes.fill_between(
            scores.index, scores.min(axis=1), scores.max(axis=1), color=colour, alpha=0.18, linewidth=0
        )
        if cell.diverged:
            axes.plot(mean.index[-1], mean.iloc[-1], color=colour, **DIVERGED)
    elif cell.diverged:
        axes.plot(0.04 * place, 1, transform=axes.transAxes, color=colour, **DIVERGED)
    return mean.tolist()[-1:]


def _line(axes: Axes, values: pd.Series, look: Look) -> Line2D:
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10], min_n_ticks=1))
    return axes.plot(values.index, values, marker="o" if len(values) == 1 else "", **look.line)[0]
