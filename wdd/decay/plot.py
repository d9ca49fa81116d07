"""The effective decay factor over a run (the paper's Figure 1a), and saving a figure where the user asks."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from wdd.atomic import replacing
from wdd.decay.forecast import Forecast
from wdd.errors import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

_FORMATS = (".png", ".pdf", ".svg")


def plot_effective(axes: "Axes", forecasts: Mapping[str, Forecast]) -> None:
    """Draw each forecast's effective factor by epoch, or by step in a run without epochs, on a log scale.

    The keys are the legend's labels.
    A forecast with no factor to draw (no decay, or one that follows the gradients) is left out.
    """
    dashes = ("-", "--", "-.", ":")  # curves often coincide
    curves: dict[str, Line2D] = {}
    for label, forecast in forecasts.items():
        factors = [point.effective or math.nan for point in forecast.points]
        if not any(map(math.isfinite, factors)):
            continue
        steps = [*(point.step for point in forecast.points), forecast.total_steps]
        times = [step / (forecast.steps_per_epoch or 1) for step in steps]
        dash = dashes[len(curves) % len(dashes)]
        [curves[label]] = axes.plot(times, [*factors, factors[-1]], label=label, linestyle=dash)
    unit = "epoch" if all(forecast.epochs for forecast in forecasts.values()) else "step"
    axes.set(xlabel=unit, ylabel="effective decay factor, d / lr", yscale="log")
    if curves:
        for text in axes.legend(curves.values(), curves.keys()).get_texts():
            text.set_parse_math(False)


def figure_path(name: str) -> Path:
    """The file that `--plot` names, refused at once if no figure could be saved there."""
    path = Path(name).expanduser()
    require(path.suffix.lower() in _FORMATS, f"--plot {name} must end in one of {', '.join(_FORMATS)}")
    require(path.parent.is_dir(), f"--plot {name}: there is no folder {path.parent}")
    return path


def save_figure(figure: "Figure", path: Path) -> None:
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
