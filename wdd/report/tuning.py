"""Choosing best cells without flattering them, and how well two axes separate."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from wdd.report.grid import Cell, Plane
from wdd.report.intervals import Estimate


class Outcome(NamedTuple):
    """What tuning gave, measured in two ways that err in opposite directions.

    Attributes:
        held_out: Each seed's result with settings chosen on other seeds, which may miss the best setting.
        selected: The mean result with settings chosen on all seeds' own scores, which their luck flatters.
    """

    held_out: np.ndarray
    selected: float

    def estimate(self) -> Estimate:
        """The held-out mean, in an interval that is widened to allow for the selected one."""
        return Estimate.of(self.held_out).widened(self._shift)

    def minus(self, other: "Outcome", spread_of_ties: float) -> Estimate:
        """The same for a difference, paired by seed."""
        difference = Estimate.of(self.held_out - other.held_out, spread_of_ties)
        return difference.widened(self._shift, -other._shift)

    @property
    def _shift(self) -> float:
        return self.selected - float(self.held_out.mean())


@dataclass(frozen=True)
class Scores:
    """Some of a method's cells, on seeds that each of them has. The arrays are (seed, cell).

    Attributes:
        values: The runs' scores.
        diverged: Which runs diverged.
        at_chance: Which runs finished with the score that guessing gets.
        guides: What each seed's cell is chosen by: the mean `Run.guide` of some other seeds.
        overall: The mean `Run.ranking` of all seeds, repeated in every row so that it can replace `guides`.
    """

    cells: list[Cell]
    values: np.ndarray
    diverged: np.ndarray
    at_chance: np.ndarray
    guides: np.ndarray
    overall: np.ndarray

    @classmethod
    def of(cls, cells: list[Cell], seeds: list[int]) -> "Scores":
        cells = [cell for cell in cells if cell.runs.keys() >= set(seeds)]
        runs = [[cell.runs[seed] for cell in cells] for seed in seeds]
        values, diverged, at_chance, rankings, guides = (
            np.array([[getattr(run, name) for run in row] for row in runs])
            for name in ("score", "diverged", "at_chance", "ranking", "guide")
        )
        # A cell at which every choosing seed diverged is never chosen, nor tuned from.
        others = np.where(other_seeds(diverged) == 1, np.inf, other_seeds(guides))
        overall = np.where(diverged.all(axis=0), np.inf, rankings.mean(axis=0))
        return cls(cells, values, diverged, at_chance, others, np.broadcast_to(overall, guides.shape))

    @property
    def chosen(self) -> tuple[np.ndarray, np.ndarray]:
        """An index of each seed's run at the cell that was chosen for it."""
        return np.arange(len(self.values)), self.guides.argmin(axis=1)

    def at_best(self) -> np.ndarray:
        return self.values[self.chosen]

    def outcome(self, result: "Callable[[Scores], np.ndarray]" = at_best) -> Outcome:
        """The outcome of a way to tune. By default that is a search of the whole grid."""
        return Outcome(result(self), float(result(replace(self, guides=self.overall)).mean()))


def other_seeds(guides: np.ndarray) -> np.ndarray:
    """For each of n seeds, the mean over the ⌊(n − 1)/2⌋ seeds after it, wrapping round to the first.

    From three seeds on, no two seeds choose for each other. That leaves their luck uncorrelated, as a t
    interval assumes; choosing on all the other seeds would make it too narrow. A lone seed gets its own.

    >>> other_seeds(np.array([0.0, 1, 2, 3, 4]))
    array([1.5, 2.5, 3.5, 2. , 0.5])
    """
    choosers = max(1, (len(guides) - 1) // 2)
    return np.mean([np.roll(guides, -ahead, axis=0) for ahead in range(1, choosers + 1)], axis=0)


def paired_scores(*groups: list[Cell]) -> list[Scores]:
    """Each group's scores on the same seeds, or nothing if the groups share no seed."""
    seeds = _fullest_seeds(groups)
    return [Scores.of(cells, seeds) for cells in groups] if seeds else []


def _fullest_seeds(groups: Sequence[list[Cell]]) -> list[int]:
    """The seeds to compare on: two or more if possible, and with the most runs in cells that have all."""
    shared = set.intersection(*({seed for cell in cells for seed in cell.runs} for cells in groups))
    tally = Counter(seed for cells in groups for cell in cells for seed in cell.runs if seed in shared)
    order = sorted(tally, key=lambda seed: (-tally[seed], seed))
    merits = [(False, 0, 0)]
    for taken, seed in enumerate(order, start=1):
        groups = [[cell for cell in cells if seed in cell.runs] for cells in groups]
        if not all(groups):
            break
        merits.append((taken > 1, taken * sum(map(len, groups)), taken))
    return sorted(order[: max(merits)[2]])


def one_at_a_time_loss(plane: Plane, scores: Scores) -> Outcome:
    """For each seed, the score lost by tuning one axis and then the other, against searching the grid.

    It is the mean over both orders and every starting value, bar those at which every run diverged.
    """
    return scores.outcome(partial(_losses, plane))


def _losses(plane: Plane, scores: Scores) -> np.ndarray:
    values = plane.spread(scores.cells, scores.values)
    guides = np.nan_to_num(plane.spread(scores.cells, scores.guides), nan=np.inf, posinf=np.inf)
    losses = []
    for value, guide, best in zip(values, guides, scores.at_best(), strict=True):
        ends = np.concatenate([_row_then_column(value, guide), _row_then_column(value.T, guide.T)])
        losses.append(ends.mean() - best if len(ends) else 0.0)
    return np.array(losses)


def _row_then_column(values: np.ndarray, guides: np.ndarray) -> np.ndarray:
    """From each row: take its best column, then that column's best row, and return the score there."""
    columns = guides[np.isfinite(guides).any(axis=1)].argmin(axis=1)
    return values[guides[:, columns].argmin(axis=0), columns]


def valley_slope(plane: Plane, scores: Scores, margin: float) -> tuple[Estimate, int]:
    """The slope of the best log y against log x, from each seed's own slope, and how many x it rests on.

    An x counts only if the grid brackets its best y: both ends of the range are worse by the margin.
    Elsewhere the best y is noise, or the edge of the grid, and either would pass for a slope of 0.
    """
    values = plane.spread(scores.cells, scores.values)
    ys = np.array(plane.ys)
    log_xs, best_log_ys = [], []
    for column, x in enumerate(plane.xs):
        rows = (ys > 0) & ~np.isnan(values[0, :, column])
        curves = values[:, rows, column]
        mean = curves.mean(axis=0)
        if x > 0 and len(mean) > 2 and min(mean[0], mean[-1]) > mean.min() + margin:
            log_xs.append(math.log(x))
            best_log_ys.append([_lowest_point(np.log(ys[rows]), curve) for curve in curves])
    if len(log_xs) < max(2, len(plane.xs) / 4):  # in a wide grid, a few pass by luck
        return Estimate(), len(log_xs)
    return Estimate.of(np.polyfit(log_xs, best_log_ys, 1)[0]), len(log_xs)


def _lowest_point(places: np.ndarray, values: np.ndarray) -> float:
    """The vertex of the parabola through the lowest cell and its two neighbours."""
    lowest = int(values.argmin())
    if lowest in (0, len(values) - 1):
        return float(places[lowest])
    around = slice(lowest - 1, lowest + 2)
    curvature, tilt, _ = np.polyfit(places[around] - places[lowest], values[around], 2)
    return float(places[lowest] - tilt / (2 * curvature))
