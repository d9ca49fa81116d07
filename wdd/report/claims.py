"""The paper's three claims. Each is a comparison of two methods that differ only in their decay rule."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from wdd.decay.rules import PowerRule
from wdd.report.comparison import (
    NEGLIGIBLE,
    Comparison,
    Gap,
    compare_methods,
    compare_tuning,
    jointly,
    matched_cells,
    peak_shrink,
)
from wdd.report.grid import LR, WEIGHT_DECAY, Experiment, Method
from wdd.report.wording import symbol

_STATEMENTS = {
    1: "{both} perform alike",
    2: "the gap between {both} is small",
    3: "decoupling hardly makes tuning easier",
}
_RULE_FLAGS = ("optimizer.decay", "optimizer.decoupled_weight_decay")


@dataclass(frozen=True)
class Claim:
    """One of the paper's claims, tested on one pair of methods.

    Attributes:
        overall: The gap that decides it.
        details: Other gaps that bear on it.
        untested: Why these runs are no evidence either way, if they are not.
    """

    number: int
    comparison: Comparison
    overall: Gap
    details: list[Gap]
    untested: str

    def statement(self, both: str = "") -> str:
        """What the paper says of this pair. `both` stands for their two names."""
        both = both or f"{self.comparison.method.title} and {self.comparison.baseline.title}"
        return _STATEMENTS[self.number].format(both=both)

    @property
    def status(self) -> str:
        """The end of the sentence "The claim …"."""
        verdict = self.overall.verdict
        if self.untested:
            return f"is not tested, since {self.untested}"
        if self.number == 3 and verdict != "equivalent" and self.overall.interval[1] < 0:
            return "holds: here it makes tuning harder"
        if verdict in ("inconclusive", "no verdict"):
            return "is undecided"
        if self.number == 1 and verdict == "different":
            return _where_it_fails(self.comparison.by_setting)
        status = "holds" if verdict == "equivalent" else "does not hold"
        # One λ means very different things under L2 and under decoupled decay.
        if self.number == 2 and any(WEIGHT_DECAY not in method.axes for method in self.comparison.methods):
            return f"{status} as run, though a fair test would tune λ for both"
        return status


def _where_it_fails(parts: list[Gap]) -> str:
    """The status of claim 1, given that the two differ at some of these settings."""
    failing = [_strength(part) for part in parts if part.verdict == "different"]
    holding = [part for part in parts if part.verdict == "equivalent"]
    if holding and all(part.is_negligible for part in holding):
        return "holds only where decay is negligible"
    if holding:
        is_weak = max(map(_strength, holding)) < min(failing)
        return "holds only for weak decay" if is_weak else "holds only at some settings"
    others = [_strength(part) for part in parts if part.verdict != "different"]
    return "fails for strong decay" if others and max(others) < min(failing) else "does not hold"


def judge_claims(experiment: Experiment) -> list[Claim]:
    """A claim for each pair of methods that bears on one. Intervals of one kind hold together."""
    if not experiment.metric.lower_is_better:
        return []
    formulations = [compare_methods(experiment, *pair) for pair in _formulation_pairs(experiment)]
    couplings = [compare_methods(experiment, *pair) for pair in _coupling_pairs(experiment)]
    settings = [gap for comparison in formulations for gap in comparison.by_setting]
    claims = []
    for comparison, at_best in zip(formulations, jointly([c.at_best for c in formulations]), strict=True):
        parts = jointly(comparison.by_setting, among=settings)
        gaps = [*parts, at_best] if comparison.is_tuned else parts
        if gaps:
            overall, *details = [_overall(parts), *gaps] if len(parts) > 1 else gaps
            scored = [gap for gap in parts or gaps if gap.difference.seeds and not gap.at_chance]
            is_idle = overall.verdict == "equivalent" and all(gap.is_negligible for gap in scored)
            untested = NEGLIGIBLE if is_idle else ""
            claims.append(_claim(1, Comparison(at_best, parts), overall, details, untested))
    for comparison, at_best in zip(couplings, jointly([c.at_best for c in couplings]), strict=True):
        untested = _never_decays(comparison.baseline)
        claims.append(_claim(2, replace(comparison, at_best=at_best), at_best, [], untested))
    losses = [(c, gap) for c in couplings for gap in compare_tuning(experiment, c.method, c.baseline)]
    for (comparison, _), gap in zip(losses, jointly([gap for _, gap in losses]), strict=True):
        claims.append(_claim(3, comparison, gap, [], _never_decays(gap.baseline) or _nothing_to_tune(gap)))
    return claims


def _claim(number: int, comparison: Comparison, overall: Gap, details: list[Gap], untested: str) -> Claim:
    if untested:  # verdicts.csv has no status, so its note must say this
        overall = replace(overall, remarks=(*overall.remarks, f"no test of the claim, since {untested}"))
    return Claim(number, comparison, overall, details, untested)


def _never_decays(method: Method) -> str:
    """AdamW that hardly decays is plain Adam, which says nothing of decoupling."""
    is_idle = all(cell.negligible for cell in method.cells)
    return f"{NEGLIGIBLE} in every run of {method.title}" if is_idle else ""


def _nothing_to_tune(gap: Gap) -> str:
    """Where an axis hardly changes the score, any order of tuning loses nothing, whatever the rule."""
    experiment = gap.experiment
    for axis in gap.axes if gap.verdict != "no verdict" else ():
        if flat := [side.title for side in (gap.method, gap.baseline) if experiment.is_flat(side, axis)]:
            return f"{symbol(axis)} hardly changes the best {experiment.metric.name} of {' or '.join(flat)}"
    return ""


def _overall(parts: list[Gap]) -> Gap:
    """All settings' verdict: different if any is, equivalent if all are. It quotes the deciding one."""
    deciding = max(parts, key=lambda part: part.weight)
    tally = [part.verdict for part in parts]
    awaits_seeds = any(
        part.difference.seeds < 2
        and not all(cell.runs and cell.diverged == len(cell.runs) for cell in part.cells or ())
        for part in parts
    )
    return replace(
        deciding,
        scope=f"overall, on {len(parts)} settings; the gap quoted is {deciding.scope}",
        remarks=(", ".join(f"{tally.count(verdict)} {verdict}" for verdict in sorted(set(tally))),),
        may_be_equivalent=deciding.may_be_equivalent and not awaits_seeds,
    )


def _strength(part: Gap) -> float:
    assert part.cells
    return peak_shrink(part.baseline, part.cells[1])


def _formulation_pairs(experiment: Experiment) -> Iterator[tuple[Method, Method]]:
    """Each method whose decay ignores the schedule, with the closest one whose decay follows it."""
    for fixed in experiment.methods:
        anneals = (
            fixed.constants.get("schedule.shape") != "constant" and fixed.constants.get("schedule.floor") != 1
        )
        if anneals and _schedule_power(fixed) == 0:
            partners = _decoupled_partners(experiment, fixed)
            partner = max(partners, key=lambda other: len(matched_cells(fixed, other)), default=None)
            if partner and not _decay_alike(fixed, partner):
                yield fixed, partner


def _decay_alike(fixed: Method, partner: Method) -> bool:
    """Whether the two rules kept the same share, as they do in a run that ends before lr falls."""
    alike = [
        math.isclose(math.log(one.kept), math.log(other.kept), rel_tol=1e-4)
        for one, other in matched_cells(fixed, partner)
        if one.kept and other.kept
    ]
    return bool(alike) and all(alike)


def _coupling_pairs(experiment: Experiment) -> Iterator[tuple[Method, Method]]:
    """Adam with L2, with each Adam whose decay is decoupled and follows the schedule."""
    for coupled in experiment.methods:
        if coupled.family == "Adam" and coupled.rule and coupled.rule.in_gradient:
            yield from ((coupled, partner) for partner in _decoupled_partners(experiment, coupled))


def _decoupled_partners(experiment: Experiment, method: Method) -> list[Method]:
    return [
        other for other in experiment.methods if _schedule_power(other) == 1 and _same_but_rule(method, other)
    ]


def _schedule_power(method: Method) -> float | None:
    return method.rule.schedule_power if isinstance(method.rule, PowerRule) else None


def _same_but_rule(one: Method, other: Method) -> bool:
    def agree(flag: str) -> bool:
        values = [method.constants.get(flag) for method in (one, other)]
        if flag.startswith("optimizer.") and None in values:
            # Only one of the two classes takes this argument, so it must be off. "zero" is `decay_toward`'s.
            return not any(values) or "zero" in values
        return values[0] == values[1]

    flags = (one.constants.keys() | other.constants.keys()) - {
        "optimizer",
        LR,
        WEIGHT_DECAY,
        *one.axes,
        *other.axes,
    }
    return one.family == other.family and all(
        agree(flag) for flag in flags if ".".join(flag.split(".")[:2]) not in _RULE_FLAGS
    )
