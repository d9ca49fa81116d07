"""What the report compares: an experiment has methods, a method has cells, and a cell has a run per seed.

A method is one way to train, such as AdamW. An axis is a numeric flag that it is tuned on, such as the
learning rate or the weight decay λ. A cell is one choice of a value on each axis.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

import numpy as np

from wdd.config.flags import Flags
from wdd.decay.rules import Rule
from wdd.report.metric import Metric

LR = "optimizer.lr"
WRAPPED_LR = "optimizer.optimizer.lr"  # the lr inside `wdd.Decayed`, which a report reads as `LR`
WEIGHT_DECAY = "optimizer.weight_decay"
NEGLIGIBLE_SHRINK = 0.01


@dataclass(frozen=True)
class Run:
    """A run that has ended.

    Attributes:
        score: Its value of the report's metric.
        ranking: The value that tuning tries to lower: `score`, or the task's metric if a lower score is not
            a better one.
        guide: The value by which settings are chosen: `ranking`, on the validation split if there is one.
        kept: The share of a weight that the decay which it applied would keep, if that is known.
        at_chance: Whether it finished with the score that guessing gets.
    """

    folder: str
    diverged: bool
    score: float
    ranking: float
    guide: float
    kept: float | None = None
    at_chance: bool = False


@dataclass(eq=False)
class Cell:
    """One setting of the axes, with its runs by seed and the seeds still to come."""

    point: dict[str, float]
    runs: dict[int, Run] = field(default_factory=dict)
    pending: set[int] = field(default_factory=set)

    @property
    def scores(self) -> list[float]:
        return [run.score for run in self.runs.values()]

    @property
    def score(self) -> float:
        return fmean(self.scores) if self.runs else math.nan

    @property
    def diverged(self) -> int:
        return sum(run.diverged for run in self.runs.values())

    @property
    def rank(self) -> tuple[float, int]:
        """A sort key that puts the best cell first."""
        return fmean(run.guide for run in self.runs.values()) if self.runs else math.inf, self.diverged

    @property
    def kept(self) -> float | None:
        known = [run.kept for run in self.runs.values() if run.kept is not None]
        return fmean(known) if known else None

    @property
    def negligible(self) -> bool:
        return self.kept is not None and self.kept > 1 - NEGLIGIBLE_SHRINK


@dataclass(eq=False)
class Method:
    """One arm of a study, over all its settings and seeds.

    Attributes:
        names: Its runs' names. Plain fits of one method may have several.
        settings: Its flags, other than the axes.
        rule: Its decay rule, unless that is a user's class.
        chosen_on: The score by which its best cell is chosen, such as "validation error".
        label: A unique name made from `names`, for CSV files and `--baseline`.
        known_as: Its usual name, such as "AdamW" for the shipped config `adamw`.
        title: The name on the page: `known_as`, unless the user chose another.
    """

    names: list[str]
    settings: Flags
    rule: Rule | None
    cells: list[Cell]
    chosen_on: str = ""
    label: str = ""
    known_as: str = ""
    title: str = ""

    @property
    def family(self) -> str:
        """The class name of the optimizer, or of the one that it wraps, with AdamW as Adam."""
        return (
            str(self.settings.get("optimizer.optimizer", self.settings.get("optimizer")))
            .rpartition(".")[2]
            .replace("AdamW", "Adam")
        )

    @cached_property
    def axes(self) -> list[str]:
        """The axes along which this method's cells differ."""
        flags = dict.fromkeys(flag for cell in self.cells for flag in cell.point)
        return [flag for flag in flags if len({cell.point.get(flag) for cell in self.cells}) > 1]

    @cached_property
    def constants(self) -> Flags:
        """Every flag that is the same in all its runs."""
        return self.settings | {f: v for f, v in self.cells[0].point.items() if f not in self.axes}

    @cached_property
    def best(self) -> Cell:
        """The best cell on all seeds together, or any cell if no run has ended."""
        return min(self.cells, key=lambda cell: cell.rank)

    def along(self, *axes: str, through: Cell | None = None) -> list[Cell]:
        """The cells that differ from one cell, by default the best, only on these axes."""
        held = {flag: value for flag, value in (through or self.best).point.items() if flag not in axes}
        flags = {*held, *axes}
        return [c for c in self.cells if c.point.keys() == flags and held.items() <= c.point.items()]

    def held(self, *axes: str, through: Cell | None = None) -> dict[str, float]:
        """The values of this method's other axes in the cells that `along` gives."""
        point = (through or self.best).point
        return {flag: value for flag, value in point.items() if flag in self.axes and flag not in axes}

    def planes(self) -> Iterator["Plane"]:
        """The first axis (lr, if it varies) against each other one, where most pairs have a cell."""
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
    """Methods that may be compared: those of one sweep (or the plain fits), on one task, data and code.

    Attributes:
        study: The sweep's name.
        methods: In the study's order.
        apart: What sets it apart from the study's other experiments, if it has any.
        setup: The runs' length and data, as in "8 epochs on digits".
        clock: What its runs are counted in: "epoch" or "step".
        notices: What a reader must know before trusting it.
    """

    study: str
    methods: list[Method]
    metric: Metric
    apart: str = ""
    setup: str = ""
    clock: str = "epoch"
    notices: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.study} ({self.apart})" if self.apart else self.study

    @property
    def margin(self) -> float:
        return self.metric.margin

    @property
    def cells(self) -> list[Cell]:
        return [cell for method in self.methods for cell in method.cells]

    @property
    def runs(self) -> list[Run]:
        return [run for cell in self.cells for run in cell.runs.values()]

    @property
    def pending(self) -> int:
        return sum(len(cell.pending) for cell in self.cells)

    def called(self, name: str) -> list[Method]:
        """The method with this label, or else those with this name or title."""
        labelled = [method for method in self.methods if name == method.label]
        return labelled or [m for m in self.methods if name in (*m.names, m.known_as, m.title)]

    def is_flat(self, method: Method, axis: str) -> bool:
        """Whether moving along `axis` from the method's best cell changes the score by under the margin."""
        scores = [cell.score for cell in method.along(axis)]
        return self.metric.lower_is_better and len(scores) > 1 and bool(np.ptp(scores) < self.margin)

    @cached_property
    def spread_of_ties(self) -> float:
        """The standard deviation that rounding alone gives a difference of two errors.

        An error moves by one test example at a time, so a few seeds can tie by chance. The size of that move
        is taken to be the smallest gap between any two errors, 0 and 1 included.
        """
        if not self.metric.is_error:
            return 0.0
        gaps = np.diff(np.unique(np.round([0, 1, *(run.score for run in self.runs)], 6)))
        return float(gaps.min()) / math.sqrt(6)
