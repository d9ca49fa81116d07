"""Which figures an experiment gets, with their names and captions. `width` is in inches."""

from dataclasses import replace
from typing import NamedTuple

import matplotlib as mpl

from wdd.errors import require
from wdd.report.analysis import Analysis
from wdd.report.comparison import Comparison
from wdd.report.figures.answer import answer_figure
from wdd.report.figures.canvas import Picture, style
from wdd.report.figures.curves import effective_decay, score_curves
from wdd.report.figures.scores import score_by_setting
from wdd.report.figures.surfaces import heatmap
from wdd.report.grid import Experiment
from wdd.report.sorting import group
from wdd.report.wording import file_name
from wdd.runs.tables import Runs

_MOST_METHODS = 12
_WIDTHS = (3, 30)
_CAPTIONS = {
    "answer": "Scores are means, with bars from the lowest seed to the highest. Gaps have 95% intervals",
    "figure1a": "Figure 1a. The effective decay factor that the runs logged: the share d of each weight that "
    "a step removes, divided by that step's learning rate.",
    "figure1b": "Figure 1b. Scores along a log axis: means, with bars from the lowest seed to the highest. "
    "Any other setting is held at each method's best.",
    "figure2": "Figure 2. Scores during training: means, in a band from the lowest seed to the highest.",
    "figure3": "Figure 3. Mean scores on log axes, interpolated between the settings that were run. No "
    "point is shown as better or worse than all the settings around it.",
    "figure4": "Figure 4. The mean score at each setting. A number in brackets awaits more seeds; 2/5 "
    "means that two seeds of five diverged.",
}


class Drawn(NamedTuple):
    name: str
    caption: str
    picture: Picture


def draw_answer(analysis: Analysis, width: float | None) -> list[Drawn]:
    """The figure that the page opens with, if there are two methods to compare."""
    experiment, omission = _legible(analysis, width)
    with mpl.rc_context(style(width)):
        picture = answer_figure(experiment, analysis.leads, width)
    return [Drawn("answer", _answer_caption(analysis.leads) + omission, picture)] if picture else []


def _answer_caption(leads: list[Comparison]) -> str:
    caption = _CAPTIONS["answer"]
    if any(len(lead.by_setting) > 1 for lead in leads):
        caption += ", widened at single settings so that they all hold together"
    if any(lead.is_tuned for lead in leads):
        caption += (
            ". “Each at best” scores each seed at the setting that was best on other seeds, so it need not "
            "be the gap between the best means"
        )
    return f"{caption}."


def draw_curves(analysis: Analysis, runs: Runs, width: float | None) -> list[Drawn]:
    """Those of Figures 1a, 1b and 2 that the experiment has runs for."""
    experiment, omission = _legible(analysis, width)
    with mpl.rc_context(style(width)):
        pictures = {
            "figure1a": effective_decay(experiment, analysis.leads, runs, width),
            "figure1b": score_by_setting(experiment, width),
            "figure2": score_curves(experiment, runs, width),
        }
    return [Drawn(name, _CAPTIONS[name] + omission, picture) for name, picture in pictures.items() if picture]


def draw_heatmaps(analysis: Analysis, width: float | None, *, interpolate: bool) -> list[Drawn]:
    """Figure 3 or Figure 4, for each pair of axes that form a grid."""
    experiment, omission = _legible(analysis, width)
    name = "figure3" if interpolate else "figure4"
    planes = (plane for method in experiment.methods for plane in method.planes())
    with mpl.rc_context(style(width)):
        return [
            Drawn(
                "-".join([name, *(file_name(flag.removeprefix("optimizer.")) for flag in axes)]),
                _CAPTIONS[name] + omission,
                heatmap(experiment, panels, width, interpolate=interpolate),
            )
            for axes, panels in group(planes, lambda plane: (plane.x, plane.y)).items()
        ]


def require_width(width: float | None) -> None:
    least, most = _WIDTHS
    require(
        width is None or least <= width <= most, f"width is in inches, from {least} to {most}, not {width}"
    )


def _legible(analysis: Analysis, width: float | None) -> tuple[Experiment, str]:
    """The experiment with no more methods than a figure can tell apart, and a sentence if any were cut."""
    require_width(width)
    experiment = analysis.experiment
    if len(experiment.methods) <= _MOST_METHODS:
        return experiment, ""
    leading = {method for lead in analysis.leads for method in lead.methods}
    ranked = sorted(experiment.methods, key=lambda method: (method not in leading, method.best.rank))
    omission = f" Only {_MOST_METHODS} of {len(ranked):,} methods are drawn: the baseline and the best."
    return replace(experiment, methods=ranked[:_MOST_METHODS]), omission
