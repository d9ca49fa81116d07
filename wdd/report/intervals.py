"""Student t intervals over seeds, and how one is read against a margin."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

LEVEL = 0.95
# The values that a quantity can take, beyond which no interval need reach.
ANY, ERROR, GAP = (-math.inf, math.inf), (0.0, 1.0), (-1.0, 1.0)

Verdict = Literal["equivalent", "different", "inconclusive", "no verdict"]


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds. One seed has no standard error, and so no interval: both are NaN."""

    mean: float = math.nan
    standard_error: float = math.nan
    seeds: int = 0
    limits: tuple[float, float] = ANY

    @classmethod
    def of(
        cls, values: ArrayLike, limits: tuple[float, float] = ANY, least_spread: float = 0, unseen: float = 0
    ) -> "Estimate":
        """From one value for each seed.

        Args:
            values: The values.
            limits: What the quantity cannot exceed.
            least_spread: The lowest standard deviation to believe.
            unseen: Variance that the values share, and so cannot show.
        """
        values = np.asarray(values, dtype=float)
        if len(values) < 2:
            return cls(float(values[0]), seeds=1) if len(values) else cls()
        spread = max(math.sqrt(values.var(ddof=1) + unseen), least_spread)
        return cls(float(values.mean()), spread / math.sqrt(len(values)), len(values), limits)

    def interval(self, comparisons: int = 1) -> tuple[float, float]:
        """The 95% interval, widened (Bonferroni) so that this many of them hold together.

        >>> [round(end, 3) for end in Estimate.of([1, 2, 3]).interval()]
        [-0.484, 4.484]
        """
        reach = float(stdtrit(self.seeds - 1, 1 - (1 - LEVEL) / (2 * comparisons))) * self.standard_error
        low, high = np.clip([self.mean - reach, self.mean + reach], *self.limits).tolist()
        return low, high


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
