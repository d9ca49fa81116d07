"""What a decay setting will do over a run, worked out with no training."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

from wdd.decay.quadrature import nodes
from wdd.decay.rules import (
    DecayTooStrongError,
    PowerRule,
    Rule,
    Step,
    as_rule,
    checked_per_step,
    require_valid_options,
)
from wdd.decay.schedules import DecaySchedule, Schedule
from wdd.decay.wording import count, line, number, share
from wdd.errors import require

MOST_STEPS = 10**12
# A rule that reads `Step.index` may do anything at any step, so it is asked about each, up to this many.
MOST_STEPS_ONE_BY_ONE = 10**6
# Where d depends on more than lr, the run is summed in this many parts. A schedule of λ is smooth and needs
# few. A rule that reads `Step.index` or `Step.progress` gets more.
_BLOCKS_FOR_DECAY_SCHEDULE, _BLOCKS_FOR_TIMED_RULE = 512, 4096
_CONSTANT = DecaySchedule()


class Point(NamedTuple):
    """One step of the run, which stands for `weight` steps in a sum.

    `per_step` is d and `effective` is d/lr. Either is None where the settings alone do not give it.
    """

    step: int
    weight: float
    lr: float
    per_step: float | None
    effective: float | None


@dataclass(frozen=True)
class Forecast:
    """A decay setting followed through a run. Build one with `forecast`."""

    rule: Rule
    lr: float
    weight_decay: float
    schedule: Schedule
    steps_per_epoch: int | None
    total_steps: int
    decay_schedule: DecaySchedule = _CONSTANT
    cautious_decay: bool = False
    decay_toward: str = "zero"

    @cached_property
    def points(self) -> list[Point]:
        """The first and last steps, those at which lr turns, and enough between to sum or draw the run."""
        try:
            return self._points(_Timeless, _BLOCKS_FOR_DECAY_SCHEDULE if self.decay_schedule.moves else None)
        except _ReadsTheTimeError:
            return self._points(Step, _BLOCKS_FOR_TIMED_RULE)

    def step(self, index: int, lr: float, kind: type[Step] = Step) -> Step:
        """What the rule is given at the step with this index and learning rate."""
        weight_decay = self.decay_schedule.weight_decay(self.weight_decay, index, self.total_steps)
        return kind(weight_decay, self.lr, lr, None, index, self.total_steps)

    def _points(self, kind: type[Step], blocks: int | None) -> list[Point]:
        cut = self.decay_schedule.steps_with_decay(self.total_steps)
        points = []
        for index, multiplier, weight in nodes(
            self.schedule, self.steps_per_epoch, self.total_steps, cut, blocks
        ):
            step = self.step(index, self.lr * multiplier, kind)
            points.append(Point(index, weight, step.lr, *_evaluate(self.rule, step)))
        return points

    @property
    def epochs(self) -> float | None:
        return self.total_steps / self.steps_per_epoch if self.steps_per_epoch else None

    @property
    def highest_weight_decay(self) -> float:
        return max(self.weight_decay, self.decay_schedule.final or 0)

    @property
    def peak_per_step(self) -> float | None:
        """The share that a step removes at the peak learning rate and the starting λ: the paper's λ′."""
        return self.rule.per_step(self.step(0, self.lr)) if self.rule.has_closed_form else None

    @cached_property
    def product(self) -> float | None:
        """∏(1 − d) over the run, where the settings alone give d."""
        if not self.rule.has_closed_form or self._is_too_long:
            return None
        if self._reads_index:
            return math.exp(math.fsum(math.log1p(-self._per_step(at)) for at in range(self.total_steps)))
        logs = (point.weight * math.log1p(-point.per_step) for point in self.points if point.per_step)
        return math.exp(math.fsum(logs))

    def _per_step(self, index: int) -> float:
        lr = self.lr * self.schedule.multiplier(index, self.steps_per_epoch, self.total_steps)
        return checked_per_step(self.rule, self.step(index, lr))

    @cached_property
    def _reads_index(self) -> bool:
        try:
            for point in [] if isinstance(self.rule, PowerRule) else self.points:
                self.rule.per_step(self.step(point.step, point.lr, _WithProgressOnly))
        except _ReadsTheTimeError:
            return True
        return False

    @property
    def _is_too_long(self) -> bool:
        return self.total_steps > MOST_STEPS_ONE_BY_ONE and self._reads_index

    @property
    def kept(self) -> float | None:
        """The share of the weights' size that decay alone would keep, unless there is a `why_unknown`."""
        return None if self.why_unknown else self.product

    @property
    def why_unknown(self) -> str | None:
        if not self.rule.has_closed_form:
            return "what this rule removes depends on the gradients"
        if self._is_too_long:
            return f"a rule that reads step.index is followed for at most {MOST_STEPS_ONE_BY_ONE:,} steps"
        if self.cautious_decay:
            return "what cautious decay skips depends on the gradients"
        if self.decay_toward == "init":
            return "decay pulls toward the initial weights, not toward 0"
        return None

    @property
    def effective_first(self) -> float | None:
        """d/lr at the first step. None where it depends on the gradients."""
        return self.points[0].effective

    @property
    def effective_last(self) -> float | None:
        return self.points[-1].effective

    @property
    def timescale_steps(self) -> float | None:
        """1/d at the peak lr: the steps in which decay shrinks a weight e times. None without a d above 0."""
        return 1 / self.peak_per_step if self.peak_per_step else None

    @property
    def timescale_epochs(self) -> float | None:
        steps = self.timescale_steps
        return steps / self.steps_per_epoch if steps and self.steps_per_epoch else None

    def lines(self) -> list[str]:
        """The rule, the strength and the outcome, a line each."""
        options = ", cautious" * self.cautious_decay + ", toward init" * (self.decay_toward == "init")
        return [
            line("rule", f"{self.rule.name}: {self.rule.equation}{options}"),
            line("decay", f"{self._strength()}; effective factor {self._movement()}"),
            line("kept", self._outcome()),
        ]

    def _strength(self) -> str:
        text, moving = f"λ = {number(self.weight_decay)}", self.decay_schedule
        if moving.shape != "constant":
            text += f" to {number(moving.final or 0)} ({moving.shape})"
        elif self.peak_per_step:
            text += f", λ′ = {number(self.peak_per_step)}"
        return text + (f", off after {share(moving.until)} of the run" if moving.until < 1 else "")

    def _movement(self) -> str:
        factors = [point.effective for point in self.points if point.effective is not None]
        if not factors:
            return "follows the gradients" if self.rule.needs_second_moment else "undefined at lr 0"
        first, last, lowest, highest = factors[0], factors[-1], min(factors), max(factors)
        if math.isclose(lowest, highest):
            return f"stays at {number(first)}"
        if math.isclose(first, lowest) and math.isclose(last, highest):
            growth = f" (×{number(last / first)})" if first > 0 and last < math.inf else ""
            return f"rises from {number(first)} to {number(last)}{growth}"
        if math.isclose(first, highest) and math.isclose(last, lowest):
            return f"falls from {number(first)} to {number(last)}"
        return f"moves between {number(lowest)} and {number(highest)}"

    def _outcome(self) -> str:
        length = count(self.epochs, "epoch") if self.epochs else count(self.total_steps, "step")
        if self.product is None and self.highest_weight_decay:
            return f"not known before training: {self.why_unknown}"
        kept = share(1.0 if self.product is None else self.product)
        of = "any distance from the initial weights" if self.decay_toward == "init" else "the weights' size"
        if self.cautious_decay and self.highest_weight_decay:
            return f"at least {kept} of {of}: {self.why_unknown}"
        return f"{kept} of {of} after {length}, by decay alone"


def forecast(
    rule: str | Rule,
    *,
    lr: float,
    weight_decay: float,
    schedule: Schedule,
    steps_per_epoch: int | None,
    total_steps: int,
    decay_schedule: DecaySchedule = _CONSTANT,
    cautious_decay: bool = False,
    decay_toward: str = "zero",
) -> Forecast:
    """Follow `rule` through a run whose peak learning rate is `lr`. `steps_per_epoch` may be None.

    >>> run = dict(schedule=Schedule(), steps_per_epoch=98, total_steps=9800)
    >>> print(*forecast("fixed", lr=1e-3, weight_decay=1e-2, **run).lines(), sep="\\n")
    rule       fixed: d = α·λ
    decay      λ = 0.01, λ′ = 1e-5; effective factor rises from 0.01 to 40.53 (×4,053)
    kept       90.665% of the weights' size after 100 epochs, by decay alone

    Raises:
        DecayTooStrongError: If a step would have d ≥ 1.
    """
    for name, value in {"lr": lr, "weight_decay": weight_decay}.items():
        require(0 <= value < math.inf, f"{name} must be finite and at least 0, not {value}")
    for name, steps in {"an epoch": steps_per_epoch, "a run": total_steps}.items():
        if steps is not None:
            require(
                1 <= steps <= MOST_STEPS, f"{name} must have from 1 to {MOST_STEPS:,} steps, not {steps:,}"
            )
    rule = as_rule(rule)
    require_valid_options(rule, cautious_decay, decay_toward)
    schedule.require_fits(steps_per_epoch, total_steps)
    options = decay_schedule, cautious_decay, decay_toward
    run = Forecast(rule, lr, weight_decay, schedule, steps_per_epoch, int(total_steps), *options)
    if not _is_safe_throughout(run):
        _ = run.points  # working them out refuses any d ≥ 1
    return run


def _is_safe_throughout(run: Forecast) -> bool:
    """Whether d is known to stay under 1 without visiting the steps, which a large sweep has no time for.

    A power rule's d is largest at the highest lr and λ.
    """
    if isinstance(run.rule, PowerRule):
        with suppress(DecayTooStrongError):  # the run may never have both at once
            checked_per_step(run.rule, Step.at_peak(run.highest_weight_decay, run.lr))
            return True
    return not run.rule.has_closed_form


def _evaluate(rule: Rule, step: Step) -> tuple[float | None, float | None]:
    if rule.needs_second_moment:
        return None, None
    per_step = None if rule.in_gradient else checked_per_step(rule, step)
    effective = rule.effective(step)
    return per_step, None if math.isnan(effective) else effective


class _ReadsTheTimeError(Exception):
    pass


class _Timeless(Step):
    """A step that raises if a rule reads `index` or `progress`. A rule that does not needs fewer points."""

    @property
    def index(self) -> NoReturn:
        raise _ReadsTheTimeError


class _WithProgressOnly(_Timeless):
    """A step whose `progress` may be read, but not its `index`."""

    @property
    def progress(self) -> float:
        return Step(*self).progress
