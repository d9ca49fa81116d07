"""Comparisons, tables and figures from runs. Each function takes what `wdd.load_runs` returns.

Their other arguments are the options of `wdd report`:

- `metric`: "final", "lowest" or a logged tag.
- `margin`: the smallest gap that matters. Errors and their gaps are fractions, so 0.01 is one point.
- `baseline`: the name of the method that the others are compared with.
- `labels`: a name to show for any method, by its own name.
- `width`: a figure's width in inches. Figures follow matplotlib's current style.
"""

from typing import TYPE_CHECKING, Any

from wdd.errors import require

# pandas and matplotlib load inside the functions, so that `wdd report --help` need not wait for them.
if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from wdd.report.analysis import Analysis
    from wdd.runs.tables import Runs

__all__ = [
    "best_settings",
    "cells",
    "compare",
    "comparison_plots",
    "conclusions",
    "heatmaps",
    "line_plots",
    "separability",
    "verdicts",
]

Labels = dict[str, str] | None


def compare(
    runs: "Runs",
    method: str | None = None,
    baseline: str | None = None,
    *,
    metric: str = "final",
    margin: float | None = None,
) -> "DataFrame":
    """The rows of comparisons.csv: `method` (by default, every other) minus `baseline`, each at its best."""
    from wdd.report.frames import frame

    analyses = _analyse(runs, metric=metric, margin=margin, baseline=baseline, method=method)
    table = frame("comparisons", analyses)
    require(
        len(table) or not method,
        f"{method} cannot be compared with {baseline or 'the first method'}: it must be another method of "
        "the same experiment, and the experiments are "
        + "; ".join(each.experiment.title for each in analyses),
    )
    return table


def conclusions(
    runs: "Runs",
    *,
    baseline: str | None = None,
    metric: str = "final",
    margin: float | None = None,
    labels: Labels = None,
) -> str:
    """The sentences that the page opens with."""
    from wdd.report.answer import as_text

    analyses = _analyse(runs, metric=metric, margin=margin, baseline=baseline, labels=labels or {})
    return "\n\n".join(part for analysis in analyses for part in as_text(analysis, titled=len(analyses) > 1))


def verdicts(runs: "Runs", *, metric: str = "final", margin: float | None = None) -> "DataFrame":
    """A row for each comparison that bears on one of the paper's claims."""
    return _frame("verdicts", runs, metric, margin)


def separability(runs: "Runs", *, metric: str = "final", margin: float | None = None) -> "DataFrame":
    """A row for each method and pair of tuned settings: whether the two can be tuned one at a time."""
    return _frame("separability", runs, metric, margin)


def best_settings(runs: "Runs", *, metric: str = "final") -> "DataFrame":
    """A row for each method: its best setting, the score to expect there, and a `fit` command."""
    return _frame("best", runs, metric)


def cells(runs: "Runs", *, metric: str = "final") -> "DataFrame":
    """A row for each method and setting, with its score over seeds."""
    return _frame("cells", runs, metric)


def comparison_plots(
    runs: "Runs",
    *,
    baseline: str | None = None,
    metric: str = "final",
    margin: float | None = None,
    labels: Labels = None,
    width: float | None = None,
) -> "list[Figure]":
    """The figure that the page opens with, for each experiment of several methods."""
    from wdd.report.figures import draw_answer

    analyses = _analyse(runs, metric=metric, margin=margin, baseline=baseline, labels=labels or {})
    return [drawn.picture for analysis in analyses for drawn in draw_answer(analysis, width)]


def heatmaps(
    runs: "Runs",
    *,
    metric: str = "final",
    interpolate: bool = False,
    labels: Labels = None,
    width: float | None = None,
) -> "list[Figure]":
    """The paper's Figure 4 or, interpolated, Figure 3: one for each experiment and pair of axes."""
    from wdd.report.figures import draw_heatmaps

    analyses = _analyse(runs, metric=metric, labels=labels or {})
    return [
        drawn.picture for each in analyses for drawn in draw_heatmaps(each, width, interpolate=interpolate)
    ]


def line_plots(
    runs: "Runs", *, metric: str = "final", labels: Labels = None, width: float | None = None
) -> "list[Figure]":
    """The paper's Figures 1a, 1b and 2, for each experiment that has the runs for them."""
    from wdd.report.figures import draw_curves

    analyses = _analyse(runs, metric=metric, labels=labels or {})
    return [drawn.picture for analysis in analyses for drawn in draw_curves(analysis, runs, width)]


def _analyse(runs: "Runs", **question: Any) -> "list[Analysis]":
    from wdd.report.analysis import analyse
    from wdd.report.experiments import Question

    return analyse(runs, Question(**question))


def _frame(name: str, runs: "Runs", metric: str, margin: float | None = None) -> "DataFrame":
    from wdd.report.frames import frame

    return frame(name, _analyse(runs, metric=metric, margin=margin))
