"""Finds the decay rule of any optimizer by stepping throwaway twins of it.

Two twins start at θ and at −θ, and get the same gradients. Whatever the update owes to the gradient or to
the size of the weights is the same for both, so that they end (1 − d)·2θ apart.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from wdd.decay.rules import L2, PowerRule, Rule, Step
from wdd.monitor.twin import Twin, isolated
from wdd.optim.base import Group

_STEPS = 8  # enough to show momentum, and past the five steps in which RAdam is still linear
_TOLERANCE = 1e-6
# Fixed points make the rule the same whenever it is found, and powers of two keep the arithmetic exact.
_LR, _WEIGHT_DECAY = 2.0**-4, 2.0**-3
_OTHER_POINTS = ((2.0**-14, 2.0**-3), (2.0**-7, 2.0), (1.0, 2.0**-12), (_LR, 0.0))


class _Case(NamedTuple):
    weight_size: float
    gradient_size: float
    orthogonal: bool = False  # as for a scale-invariant layer, which AdamP decays less
    rows: int = 4


_CASES = (
    _Case(1, 1),
    _Case(1, 2**-20),
    _Case(2**-10, 1),
    _Case(2**7, 2**7, rows=12),
    _Case(1, 1, orthogonal=True),
)


class _Reading(NamedTuple):
    shrink: float
    rounding: float

    def allows(self, shrink: float) -> bool:
        return abs(self.shrink - shrink) <= self.rounding + _TOLERANCE * abs(shrink)


@dataclass(frozen=True)
class FittedRule(Rule):
    """d = scale·λ·lrᵏ."""

    scale: float
    power: int

    def per_step(self, step: Step) -> float:
        return self.scale * PowerRule(self.power, self.power).per_step(step)

    def effective(self, step: Step) -> float:
        return self.scale * PowerRule(self.power, self.power).effective(step)


class MeasuredRule(Rule):
    """A direct shrink that follows no power law, and is probed at each new lr and λ. NaN where that fails."""

    def __init__(self, optimizer: Optimizer, group: Group) -> None:
        self._reading = lru_cache(maxsize=2)(_Probe(optimizer, group).direct_shrink)

    def per_step(self, step: Step) -> float:
        with isolated():
            reading = self._reading(step.lr, step.weight_decay)
        return reading.shrink if reading else math.nan


class Probed(NamedTuple):
    """What a probe found.

    Attributes:
        rule: None where the behaviour fits no rule.
        rewritten: The settings that the optimizer itself changes as it steps.
    """

    rule: Rule | None
    rewritten: set[str]


def find_rule(optimizer: Optimizer, group: Group) -> Probed:
    """The rule that `optimizer` applies to `group`.

    >>> optimizer = torch.optim.AdamW([torch.ones(2, requires_grad=True)])
    >>> find_rule(optimizer, optimizer.param_groups[0]).rule
    FittedRule(scale=1.0, power=1)
    """
    probe = _Probe(optimizer, group)
    with isolated():
        return Probed(probe.rule(), probe.rewritten)


def loses_small_decay(optimizer: Optimizer, group: Group, step: Step, shrink: float) -> bool:
    """Whether rounding removes a d well under the resolution of the group's weights.

    It does not with a master copy, compensated sums, or a decay that is added to the update.

    Args:
        optimizer: The optimizer.
        group: One of its parameter groups.
        step: An lr and a λ.
        shrink: The d that they give.
    """
    dtype, steps = largest_weight(group).dtype, 64
    small = torch.finfo(dtype).eps / 16
    generator = torch.Generator().manual_seed(0)
    with isolated():
        start = torch.randn(32, 32, generator=generator).to(dtype)
        changes = {"lr": step.lr, "weight_decay": step.weight_decay * small / shrink}
        try:
            twins = [Twin(optimizer, group, sign * start, **changes) for sign in (1, -1)]
            for _ in range(steps):
                gradient = torch.randn(start.shape, generator=generator).to(dtype)
                plus, minus = (twin.step(gradient).double() for twin in twins)
        except Exception:  # no CPU kernel for this type: nothing is known
            return False
    return _share_removed(start.double(), (plus - minus) / 2) < steps * small / 2


def largest_weight(group: Group) -> Tensor:
    """The parameter that stands for its group, where an optimizer treats shapes or types differently."""
    return max(group["params"], key=torch.numel)


class _Probe:
    def __init__(self, optimizer: Optimizer, group: Group) -> None:
        self._optimizer, self._group = optimizer, group
        self._ndim = largest_weight(group).ndim
        self._has_moved = False
        self.rewritten: set[str] = set()

    def rule(self) -> Rule | None:
        reading = self.direct_shrink(_LR, _WEIGHT_DECAY)
        if not self._has_moved:
            return None
        if reading and self._leaves_update_alone():
            return self._power_law(reading.shrink) or MeasuredRule(self._optimizer, self._group)
        undecayed = self.direct_shrink(_LR, 0.0)
        if not (undecayed and undecayed.allows(0.0)):
            return None
        if self._joins_gradient():
            return L2()
        return None if self._group.get("weight_decay") else FittedRule(0.0, 1)

    def direct_shrink(
        self, lr: float, weight_decay: float, cases: tuple[_Case, ...] = _CASES
    ) -> _Reading | None:
        """d, if it is the same for every element, step and case."""
        readings = (reading for case in cases for reading in self._readings(case, lr, weight_decay))
        try:
            first = next(readings)
            rounding = first.rounding
            agree = all(_Reading(d, own + rounding).allows(first.shrink) for d, own in readings)
        except Exception:  # foreign code, on a weight that it did not expect
            return None
        return first if agree else None

    def _power_law(self, shrink: float) -> FittedRule | None:
        """The law through d = `shrink` at the reference point, if it holds at other points too."""
        in_use = (float(self._group["lr"]), float(self._group.get("weight_decay", 0.0)))
        readings = {point: self.direct_shrink(*point, _CASES[:1]) for point in (*_OTHER_POINTS, in_use)}
        for power in (1, 0, 2):
            rule = FittedRule(float(f"{shrink / _WEIGHT_DECAY / _LR**power:.12g}"), power)
            if all(
                reading and reading.allows(rule.per_step(Step(weight_decay, lr, lr)))
                for (lr, weight_decay), reading in readings.items()
            ):
                return rule
        return None

    def _joins_gradient(self) -> bool:
        """Whether setting λ does just what adding λθ to the gradient does."""
        try:
            return all(same for case in _CASES for same in self._matches_added_gradient(case))
        except Exception:  # as above
            return False

    def _leaves_update_alone(self) -> bool:
        """Whether λ at most rescales what the twins have in common.

        A decay that only acts where θ and the update agree in sign shows there, and otherwise reads as d/2.
        """
        try:
            runs = [list(self._mirrored(_CASES[0], _LR, each))[-1] for each in (_WEIGHT_DECAY, 0.0)]
        except Exception:  # as above
            return False
        (start, plus, minus), (_, plain_plus, plain_minus) = runs
        common, plain = plus + minus, plain_plus + plain_minus
        rescaled = plain * (1 - _share_removed(plain, common)) if plain.any() else plain
        allowed = 2 * _rounding(start, plus) + _TOLERANCE * plain.abs().max().item()
        return (common - rescaled).abs().max().item() <= allowed

    def _mirrored(self, case: _Case, lr: float, weight_decay: float) -> Iterator[tuple[Tensor, ...]]:
        """θ, and where each step takes θ and −θ. The weights are put back, and the state runs on."""
        start, gradients = self._draw(case)
        twins = {sign: self._twin(sign * start, lr, weight_decay) for sign in (1, -1)}
        for gradient in gradients:
            for sign, twin in twins.items():
                twin.weight.data.copy_(sign * start)
            plus, minus = (twin.step(gradient) for twin in twins.values())
            self.rewritten |= twins[1].rewritten
            yield start, plus, minus

    def _readings(self, case: _Case, lr: float, weight_decay: float) -> Iterator[_Reading]:
        started = False
        for start, plus, minus in self._mirrored(case, lr, weight_decay):
            started = started or not torch.equal(plus, start)
            if not started:  # SOAP and others only gather statistics at first
                continue
            self._has_moved = True
            kept = (plus - minus) / 2
            shrink, rounding = _share_removed(start, kept), _rounding(start, plus) / case.weight_size
            reading = _Reading(shrink if abs(shrink) > 1e-15 else 0.0, rounding)
            yield reading
            # Every element must have lost that same share, by settings that stay as they are.
            uneven = (kept - (1 - shrink) * start).abs().max().item() / case.weight_size
            yield _Reading(shrink + uneven / 4, rounding)
            if self.rewritten and not reading.allows(0.0):
                yield _Reading(math.nan, 0.0)
        if not started:  # as at lr = 0
            yield _Reading(0.0, _rounding(start, start) / case.weight_size)

    def _matches_added_gradient(self, case: _Case) -> Iterator[bool]:
        weight, gradients = self._draw(case)
        built_in, by_hand = self._twin(weight, _LR, _WEIGHT_DECAY), self._twin(weight, _LR, 0.0)
        for gradient in gradients:
            expected, found = by_hand.step(gradient + _WEIGHT_DECAY * weight), built_in.step(gradient)
            allowed = _rounding(weight, found) + _TOLERANCE * (found - weight).abs().max().item()
            yield (found - expected).abs().max().item() <= allowed
            weight = expected

    def _twin(self, start: Tensor, lr: float, weight_decay: float) -> Twin:
        return Twin(self._optimizer, self._group, start, lr=lr, weight_decay=weight_decay)

    def _draw(self, case: _Case) -> tuple[Tensor, list[Tensor]]:
        generator = torch.Generator().manual_seed(0)
        # Short mantissas survive an optimizer that computes in float32.
        shape = (case.rows, 8, 2, 2, 2)[: self._ndim]
        draws = torch.randn(_STEPS + 1, *shape, generator=generator).bfloat16().double()
        weight, *gradients = draws
        if case.orthogonal:
            gradients = [g - weight * (g * weight).sum() / weight.square().sum() for g in gradients]
        return weight * case.weight_size, [gradient * case.gradient_size for gradient in gradients]


def _share_removed(start: Tensor, kept: Tensor) -> float:
    return (((start - kept) * start).sum() / start.square().sum()).item()


def _rounding(start: Tensor, result: Tensor) -> float:
    """The most that rounding can have moved an element of `result`."""
    in_float32 = torch.equal(result, result.float().double()) and not torch.equal(result, start)
    size = max(start.abs().max().item(), result.abs().max().item())
    return 4 * size * torch.finfo(torch.float32 if in_float32 else torch.float64).eps
