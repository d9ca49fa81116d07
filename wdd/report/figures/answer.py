"""The figure that shows a report's answer: the scores, and the gaps between them."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from wdd.report.comparison import Comparison, Gap
from wdd.report.figures.axes import magnify
from wdd.report.figures.canvas import SIDE_BY_SIDE, Look, Picture, looks, plain
from wdd.report.figures.scores import DIVERGED, diverged_key, score_panel
from wdd.report.grid import Experiment

_BAND: dict[str, Any] = {"facecolor": "0.5", "alpha": 0.25, "linewidth": 0}
_MOST_SETTINGS = 6
_LABELS = 1.7  # inches of a panel that its rows' names and verdicts take
_INCHES_A_TICK = 0.3


def answer_figure(experiment: Experiment, leads: list[Comparison], width: float | None) -> Picture | None:
    """The scores, beside each leading comparison's gaps and their intervals."""
    if not leads:
        return None
    rows = [_gaps_shown(lead) for lead in leads]
    heights = [len(gaps) + 0.4 for gaps in rows]
    gaps_height = 0.24 * sum(heights) + 0.3 * len(leads) + 0.5
    width = width or 9.0
    if width >= SIDE_BY_SIDE:
        figure = Picture(width, max(2.6, gaps_height), columns=2)
        halves = figure.subfigures(1, 2, squeeze=False).flat
    else:
        figure = Picture(width, 2.2 + gaps_height)
        halves = figure.subfigures(2, 1, height_ratios=[2.2, gaps_height], squeeze=False).flat
    widest = max(leads[0].contrary, key=lambda gap: gap.weight, default=None)
    through = dict(zip((widest.method, widest.baseline), widest.cells or (), strict=True)) if widest else {}
    entries = score_panel(figure, halves[0].subplots(), experiment, through)
    panels = halves[1].subplots(len(leads), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    metric, margin = experiment.metric, experiment.metric.scale * experiment.margin
    for axes, lead, gaps in zip(panels, leads, rows, strict=True):
        figure.title(axes, f"{plain(lead.method.title)} against {plain(lead.baseline.title)}", margins=1.2)
        axes.axvspan(-margin, margin, **_BAND)
        _gap_panel(axes, gaps, looks(experiment.methods)[lead.method])
    units = ["points"] if metric.is_error else []
    if magnify(panels[0], "x", 0, 2 * margin, most_ticks=(figure.panel_width - _LABELS) / _INCHES_A_TICK):
        units.append("uneven scale")
    panels[-1].set_xlabel(f"gap in {plain(metric.name)}" + (f" ({', '.join(units)})" if units else ""))
    if any(any(gap.diverged) for gaps in rows for gap in gaps):
        entries["diverged"] = diverged_key()
    figure.legend_below(entries | {"gap too small to matter": Patch(**_BAND)})
    return figure


def _gaps_shown(comparison: Comparison) -> list[Gap]:
    parts = comparison.by_setting if comparison.is_tuned else []
    if len(parts) > _MOST_SETTINGS:
        parts = [max(parts, key=lambda gap: gap.weight)]
    return [*parts, comparison.at_best]


def _gap_panel(axes: Axes, gaps: list[Gap], look: Look) -> None:
    """A row for each gap: its scope, its interval and its verdict. A diverged run's score is not drawn."""
    scale, colour = gaps[0].experiment.metric.scale, look.colour
    for row, gap in enumerate(gaps):
        if any(gap.diverged):
            end = 0.95 if gap.diverged[0] >= gap.diverged[1] else 0.05
            axes.plot(end, row, transform=axes.get_yaxis_transform(), color=colour, **DIVERGED)
        else:
            axes.plot(scale * np.array(gap.interval), [row, row], color=colour, marker="|", linestyle="-")
            axes.plot(scale * gap.difference.mean, row, color=colour, marker=look.marker)
    axes.set_yticks(range(len(gaps)), [_row_name(gap) for gap in gaps])
    axes.set_ylim(len(gaps) - 0.4, -0.6)
    verdicts = axes.secondary_yaxis("right")
    verdicts.set_yticks(range(len(gaps)), [gap.reading for gap in gaps], fontweight="bold")
    for side in (axes, verdicts):
        side.tick_params(axis="y", length=0)
        side.spines[["left", "right"]].set_visible(False)


def _row_name(gap: Gap) -> str:
    if gap.cells:
        return plain(gap.scope.removeprefix("at ")).replace(", ", "\n")
    return "each at best" if gap.method.axes or gap.baseline.axes else ""
