"""Choosing best cells without flattering them, and how well two axes separate."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from wdd.report.grid import DIVERGED_ERROR, Cell, Method, Plane
from wdd.report.intervals import Estimate


class Outcome(NamedTuple):
    """What tuning gave on each seed, and the variance that comes of the seeds' sharing their choosers."""

    values: np.ndarray
    unseen: float

    def estimate(self, limits: tuple[float, float]) -> Estimate:
        return Estimate.of(self.values, limits, unseen=self.unseen)


@dataclass(frozen=True)
class Scores:
    """Some of a method's cells, on seeds that each of them has.

    Attributes:
        errors: Test errors, as (seed, cell).
        guides: The errors that may guide each seed's choice of cell: those of other seeds.
    """

    cells: list[Cell]
    errors: np.ndarray
    guides: np.ndarray

    def at_best(self) -> np.ndarray:
        """Each seed's error at the cell that other seeds chose for it."""
        return self.errors[np.arange(len(self.errors)), self.guides.argmin(axis=1)]

    def outcome(self, score: "Callable[[Scores], np.ndarray]" = at_best) -> Outcome:
        """A score of each seed, with an allowance for choices that could as well have fallen otherwise.

        On the cells' means, scores differ only by what was chosen. That variance counts once more for each
        seed that a chooser guides, and is 0 if every seed gets the same choice.
        """
        seeds = len(self.errors)
        on_means = score(replace(self, errors=np.tile(self.errors.mean(axis=0), (seeds, 1))))
        return Outcome(score(self), _choosers(seeds) * float(on_means.var(ddof=1)) if seeds > 1 else 0.0)


def _choosers(seeds: int) -> int:
    return max(1, (seeds - 1) // 2)


def other_seeds(errors: np.ndarray) -> np.ndarray:
    """For each seed, the mean of the next ⌊(n − 1)/2⌋ in a ring. One seed has only itself.

    From three seeds on, no two seeds choose for each other. That leaves their luck uncorrelated, as a t
    interval assumes. Choosing on all the other seeds does not, and its intervals are too narrow.

    >>> other_seeds(np.array([0.0, 1, 2, 3, 4]))
    array([1.5, 2.5, 3.5, 2. , 0.5])
    """
    choosers = _choosers(len(errors))
    return np.mean([np.roll(errors, -ahead, axis=0) for ahead in range(1, choosers + 1)], axis=0)


def paired_scores(*groups: tuple[Method, list[Cell]]) -> list[Scores]:
    """Each group's scores on the same seeds, or nothing if the groups share no seed."""
    seeds = _fullest_seeds([cells for _, cells in groups])
    scores = []
    for method, cells in groups if seeds else ():
        complete = [cell for cell in cells if cell.runs.keys() >= set(seeds)]
        errors = np.array([[cell.runs[seed].error for cell in complete] for seed in seeds])
        guides = np.array([[method.guide(cell.runs[seed]) for cell in complete] for seed in seeds])
        scores.append(Scores(complete, errors, other_seeds(guides)))
    return scores


def _fullest_seeds(groups: Sequence[list[Cell]]) -> list[int]:
    """The seeds, two or more if possible, whose complete cells hold the most runs."""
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
    """For each seed, the error lost by tuning one axis and then the other, against searching the grid.

    It is the mean over both orders and every starting value, bar those at which every run diverged.
    """
    return scores.outcome(partial(_losses, plane))


def _losses(plane: Plane, scores: Scores) -> np.ndarray:
    errors = plane.spread(scores.cells, scores.errors)
    guides = np.nan_to_num(plane.spread(scores.cells, scores.guides), nan=np.inf)
    reached = [
        np.concatenate([_row_then_column(error, guide), _row_then_column(error.T, guide.T)])
        for error, guide in zip(errors, guides, strict=True)
    ]
    return np.array([ends.mean() if len(ends) else DIVERGED_ERROR for ends in reached]) - scores.at_best()


def _row_then_column(errors: np.ndarray, guides: np.ndarray) -> np.ndarray:
    columns = guides[guides.min(axis=1) < DIVERGED_ERROR].argmin(axis=1)
    return errors[guides[:, columns].argmin(axis=0), columns]


def valley_slope(plane: Plane, scores: Scores, margin: float) -> tuple[Estimate, int]:
    """The slope of the best log y against log x, from each seed's own slope, and how many x it rests on.

    An x counts only if the grid brackets its best y: both ends of the range are worse by the margin.
    Elsewhere the best y is noise, or the edge of the grid, and either would pass for a slope of 0.
    """
    errors = plane.spread(scores.cells, scores.errors)
    ys = np.array(plane.ys)
    log_xs, best_log_ys = [], []
    for column, x in enumerate(plane.xs):
        rows = (ys > 0) & ~np.isnan(errors[0, :, column])
        curves = errors[:, rows, column]
        mean = curves.mean(axis=0)
        if x > 0 and len(mean) > 2 and min(mean[0], mean[-1]) > mean.min() + margin:
            log_xs.append(math.log(x))
            best_log_ys.append([_lowest_point(np.log(ys[rows]), curve) for curve in curves])
    if len(log_xs) < max(2, len(plane.xs) / 4):  # in a wide grid, a few pass by luck
        return Estimate(), len(log_xs)
    return Estimate.of(np.polyfit(log_xs, best_log_ys, 1)[0]), len(log_xs)


def _lowest_point(places: np.ndarray, errors: np.ndarray) -> float:
    """The vertex of the parabola through the lowest cell and its two neighbours."""
    lowest = int(errors.argmin())
    if lowest in (0, len(errors) - 1):
        return float(places[lowest])
    around = slice(lowest - 1, lowest + 2)
    curvature, tilt, _ = np.polyfit(places[around] - places[lowest], errors[around], 2)
    return float(places[lowest] - tilt / (2 * curvature))
