"""Figures, tables and verdicts from runs. Each function takes what `wdd.load_runs` returns.

Errors and differences are fractions. `metric` is "final", or "lowest" for the best epoch's test error.
"""

from typing import TYPE_CHECKING

# pandas and matplotlib load inside the functions, so that `wdd report --help` need not wait for them.
if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from wdd.runs.tables import Runs

__all__ = ["best_settings", "cells", "heatmaps", "line_plots", "separability", "verdicts"]

MARGIN = 0.01


def verdicts(runs: "Runs", *, metric: str = "final", margin: float = MARGIN) -> "DataFrame":
    """A row for each comparison that bears on one of the paper's claims."""
    return _table("verdicts", runs, metric, margin)


def separability(runs: "Runs", *, metric: str = "final", margin: float = MARGIN) -> "DataFrame":
    """A row for each method's grid: the slope of its valley, and the error lost by tuning one at a time."""
    return _table("separability", runs, metric, margin)


def best_settings(runs: "Runs", *, metric: str = "final") -> "DataFrame":
    """A row for each method: its best setting, the error to expect there, and a `fit` command."""
    return _table("best", runs, metric, MARGIN)


def cells(runs: "Runs", *, metric: str = "final") -> "DataFrame":
    """A row for each method and setting, with its error over seeds."""
    return _table("cells", runs, metric, MARGIN)


def heatmaps(runs: "Runs", *, metric: str = "final", interpolate: bool = False) -> "list[Figure]":
    """The paper's Figure 4 or, interpolated, Figure 3: one for each experiment and pair of axes."""
    from wdd.report.experiments import find_experiments
    from wdd.report.figures import draw_heatmaps

    return [
        drawn.picture
        for experiment in find_experiments(runs, metric)
        for drawn in draw_heatmaps(experiment, metric, interpolate=interpolate)
    ]


def line_plots(runs: "Runs", *, metric: str = "final") -> "list[Figure]":
    """The paper's Figures 1a, 1b and 2, for each experiment that has the runs for them."""
    from wdd.report.curves import History
    from wdd.report.experiments import find_experiments
    from wdd.report.figures import draw_curves

    history = History(runs)
    return [
        drawn.picture
        for experiment in find_experiments(runs, metric)
        for drawn in draw_curves(experiment, history, metric)
    ]


def _table(name: str, runs: "Runs", metric: str, margin: float) -> "DataFrame":
    from wdd.report.analysis import analyse, table

    return table(name, analyse(runs, metric, margin), metric)
