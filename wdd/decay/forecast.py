"""What a decay setting will do over a run, worked out with no training."""

import math
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

from wdd.decay.quadrature import nodes
from wdd.decay.rules import DecayTooStrongError, PowerRule, Rule, Step, as_rule, checked_per_step
from wdd.decay.schedules import Schedule
from wdd.decay.wording import count, line, number, share
from wdd.errors import require

MOST_STEPS = 10**12


class Point(NamedTuple):
    """One step of the run, which stands for `weight` steps in a sum. What the rule lacks is None."""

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
    steps_per_epoch: int
    total_steps: int

    @cached_property
    def points(self) -> list[Point]:
        """The first and last steps, those at which lr turns, and enough between to sum or draw the run."""
        evaluate = cache(partial(_evaluate, self.rule, self.weight_decay, self.lr))
        return [
            Point(node.step, node.weight, self.lr * node.multiplier, *evaluate(node.multiplier))
            for node in nodes(self.schedule, self.steps_per_epoch, self.total_steps)
        ]

    @property
    def epochs(self) -> float:
        return self.total_steps / self.steps_per_epoch

    @property
    def peak_per_step(self) -> float | None:
        """d at the peak learning rate: the paper's λ′."""
        if not self.rule.has_closed_form:
            return None
        return self.rule.per_step(Step(self.weight_decay, self.lr, self.lr))

    @cached_property
    def log_kept(self) -> float | None:
        """Σ log(1 − d), which stays accurate where `kept` rounds to 0 or 1."""
        if not self.rule.has_closed_form:
            return None
        return math.fsum(
            point.weight * math.log1p(-point.per_step) for point in self.points if point.per_step
        )

    @property
    def kept(self) -> float | None:
        """∏(1 − d): the share of the weights' size that decay alone would keep."""
        log_kept = self.log_kept
        return None if log_kept is None else math.exp(log_kept)

    @property
    def effective_first(self) -> float | None:
        """d/lr at the first step. None where it depends on the gradients."""
        return self.points[0].effective

    @property
    def effective_last(self) -> float | None:
        return self.points[-1].effective

    @property
    def timescale_steps(self) -> float | None:
        """1/d at the peak learning rate. None where there is no d, or it is 0."""
        return 1 / self.peak_per_step if self.peak_per_step else None

    @property
    def timescale_epochs(self) -> float | None:
        return self.timescale_steps and self.timescale_steps / self.steps_per_epoch

    def lines(self) -> list[str]:
        """The rule, the strength and the outcome, a line each."""
        strength = f"λ = {number(self.weight_decay)}"
        if self.peak_per_step:
            strength += f", λ′ = {number(self.peak_per_step)}"
        return [
            line("rule", f"{self.rule.name}: {self.rule.equation}"),
            line("decay", f"{strength}; effective factor {self._movement()}"),
            line("kept", self._outcome()),
        ]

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
        if self.kept is None and self.weight_decay:
            return "not known before training: what this rule removes depends on the gradients"
        kept = share(1.0 if self.kept is None else self.kept)
        return f"{kept} of the weights' size after {count(self.epochs, 'epoch')}, by decay alone"


def forecast(
    rule: str | Rule,
    *,
    lr: float,
    weight_decay: float,
    schedule: Schedule,
    steps_per_epoch: int,
    total_steps: int,
) -> Forecast:
    """Follow `rule` through a run whose peak learning rate is `lr`.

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
    for name, value in {"an epoch": steps_per_epoch, "a run": total_steps}.items():
        require(1 <= value <= MOST_STEPS, f"{name} must have from 1 to {MOST_STEPS:,} steps, not {value:,}")
    schedule.require_fits(steps_per_epoch, total_steps)
    run = Forecast(as_rule(rule), lr, weight_decay, schedule, steps_per_epoch, int(total_steps))
    if not _is_safe_throughout(run.rule, Step(weight_decay, lr, lr)):
        _ = run.points  # which checks each of them
    return run


def _is_safe_throughout(rule: Rule, peak: Step) -> bool:
    """A sweep checks thousands of settings, and a power rule's d is largest at the peak."""
    if not isinstance(rule, PowerRule):
        return not rule.has_closed_form
    try:
        checked_per_step(rule, peak)
    except DecayTooStrongError:
        return False  # a schedule may never reach the peak
    return True


def _evaluate(rule: Rule, weight_decay: float, lr: float, s: float) -> tuple[float | None, float | None]:
    if rule.needs_second_moment:
        return None, None
    step = Step(weight_decay, lr, lr * s)
    per_step = None if rule.in_gradient else checked_per_step(rule, step)
    effective = rule.effective(step)
    return per_step, None if math.isnan(effective) else effective
