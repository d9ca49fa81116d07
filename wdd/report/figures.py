"""Which figures an experiment gets, with their names and captions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import matplotlib as mpl

from wdd.report import curves, surfaces
from wdd.report.canvas import STYLE, Picture
from wdd.report.experiments import METRICS
from wdd.report.grid import Experiment, Plane
from wdd.report.wording import symbol
from wdd.runs.folder import folder_name

_MOST_METHODS = 12
_CAPTIONS = {
    "1a": "The effective decay factor that the runs logged, at each method's best setting.",
    "1b": "Error against {axis}, on a log axis. Points are means over seeds, and bars run from the lowest "
    "seed to the highest. Any other axis is held at each method's best.",
    "2": "Test error by epoch: the mean over seeds, in a band from the lowest seed to the highest.",
    "3": "Mean error over seeds on log axes, interpolated between cells. No colour is better or worse than "
    "the cells around it.",
    "4": "Mean error over seeds in percent, cell by cell. A number in brackets awaits more seeds; 2/5 means "
    "that two seeds of five diverged.",
}


class Drawn(NamedTuple):
    name: str
    caption: str
    picture: Picture


def draw_curves(experiment: Experiment, history: curves.History, metric: str) -> list[Drawn]:
    """Those of Figures 1a, 1b and 2 that the experiment has runs for."""
    experiment, omission = _legible(experiment)
    with mpl.rc_context(STYLE):
        pictures = {
            "1a": curves.effective_decay(experiment, history),
            "1b": curves.error_by_setting(experiment, METRICS[metric]),
            "2": curves.error_by_epoch(experiment, history),
        }
    axis = symbol(curves.main_axis(experiment) or "")
    return [
        Drawn(f"figure{number}", f"Figure {number}. {_CAPTIONS[number].format(axis=axis)}{omission}", picture)
        for number, picture in pictures.items()
        if picture
    ]


def draw_heatmaps(experiment: Experiment, metric: str, *, interpolate: bool) -> Iterator[Drawn]:
    """Figure 3 or Figure 4, for each pair of axes that form a grid."""
    experiment, omission = _legible(experiment)
    number = "3" if interpolate else "4"
    planes: dict[tuple[str, str], list[Plane]] = {}
    for plane in (plane for method in experiment.methods for plane in method.planes()):
        planes.setdefault((plane.x, plane.y), []).append(plane)
    for axes, panels in planes.items():
        with mpl.rc_context(STYLE):
            picture = surfaces.heatmap(panels, METRICS[metric], interpolate=interpolate)
        suffix = folder_name("-".join(flag.removeprefix("optimizer.") for flag in axes))
        yield Drawn(f"figure{number}-{suffix}", f"Figure {number}. {_CAPTIONS[number]}{omission}", picture)


def _legible(experiment: Experiment) -> tuple[Experiment, str]:
    """The experiment with no more methods than a figure can tell apart, and a caption's words for that."""
    if len(experiment.methods) <= _MOST_METHODS:
        return experiment, ""
    ranked = sorted((m for m in experiment.methods if m.ended), key=lambda method: method.best.error)
    omission = f" Only the best {_MOST_METHODS} of {len(experiment.methods):,} methods are drawn."
    return replace(experiment, methods=ranked[:_MOST_METHODS]), omission
