"""The paper's Figure 1a."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from wdd.decay.forecast import Forecast

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_effective(
    axes: "Axes", forecasts: Mapping[str, Forecast], styles: Mapping[str, Mapping[str, Any]] | None = None
) -> None:
    """Draw each forecast's effective factor by epoch, on a log scale and with a legend.

    A forecast with no factor to draw (no decay, or one that follows the gradients) is left out.

    Args:
        axes: Where to draw.
        forecasts: The forecasts by label.
        styles: Arguments of `Axes.plot` by label, such as a colour.
    """
    dashes = ("-", "--", "-.", ":")  # curves often coincide
    lines, labels = [], []
    for label, forecast in forecasts.items():
        factors = [point.effective or math.nan for point in forecast.points]
        if not any(map(math.isfinite, factors)):
            continue
        epochs = [point.step / forecast.steps_per_epoch for point in forecast.points]
        style = {"linestyle": dashes[len(lines) % len(dashes)], **(styles or {}).get(label, {})}
        lines += axes.plot([*epochs, forecast.epochs], [*factors, factors[-1]], label=label, **style)
        labels.append(label)
    axes.set(xlabel="epoch", ylabel="effective decay factor, d / lr", yscale="log")
    if lines:
        for text in axes.legend(lines, labels, frameon=False).get_texts():
            text.set_parse_math(False)
