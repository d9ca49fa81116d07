"""Student t intervals over seeds, and how one is read against a margin."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

LEVEL = 0.95

Verdict = Literal["equivalent", "different", "inconclusive", "no verdict"]


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds. One seed has no standard error, and so no interval: both are NaN."""

    mean: float = math.nan
    standard_error: float = math.nan
    seeds: int = 0

    @classmethod
    def of(cls, values: ArrayLike, least_spread: float = 0.0) -> "Estimate":
        """From one value for each seed. Their standard deviation is taken to be at least `least_spread`."""
        values = np.asarray(values, dtype=float)
        if len(values) < 2:
            return cls(float(values[0]), seeds=1) if len(values) else cls()
        spread = max(float(values.std(ddof=1)), least_spread)
        return cls(float(values.mean()), spread / math.sqrt(len(values)), len(values))

    def interval(self, comparisons: int = 1) -> tuple[float, float]:
        """The 95% interval, widened (Bonferroni) so that this many of them hold together.

        >>> [round(end, 3) for end in Estimate.of([1, 2, 3]).interval()]
        [-0.484, 4.484]
        """
        reach = float(stdtrit(self.seeds - 1, 1 - (1 - LEVEL) / (2 * comparisons))) * self.standard_error
        return self.mean - reach, self.mean + reach


def read_against(interval: tuple[float, float], margin: float) -> Verdict:
    """Equivalent if the interval lies wholly within ±margin, and different if wholly beyond it.

    >>> read_against((-0.002, 0.008), 0.01), read_against((0.002, 0.03), 0.01)
    ('equivalent', 'inconclusive')
    """
    low, high = interval
    if math.isnan(low):
        return "no verdict"
    if low > margin or high < -margin:
        return "different"
    return "equivalent" if -margin < low and high < margin else "inconclusive"
