"""The number by which a report scores runs: which way is better, and how it is written."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from wdd.decay.wording import count, number
from wdd.errors import require
from wdd.report.wording import MISSING, one_line, signed

_SPLITS = ("train", "val", "test")
_ONE_POINT = 0.01
_NEAR_CHANCE = 0.01  # as a share of the score that guessing gets


@dataclass(frozen=True)
class Metric:
    """What `--metric` means for one task.

    Attributes:
        option: "final", "lowest", or a logged tag, whose last value is read.
        of_task: The name of the task's own metric, such as "error" or "loss".
        margin: The smallest gap that matters.
        errors_are_shares: False for a task whose "error" is, say, a distance.
    """

    option: str
    of_task: str
    margin: float = _ONE_POINT
    errors_are_shares: bool = True

    @property
    def tag(self) -> str:
        return f"test/{self.of_task}" if self.option in ("final", "lowest") else self.option

    @property
    def lower_is_better(self) -> bool:
        """Known for losses, errors and the task's metric. A weight norm is only higher or lower."""
        split, _, name = self.tag.partition("/")
        return split in _SPLITS and name in ("error", "loss", self.of_task)

    @property
    def ranking(self) -> "Metric":
        """The metric that says which setting is best."""
        return self if self.lower_is_better else replace(self, option="final")

    @property
    def is_error(self) -> bool:
        """Whether it is a share of wrong answers, which is shown in percent."""
        return self.errors_are_shares and self.lower_is_better and self.tag.endswith("/error")

    @property
    def name(self) -> str:
        name = one_line(self.tag.replace("/", " ", 1) if self.lower_is_better else self.tag)
        return f"lowest {name}" if self.option == "lowest" else name

    @property
    def column(self) -> str:
        """Its name in the CSV files."""
        return self.tag if self.tag == self.option else f"{self.option}_test_{self.of_task}"

    @property
    def scale(self) -> int:
        return 100 if self.is_error else 1

    @property
    def limits(self) -> tuple[float, float]:
        return (0, 1) if self.is_error else (-math.inf, math.inf)

    def of_diverged(self, finished: Iterable[float]) -> float:
        """The score of a diverged run. Leaving it out would flatter its method, so it ranks last.

        >>> Metric("final", "error").of_diverged([0.2]), Metric("final", "loss").of_diverged([1.9, 3.0])
        (1.0, 6.0)
        """
        if not self.lower_is_better:
            return math.nan
        if self.is_error:
            return 1.0
        scores = list(finished)
        return max(scores, default=0) + (max(map(abs, scores), default=0) or 1.0)

    def is_chance(self, score: float, classes: int) -> bool:
        """Whether a score is what guessing among so many classes gets.

        A loss above that may be an overfitted network's, which has learned something, so it does not count.

        >>> error, loss = Metric("final", "error"), Metric("final", "loss")
        >>> error.is_chance(0.897, 10), loss.is_chance(2.303, 10), loss.is_chance(3.0, 10)
        (True, True, False)
        >>> error.is_chance(0.9985, 1000), error.is_chance(0.9895, 1000)
        (True, False)
        """
        if self.is_error:
            # Among many classes, an error near that of guessing can still be many times its accuracy.
            return score >= (1 - _NEAR_CHANCE) * (1 - 1 / classes) and 1 - score <= 2 / classes
        is_loss = self.lower_is_better and self.tag.endswith("/loss")
        return is_loss and math.isclose(score, math.log(classes), rel_tol=_NEAR_CHANCE)

    def with_margin(self, asked: float | None, best: float) -> "Metric":
        """The margin is by default one point of error, or else about 1% of the best score.

        >>> Metric("final", "loss").with_margin(None, best=1.91).margin
        0.02
        """
        if asked is None:
            asked = _ONE_POINT if self.is_error or not abs(best) > 0 else float(f"{abs(best) / 100:.1g}")
        require(
            0 < asked < 0.1 or not self.is_error,
            f"margin is a fraction above 0 and under 0.1 (0.01 is one point), not {asked}",
        )
        require(0 < asked < math.inf, f"margin must be above 0, in units of {self.name}, not {asked}")
        return replace(self, margin=asked)

    def _digits(self, value: float) -> str:
        """A format that shows a tenth of the margin."""
        decimals = max(2 if self.is_error else 0, 1 - math.floor(math.log10(self.scale * self.margin)))
        return f".{decimals}f" if decimals < 7 and abs(value) < 1e6 else ".3e"

    def value(self, score: float) -> str:
        if math.isnan(score):
            return MISSING
        return f"{self.scale * score:z{self._digits(score)}}{'%' if self.is_error else ''}".replace("-", "−")

    def gap(self, difference: float) -> str:
        """A signed difference, in points where the metric is an error."""
        return signed(self.scale * difference, self._digits(difference))

    def span(self, interval: tuple[float, float]) -> str:
        return MISSING if math.isnan(interval[0]) else " to ".join(map(self.gap, interval))

    def amount(self, difference: float) -> str:
        """The size of a difference, for a sentence.

        >>> Metric("final", "error").amount(-0.0123), Metric("final", "loss").amount(0.3261)
        ('1.2 points', '0.33')
        """
        size = float(f"{abs(self.scale * difference):.2g}")
        return count(size, "point") if self.is_error else number(size)
