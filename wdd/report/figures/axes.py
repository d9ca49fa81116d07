"""Axes that show both small gaps and large ones."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from matplotlib.axes import Axes

from wdd.decay.wording import number
from wdd.report.figures.canvas import plain
from wdd.report.grid import WEIGHT_DECAY, Experiment
from wdd.report.metric import Metric
from wdd.report.wording import symbol

# An axis stays linear unless its range is this many times the part that must stay readable.
_MOST_LINEAR = 6


def metric_label(metric: Metric) -> str:
    return plain(metric.name, "%" if metric.is_error else "")


def axis_label(flag: str) -> str:
    return "weight decay λ" if flag == WEIGHT_DECAY else plain(symbol(flag))


def score_axis(panels: Sequence[Axes], experiment: Experiment, finals: Sequence[float]) -> None:
    """Label a y axis of scores that `panels` share, and magnify it near the best of `finals` if need be."""
    metric, is_magnified = experiment.metric, False
    if len(finals) and metric.lower_is_better:
        best, good = np.quantile(finals, [0, 0.25], method="lower")
        is_magnified = magnify(panels[0], "y", best, max(2 * metric.scale * experiment.margin, good - best))
    for axes in panels:
        axes.grid(True, axis="y")
        if axes.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axes.set_ylabel(metric_label(metric) + ("\n(uneven scale)" if is_magnified else ""))


def magnify(axes: Axes, which: Literal["x", "y"], centre: float, reach: float, most_ticks: float = 9) -> bool:
    """Make an axis linear within `reach` of `centre` and logarithmic beyond, if its range is much wider."""
    ends = np.array(getattr(axes, f"get_{which}lim")())
    if not np.ptp(ends) > _MOST_LINEAR * reach:
        return False

    def forward(values: np.ndarray) -> np.ndarray:
        return np.arcsinh((values - centre) / reach)

    def inverse(places: np.ndarray) -> np.ndarray:
        return centre + reach * np.sinh(places)

    getattr(axes, f"set_{which}scale")("function", functions=(forward, inverse))
    axes.autoscale_view()
    low, high = forward(np.array(getattr(axes, f"get_{which}lim")()))
    samples, room = inverse(np.linspace(low, high, 60)), (high - low) / most_ticks
    # The roundest numbers get their ticks first, and finer ones fill the room that is left.
    values: list[float] = []
    for power in range(math.ceil(math.log10(np.abs(samples).max())), math.floor(math.log10(reach)) - 2, -1):
        for unit in (10.0**power, 10.0**power / 2):
            is_round_enough = 5 * unit > np.hypot(samples - centre, reach) * room
            for value in np.unique(np.round(samples[is_round_enough] / unit)) * unit:
                place = forward(value)
                if low <= place <= high and np.all(np.abs(forward(np.array(values)) - place) > room):
                    values.append(value)
    values.sort()
    getattr(axes, f"set_{which}ticks")(values, [f"{value:zg}".replace("-", "−") for value in values])
    return True


def log_places(values: Sequence[float]) -> np.ndarray:
    """Where sorted values lie on a log axis, with 0 one step before the rest."""
    places = np.log10([value for value in values if value > 0])
    step = np.median(np.diff(places)) if len(places) > 1 else 1.0
    first = places[0] if len(places) else 0.0
    return np.concatenate([first - step * np.arange(len(values) - len(places), 0, -1), places])


def ticks(values: Sequence[float], places: np.ndarray, most: int) -> tuple[list[float], list[str]]:
    """Places and labels for those of the values that have room, at three digits."""
    room = (places[-1] - places[0]) / most
    shown: dict[float, float] = {}
    for value, place in zip(values, places, strict=True):
        if not shown or place - max(shown) >= room:
            shown[float(place)] = value
    scientific_below = 0.1 if any(0 < value < 1e-3 for value in values) else 0
    return list(shown), [
        np.format_float_scientific(value, precision=2, trim="-", exp_digits=1).replace(".e", "e")
        if 0 < value < scientific_below
        else number(float(f"{value:.3g}"))
        for value in shown.values()
    ]
