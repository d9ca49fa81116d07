"""What the report compares: an experiment has methods, a method has cells, and a cell has a run a seed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

import numpy as np

from wdd.config.flags import Flags
from wdd.decay.rules import Rule

LR = "optimizer.lr"
WEIGHT_DECAY = "optimizer.weight_decay"
# Leaving a diverged run out would flatter its method, so it scores the worst error there is.
DIVERGED_ERROR = 1.0
NEGLIGIBLE_SHRINK = 0.01


@dataclass(frozen=True)
class Run:
    """A run that has ended. `error` is the test error that the report was asked for."""

    folder: str
    diverged: bool
    error: float
    val_error: float | None
    kept: float | None


@dataclass(eq=False)
class Cell:
    """One setting of the axes, with its runs by seed and the seeds still to come."""

    point: dict[str, float]
    runs: dict[int, Run] = field(default_factory=dict)
    pending: set[int] = field(default_factory=set)

    @property
    def errors(self) -> list[float]:
        return [run.error for run in self.runs.values()]

    @property
    def error(self) -> float:
        return fmean(self.errors) if self.runs else math.nan

    @property
    def diverged(self) -> int:
        return sum(run.diverged for run in self.runs.values())

    @property
    def kept(self) -> float | None:
        """The share of a weight that decay alone would keep over the run, where the rule has one."""
        if self.point.get(WEIGHT_DECAY) == 0:
            return 1.0
        return next((run.kept for run in self.runs.values() if run.kept is not None), None)

    @property
    def negligible(self) -> bool:
        return self.kept is not None and self.kept > 1 - NEGLIGIBLE_SHRINK


@dataclass(eq=False)
class Method:
    """An optimizer and its decay rule. `settings` are those of its flags that are no axis."""

    label: str
    settings: Flags
    rule: Rule | None
    cells: list[Cell]

    @property
    def ended(self) -> list[Cell]:
        return [cell for cell in self.cells if cell.runs]

    @cached_property
    def axes(self) -> list[str]:
        """The axes along which this method's cells differ."""
        flags = dict.fromkeys(flag for cell in self.cells for flag in cell.point)
        return [flag for flag in flags if len({cell.point.get(flag) for cell in self.cells}) > 1]

    @cached_property
    def has_validation(self) -> bool:
        return all(run.val_error is not None for cell in self.cells for run in cell.runs.values())

    def guide(self, run: Run) -> float:
        """The error by which cells are chosen: on validation images, where there are some."""
        return run.val_error if self.has_validation and run.val_error is not None else run.error

    @cached_property
    def best(self) -> Cell:
        """The best cell on every seed, or any cell if no run has ended."""
        return min(
            self.ended, key=lambda cell: fmean(map(self.guide, cell.runs.values())), default=self.cells[0]
        )

    def along(self, *axes: str) -> list[Cell]:
        """The cells that differ from the best one only on these axes, in their order."""
        held = {flag: value for flag, value in self.best.point.items() if flag not in axes}
        flags = {*held, *axes}
        return [c for c in self.cells if c.point.keys() == flags and held.items() <= c.point.items()]

    def held(self, *axes: str) -> dict[str, float]:
        """Where `along` holds this method's other axes."""
        return {
            flag: value for flag, value in self.best.point.items() if flag in self.axes and flag not in axes
        }

    def planes(self) -> Iterator["Plane"]:
        """The first axis (lr, if it varies) against each other one, where they form a grid."""
        for other in self.axes[1:]:
            plane = Plane(self, self.axes[0], other, self.along(self.axes[0], other))
            if min(plane.shape) > 1 and 2 * len(plane.cells) > math.prod(plane.shape):
                yield plane


@dataclass(frozen=True)
class Plane:
    """A method's cells on two axes."""

    method: Method
    x: str
    y: str
    cells: list[Cell]

    @cached_property
    def xs(self) -> list[float]:
        return sorted({cell.point[self.x] for cell in self.cells})

    @cached_property
    def ys(self) -> list[float]:
        return sorted({cell.point[self.y] for cell in self.cells})

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.ys), len(self.xs)

    def place(self, cell: Cell) -> tuple[int, int]:
        return self.ys.index(cell.point[self.y]), self.xs.index(cell.point[self.x])

    def spread(self, cells: list[Cell], values: np.ndarray) -> np.ndarray:
        """Values (..., cell) laid out as (..., y, x), with NaN where there is none."""
        grid = np.full((*values.shape[:-1], *self.shape), np.nan)
        for at, cell in enumerate(cells):
            grid[(..., *self.place(cell))] = values[..., at]
        return grid


@dataclass(eq=False)
class Experiment:
    """Runs that may be compared: one sweep (or the plain fits), one data set, one precision, one recipe.

    Attributes:
        recipe: What the runs share: the data, the precision, and every setting that is neither the
            optimizer's nor an axis.
        repeats: How many runs were left out as repeats of others.
    """

    title: str
    recipe: Flags
    methods: list[Method]
    repeats: int

    @property
    def cells(self) -> list[Cell]:
        return [cell for method in self.methods for cell in method.cells]

    @property
    def runs(self) -> list[Run]:
        return [run for cell in self.cells for run in cell.runs.values()]

    @property
    def pending(self) -> int:
        return sum(len(cell.pending) for cell in self.cells)

    @cached_property
    def least_spread(self) -> float:
        """The spread that rounding alone gives a difference of two errors.

        Errors move by one test image at a time, so a few seeds can tie by chance. That is no evidence of
        an interval of width 0. 0 and 1 are whole numbers of images too, which serves where all runs tie.
        """
        gaps = np.diff(np.unique(np.round([0, 1, *(run.error for run in self.runs)], 6)))
        return float(gaps.min()) / math.sqrt(6)
