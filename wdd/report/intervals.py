"""Student t intervals over seeds, and how one is read against a margin."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

LEVEL = 0.95
_ROUNDING = 1e-9

Verdict = Literal["equivalent", "different", "inconclusive", "no verdict"]


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds. One seed has no standard error, and so no interval: both are NaN.

    Attributes:
        below, above: How much further the interval reaches on each side, to allow for tuning.
    """

    mean: float = math.nan
    standard_error: float = math.nan
    seeds: int = 0
    below: float = 0
    above: float = 0

    @classmethod
    def of(cls, values: ArrayLike, spread_of_ties: float = 0) -> "Estimate":
        """From one value for each seed. If they all tie, `spread_of_ties` is their standard deviation."""
        values = np.asarray(values, dtype=float)
        if len(values) < 2:
            return cls(float(values[0]), seeds=1) if len(values) else cls()
        spread = float(values.std(ddof=1))
        if spread < _ROUNDING:
            spread = max(spread, spread_of_ties)
        return cls(float(values.mean()), spread / math.sqrt(len(values)), len(values))

    def widened(self, *shifts: float) -> "Estimate":
        """An estimate whose interval also covers the mean moved by any of `shifts`, or by several."""
        below, above = (sum(max(0, sign * shift) for shift in shifts) for sign in (-1, 1))
        return replace(self, below=below, above=above)

    def with_seeds(self, seeds: int) -> "Estimate":
        """What so many seeds would give, if they had the same mean and spread as these."""
        shrink = math.sqrt(self.seeds / seeds)
        return Estimate(
            self.mean, self.standard_error * shrink, seeds, self.below * shrink, self.above * shrink
        )

    def interval(self, comparisons: int = 1) -> tuple[float, float]:
        """The 95% interval, widened (Bonferroni) so that this many of them hold together.

        >>> [round(end, 3) for end in Estimate.of([1, 2, 3]).interval()]
        [-0.484, 4.484]
        """
        reach = float(stdtrit(self.seeds - 1, 1 - (1 - LEVEL) / (2 * comparisons))) * self.standard_error
        return self.mean - reach - self.below, self.mean + reach + self.above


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
