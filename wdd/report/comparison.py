"""Comparing one method with another, paired by seed: each at its best, and setting by setting."""

import math
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from wdd.decay.rules import Step
from wdd.decay.wording import count
from wdd.report.grid import LR, WEIGHT_DECAY, Cell, Experiment, Method, Plane
from wdd.report.intervals import Estimate, Verdict, read_against
from wdd.report.names import what_differs
from wdd.report.tuning import Scores, one_at_a_time_loss, paired_scores
from wdd.report.wording import describe, setting, symbol

NEGLIGIBLE = "decay is negligible"
_MOST_SEEDS = 200


@dataclass(frozen=True)
class Gap:
    """A difference paired by seed, `method` minus `baseline`, and its verdict.

    Attributes:
        scope: What was compared, as in "each at its best".
        values: The mean of each side.
        diverged: How many of the runs that were scored diverged, on each side.
        cells: The two cells, where it compares one setting.
        axes: The two axes, where it compares what tuning them one at a time loses.
        comparisons: How many intervals must hold together, this one included.
        may_be_equivalent: False where a small gap would not show that the two are alike.
        at_chance: Whether every run that was scored, on both sides, did no better than guessing.
    """

    experiment: Experiment
    method: Method
    baseline: Method
    scope: str
    difference: Estimate
    values: tuple[float, float] = (math.nan, math.nan)
    diverged: tuple[int, int] = (0, 0)
    cells: tuple[Cell, Cell] | None = None
    axes: tuple[str, ...] = ()
    comparisons: int = 1
    remarks: tuple[str, ...] = ()
    may_be_equivalent: bool = True
    at_chance: bool = False

    @property
    def interval(self) -> tuple[float, float]:
        return self.difference.interval(self.comparisons)

    @property
    def verdict(self) -> Verdict:
        if self.at_chance:  # any two networks that learn nothing tie
            return "no verdict"
        verdict = read_against(self.interval, self.experiment.margin)
        return "inconclusive" if verdict == "equivalent" and not self.may_be_equivalent else verdict

    @property
    def direction(self) -> str:
        """How the method's mean stands to the baseline's. Unlike "better" and "worse", it is no verdict."""
        return "higher" if self.difference.mean > 0 else "lower"

    @property
    def reading(self) -> str:
        """The verdict in plain words: the method is … than the baseline."""
        if self.verdict != "different":
            return {"equivalent": "no different", "inconclusive": "undecided"}.get(self.verdict, self.verdict)
        if self.experiment.metric.lower_is_better:
            return "worse" if self.difference.mean > 0 else "better"
        return self.direction

    @property
    def is_negligible(self) -> bool:
        """Whether both sides hardly decayed at the settings compared."""
        return all(cell.negligible for cell in self.cells or (self.method.best, self.baseline.best))

    @property
    def has_clear_sign(self) -> bool:
        low, high = self.interval
        return low > 0 or high < 0

    @cached_property
    def seeds_needed(self) -> int | None:
        """The seeds in all that would settle an inconclusive verdict, if the gap and its spread stayed."""

        def decides(seeds: int) -> bool:
            return replace(self, difference=self.difference.with_seeds(seeds)).verdict != "inconclusive"

        if self.verdict != "inconclusive" or not decides(_MOST_SEEDS):
            return None
        return bisect(range(_MOST_SEEDS), False, lo=self.difference.seeds, key=decides)

    @property
    def weight(self) -> tuple[int, bool, float]:
        """A sort key that puts last the gap most worth quoting: the largest real difference, if any."""
        rank = ["no verdict", "equivalent", "inconclusive", "different"].index(self.verdict)
        return rank, not any(self.diverged), abs(self.difference.mean) if rank else 0

    @property
    def notes(self) -> list[str]:
        """What a reader needs beside the verdict."""
        notes = []
        if self.verdict == "inconclusive" and self.has_clear_sign:
            notes.append(f"{self.direction}, but perhaps by too little to matter")
        if self.verdict == "inconclusive":
            notes.append(outlook([self]))
        if self.difference.seeds == 1:
            notes.append("one seed gives no verdict")
        if diverged := sum(self.diverged):
            notes.append(f"{count(diverged, 'run')} diverged")
        return [*notes, *self.remarks]


@dataclass(frozen=True)
class Comparison:
    """A method against a baseline. `by_setting` has a gap for each setting that both were run at."""

    at_best: Gap
    by_setting: list[Gap]

    @property
    def method(self) -> Method:
        return self.at_best.method

    @property
    def baseline(self) -> Method:
        return self.at_best.baseline

    @property
    def methods(self) -> set[Method]:
        return {self.method, self.baseline}

    @property
    def title(self) -> str:
        return f"{self.method.title} against {self.baseline.title}"

    @property
    def is_tuned(self) -> bool:
        return bool(self.method.axes or self.baseline.axes)

    @property
    def differs(self) -> str:
        return what_differs(self.method, self.baseline)

    @property
    def contrary(self) -> list[Gap]:
        """The settings at which the two differ in a way that they do not at their best."""
        different = [gap for gap in self.by_setting if gap.verdict == "different"]
        return [gap for gap in different if gap.reading != self.at_best.reading]


def compare_methods(experiment: Experiment, method: Method, baseline: Method) -> Comparison:
    """Compare any two methods of an experiment."""
    scope = "each at its best" if method.axes or baseline.axes else "at one setting each, untuned"
    at_best = _gap(experiment, method, baseline, scope, [method.cells, baseline.cells])
    if (method.axes or baseline.axes) and at_best.is_negligible:
        at_best = replace(at_best, remarks=(*at_best.remarks, f"{NEGLIGIBLE} at the best setting of both"))
    by_setting = []
    for one, other in matched_cells(method, baseline):
        shown = {flag: one.point[flag] for flag in method.axes or [WEIGHT_DECAY] if flag in one.point}
        gap = _gap(experiment, method, baseline, f"at {describe(shown)}", [[one], [other]])
        gap = replace(gap, cells=(one, other))
        remarks = [NEGLIGIBLE] if gap.is_negligible else []
        if one.point != other.point:
            remarks.append(
                f"{baseline.title} at λ = {setting(other.point[WEIGHT_DECAY])}, which decays as hard"
            )
        by_setting.append(replace(gap, remarks=(*gap.remarks, *remarks)))
    return Comparison(at_best, jointly(by_setting))


def compare_tuning(experiment: Experiment, method: Method, baseline: Method) -> Iterator[Gap]:
    """For each pair of axes that both methods span, compare what each loses by tuning one at a time."""
    others = {(plane.x, plane.y): plane for plane in baseline.planes()}
    for plane in method.planes():
        if other := others.get((plane.x, plane.y)):
            lost = "error" if experiment.metric.is_error else "score"
            scope = f"{lost} lost by tuning {symbol(plane.x)} and {symbol(plane.y)} one at a time"
            gap = _gap(experiment, method, baseline, scope, [plane.cells, other.cells], (plane, other))
            yield replace(gap, axes=(plane.x, plane.y))


def outlook(gaps: list[Gap]) -> str:
    """How many seeds may decide these inconclusive gaps or, if some are beyond reach, the easiest one."""
    needed = sorted((gap.seeds_needed, gap.scope) for gap in gaps if gap.seeds_needed)
    if not needed:
        return f"even {_MOST_SEEDS} seeds per method may not decide it"
    seeds, where = (needed[-1][0], "") if len(needed) == len(gaps) else needed[0]
    return f"about {seeds} seeds per method may decide it {where}".rstrip()


def jointly(gaps: list[Gap], among: list[Gap] | None = None) -> list[Gap]:
    """The gaps, widened so that every interval `among` (by default, these) is right with 95% confidence."""
    comparisons = max(1, sum(gap.difference.seeds > 1 for gap in among or gaps))
    return [replace(gap, comparisons=comparisons) for gap in gaps]


def _gap(
    experiment: Experiment,
    method: Method,
    baseline: Method,
    scope: str,
    grids: list[list[Cell]],
    planes: tuple[Plane, Plane] | None = None,
) -> Gap:
    """The gap between the best of two grids or, given their planes, between their losses from tuning."""
    gap = Gap(experiment, method, baseline, scope, Estimate())
    sides = paired_scores(*grids)
    if not sides:
        return replace(gap, remarks=("no seed has ended on both sides",))
    if all(side.diverged.all() for side in sides):
        return replace(gap, remarks=("every run of both diverged",))
    first, second = map(one_at_a_time_loss, planes, sides) if planes else (side.outcome() for side in sides)
    lost, baseline_lost = (int(side.diverged[side.chosen].sum()) for side in sides)
    at_chance = all(side.at_chance[side.chosen].all() for side in sides)
    remarks = ["neither does better than guessing"] if at_chance else []
    remarks += [*_grid_remarks(method, grids[0], sides[0]), *_grid_remarks(baseline, grids[1], sides[1])]
    return replace(
        gap,
        difference=first.minus(second, experiment.spread_of_ties),
        values=(float(first.held_out.mean()), float(second.held_out.mean())),
        diverged=(lost, baseline_lost),
        remarks=tuple(remarks),
        may_be_equivalent=not lost + baseline_lost,  # two diverged runs tie, but are not alike
        at_chance=at_chance,
    )


def _grid_remarks(method: Method, cells: list[Cell], used: Scores) -> Iterator[str]:
    of_all = f"of the {count(len(cells), 'setting')} of {method.title}"
    if len(used.cells) < len(cells):
        yield f"only {len(used.cells)} {of_all} have these seeds"
    if 2 * (negligible := sum(cell.negligible for cell in cells)) > len(cells) > 1:
        yield f"{NEGLIGIBLE} in {negligible} {of_all}"


def matched_cells(method: Method, baseline: Method) -> list[tuple[Cell, Cell]]:
    """The pairs of cells at one setting.

    λ has other units under each rule, so two known rules are matched by the share that they remove at the
    peak lr. L2 and AdamS have no such share, and are matched with no other rule.
    """
    rules = [rule for rule in (method.rule, baseline.rule) if rule]
    by_share = len(rules) == 2 and rules[0] != rules[1]
    if (by_share or len(rules) == 1) and not all(rule.has_closed_form for rule in rules):
        return []

    def by_place(side: Method) -> dict[frozenset, Cell]:
        places = {}
        for cell in side.cells:
            place: dict[str, object] = dict(cell.point)
            if by_share:
                if not (shrink := peak_shrink(side, cell)):  # with no decay, the rule makes no difference
                    continue
                place[WEIGHT_DECAY] = f"{shrink:.6g}"
            places[frozenset(place.items())] = cell
        return places

    others = by_place(baseline)
    return [(cell, others[place]) for place, cell in by_place(method).items() if place in others]


def peak_shrink(method: Method, cell: Cell) -> float:
    """The share of a weight that a step at the peak lr removes, or 0 if that is unknown."""
    lr, weight_decay = cell.point.get(LR), cell.point.get(WEIGHT_DECAY)
    return (
        method.rule.per_step(Step.at_peak(weight_decay, lr)) if method.rule and lr and weight_decay else 0.0
    )
