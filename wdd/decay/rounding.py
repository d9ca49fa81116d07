"""How much of its decay an optimizer applies if, like torch's, it multiplies θ by 1 − d in θ's own type."""

import math
from array import array
from functools import lru_cache

from wdd.decay.forecast import Forecast

# The distance from 1 to the next number of each type.
EPSILON = {"float32": 2.0**-23, "bfloat16": 2.0**-7}


def realised_per_step(shrink: float, epsilon: float) -> float:
    """The mean share that `θ.mul_(1 - shrink)` removes, from weights spread evenly in log size.

    >>> realised_per_step(1e-8, EPSILON["float32"]), realised_per_step(1e-3, EPSILON["bfloat16"])
    (0.0, 0.0)
    """
    [factor] = array("f", [1 - shrink])  # torch multiplies in float32, also for 16-bit weights
    return epsilon * _mean_move((1 - factor) / epsilon)


def realised_share(forecast: Forecast, epsilon: float) -> float | None:
    """Σ realised d / Σ requested d over the run. None where there is no d."""
    steps = [(point.weight, point.per_step) for point in forecast.points if point.per_step]
    if not steps:
        return None
    realised = sum(weight * realised_per_step(shrink, epsilon) for weight, shrink in steps)
    return realised / sum(weight * shrink for weight, shrink in steps)


@lru_cache(maxsize=256)
def _mean_move(units: float) -> float:
    """The mean of round(m·units)/m, for a mantissa m that is log-uniform from 1 to 2."""
    if units > 32:  # rounding up and rounding down cancel
        return units
    # round(m·units) reaches k for every m from (k − ½)/units up, so each k adds one integral of 1/m².
    lowest = (max(1, (k - 0.5) / units) for k in range(1, round(2 * units) + 1))
    return sum(1 / mantissa - 0.5 for mantissa in lowest) / math.log(2)
