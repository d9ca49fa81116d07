"""The paper's three claims, each tested on the methods whose rules bear on it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from wdd.decay.rules import PowerRule, Step
from wdd.decay.wording import count
from wdd.report.grid import DIVERGED_ERROR, LR, WEIGHT_DECAY, Cell, Experiment, Method, Plane
from wdd.report.intervals import GAP, Estimate, Verdict, read_against
from wdd.report.tuning import Outcome, Scores, one_at_a_time_loss, paired_scores
from wdd.report.wording import describe, symbol

CLAIMS = {
    1: "Fixed decay (Eq. 1) and decoupled decay (Eq. 2) perform alike under annealing",
    2: "The gap between Adam and AdamW is small",
    3: "Decoupling does little to separate the hyper-parameters",
}
_NEGLIGIBLE = "decay is negligible"
_LOST = "every run of both diverged"


@dataclass(frozen=True)
class Finding:
    """A seed-paired difference, `first` minus `second`, and what it says about a claim.

    Attributes:
        scope: What was compared.
        values: The mean of each side: an error or, for claim 3, the error lost.
        kept: The share that decay alone keeps on each side, for a comparison of two cells.
        diverged: How many of the runs that were scored diverged.
        comparisons: How many intervals must hold together with this one.
        parts: The comparisons at each λ, of which this is the deciding one.
    """

    claim: int
    first: str
    second: str
    scope: str
    margin: float
    difference: Estimate
    values: tuple[float, float] = (math.nan, math.nan)
    kept: tuple[float | None, float | None] = (None, None)
    diverged: int = 0
    comparisons: int = 1
    remarks: tuple[str, ...] = ()
    parts: tuple["Finding", ...] = ()

    @property
    def interval(self) -> tuple[float, float]:
        return self.difference.interval(self.comparisons)

    @property
    def verdict(self) -> Verdict:
        verdict = read_against(self.interval, self.margin)
        # Two diverged runs tie at 100%, which does not make them alike. Nor does a want of seeds.
        is_open = self.diverged or any(p.difference.seeds < 2 and _LOST not in p.remarks for p in self.parts)
        return "inconclusive" if verdict == "equivalent" and is_open else verdict

    @property
    def notes(self) -> list[str]:
        """What a reader needs beside the verdict."""
        low, high = self.interval
        notes = []
        if self.verdict != "equivalent" and (low > 0 or high < 0):
            worse = self.first if low > 0 else self.second
            doubt = ", but perhaps by less than the margin" if self.verdict == "inconclusive" else ""
            notes.append(f"{worse} {'loses more' if self.claim == 3 else 'is worse'}{doubt}")
        if self.difference.seeds == 1:
            notes.append("one seed gives no verdict")
        if self.diverged:
            notes.append(f"{count(self.diverged, 'diverged run')} counted as 100% error")
        return [*notes, *self.remarks]


def judge_claims(experiment: Experiment, margin: float) -> list[Finding]:
    """A finding for each comparison in `experiment` that bears on a claim."""
    formulations = list(_formulation_pairs(experiment))
    couplings = list(_coupling_pairs(experiment))
    compare = partial(_Comparer, margin, experiment.least_spread)
    by_strength = [compare(1, *pair).at_each_strength() for pair in formulations]
    tests = sum(part.difference.seeds > 1 for parts in by_strength for part in parts)
    families = [
        [compare(1, *pair).at_best() for pair in formulations if pair[0].axes or pair[1].axes],
        [compare(2, *pair).at_best() for pair in couplings],
        [finding for pair in couplings for finding in compare(3, *pair).tuning_losses()],
    ]
    return [
        *(
            _overall([replace(part, comparisons=max(1, tests)) for part in parts])
            for parts in by_strength
            if parts
        ),
        *(replace(finding, comparisons=len(family)) for family in families for finding in family),
    ]


def _overall(parts: list[Finding]) -> Finding:
    """Different if any part is, and equivalent if all are. It quotes the deciding part."""

    def weight(part: Finding) -> tuple[int, float]:
        rank = ["no verdict", "equivalent", "inconclusive", "different"].index(part.verdict)
        return rank, np.nan_to_num(abs(part.difference.mean), nan=-1)

    deciding = max(parts, key=weight)
    if len(parts) == 1:
        return deciding
    tally = [part.verdict for part in parts]
    remarks = [", ".join(f"{tally.count(verdict)} {verdict}" for verdict in sorted(set(tally)))]
    if deciding.difference.seeds and all(_NEGLIGIBLE in p.remarks for p in parts if p.difference.seeds):
        remarks.append(f"{_NEGLIGIBLE} in all of them, so they do not test the claim")
    scope = f"overall, on {len(parts)} settings; the gap quoted is {deciding.scope}"
    return replace(deciding, scope=scope, remarks=tuple(remarks), parts=tuple(parts))


@dataclass(frozen=True)
class _Comparer:
    margin: float
    least_spread: float
    claim: int
    first: Method
    second: Method

    def at_each_strength(self) -> list[Finding]:
        """A comparison of each pair of cells that start with the same decay."""
        findings = []
        for one, other in _level_cells(self.first, self.second):
            shown = {f: v for f, v in one.point.items() if f in (*self.first.axes, WEIGHT_DECAY)}
            sides = paired_scores((self.first, [one]), (self.second, [other]))
            remarks = [_NEGLIGIBLE] if one.negligible and other.negligible else []
            finding = self._finding(f"at {describe(shown)}", sides, [s.outcome() for s in sides], remarks)
            findings.append(replace(finding, kept=(one.kept, other.kept)))
        return findings

    def at_best(self) -> Finding:
        """A comparison of the two methods, each at the cell that other seeds choose for it."""
        sides = paired_scores((self.first, self.first.cells), (self.second, self.second.cells))
        scope = "each at its best" if self.first.axes or self.second.axes else "at one setting each, untuned"
        remarks = self._grid_remarks([self.first.cells, self.second.cells], [side.cells for side in sides])
        if self.first.best.negligible and self.second.best.negligible:
            remarks.append(f"{_NEGLIGIBLE} at the best setting of both")
        return self._finding(scope, sides, [side.outcome() for side in sides], remarks)

    def tuning_losses(self) -> Iterator[Finding]:
        """For each pair of axes that both methods span, how much each loses by tuning one at a time."""
        seconds = {(plane.x, plane.y): plane for plane in self.second.planes()}
        for plane in self.first.planes():
            if other := seconds.get((plane.x, plane.y)):
                yield self._tuning_loss([plane, other])

    def _tuning_loss(self, planes: list[Plane]) -> Finding:
        sides = paired_scores(*((plane.method, plane.cells) for plane in planes))
        return self._finding(
            f"error lost by tuning {symbol(planes[0].x)} and {symbol(planes[0].y)} one at a time",
            sides,
            [one_at_a_time_loss(plane, side) for plane, side in zip(planes, sides, strict=False)],
            self._grid_remarks([plane.cells for plane in planes], [side.cells for side in sides]),
        )

    def _grid_remarks(self, grids: list[list[Cell]], used: list[list[Cell]]) -> list[str]:
        remarks = []
        for method, cells, complete in zip((self.first, self.second), grids, used, strict=False):
            of_all = f"of the {count(len(cells), 'setting')} of {method.label}"
            if len(complete) < len(cells):
                remarks.append(f"only {len(complete)} {of_all} have these seeds")
            if 2 * (negligible := sum(cell.negligible for cell in cells)) > len(cells):
                remarks.append(f"{_NEGLIGIBLE} in {negligible} {of_all}")
        return remarks

    def _finding(
        self, scope: str, sides: list[Scores], outcomes: list[Outcome], remarks: list[str]
    ) -> Finding:
        finding = partial(Finding, self.claim, self.first.label, self.second.label, scope, self.margin)
        if not sides:
            return finding(Estimate(), remarks=tuple(remarks or ["no seed has ended on both sides"]))
        if all(np.all(side.errors == DIVERGED_ERROR) for side in sides):
            return finding(Estimate(), remarks=(_LOST,))
        first, second = outcomes
        return finding(
            Estimate.of(first.values - second.values, GAP, self.least_spread, first.unseen + second.unseen),
            values=(float(first.values.mean()), float(second.values.mean())),
            diverged=sum(int(np.sum(side.at_best() == DIVERGED_ERROR)) for side in sides),
            remarks=tuple(remarks),
        )


def _formulation_pairs(experiment: Experiment) -> Iterator[tuple[Method, Method]]:
    """Each method whose decay ignores the schedule, with the closest one whose decay follows it."""
    if experiment.recipe.get("schedule.shape") == "constant" or experiment.recipe.get("schedule.floor") == 1:
        return
    for fixed in experiment.methods:
        if _schedule_power(fixed) == 0:
            partners = [
                m for m in experiment.methods if _schedule_power(m) == 1 and _same_but_decay(fixed, m)
            ]
            partner = max(partners, key=lambda other: len(_level_cells(fixed, other)), default=None)
            if partner and not _decay_alike(fixed, partner):
                yield fixed, partner


def _decay_alike(fixed: Method, partner: Method) -> bool:
    """Whether the two rules keep the same share: the run ended before lr fell, as one epoch does."""
    alike = [
        math.isclose(math.log(one.kept), math.log(other.kept), rel_tol=1e-4)
        for one, other in _level_cells(fixed, partner)
        if one.kept and other.kept
    ]
    return bool(alike) and all(alike)


def _coupling_pairs(experiment: Experiment) -> Iterator[tuple[Method, Method]]:
    """Adam with L2, with each Adam whose decay is decoupled and follows the schedule."""
    for coupled in experiment.methods:
        if _family(coupled) == "Adam" and coupled.rule and coupled.rule.in_gradient:
            for decoupled in experiment.methods:
                if _schedule_power(decoupled) == 1 and _same_but_decay(coupled, decoupled):
                    yield coupled, decoupled


def _schedule_power(method: Method) -> float | None:
    return method.rule.schedule_power if isinstance(method.rule, PowerRule) else None


def _family(method: Method) -> str:
    return str(method.settings.get("optimizer")).rpartition(".")[2].removesuffix("W")


def _same_but_decay(one: Method, other: Method) -> bool:
    shared = (one.settings.keys() & other.settings.keys()) - {"optimizer"}
    return _family(one) == _family(other) and all(
        one.settings[flag] == other.settings[flag] for flag in shared if "decay" not in flag
    )


def _level_cells(first: Method, second: Method) -> list[tuple[Cell, Cell]]:
    """The pairs of cells that differ only in the rule, and remove the same share at the peak lr."""

    def by_start(method: Method) -> dict[tuple, Cell]:
        cells = {}
        for cell in method.cells:
            lr, weight_decay = cell.point.get(LR), cell.point.get(WEIGHT_DECAY)
            if method.rule and lr and weight_decay:
                shrink = method.rule.per_step(Step(weight_decay, lr, lr))
                cells[tuple((cell.point | {WEIGHT_DECAY: f"{shrink:.6g}"}).items())] = cell
        return cells

    seconds = by_start(second)
    return [(cell, seconds[start]) for start, cell in by_start(first).items() if start in seconds]
