"""Predicts the decay of any optimizer by stepping twins: throwaway copies of it around a small weight.

Two twins start at θ and at −θ, and get the same gradients. Whatever the update owes to the gradient or to
the size of the weights is the same for both, so after one step they are (1 − d)·2θ apart. The probe asks:

1. With the weights reset before each step, is d one number, and how does it depend on lr and λ?
2. With no reset, does the shrink last? MADGRAD and Lookahead undo much of it.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import wraps
from itertools import takewhile
from typing import Literal, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from wdd.decay.rules import L2, PowerRule, Rule, Step
from wdd.monitor.wrappers import largest_weight
from wdd.optim.options import Group
from wdd.optim.twin import Twin, isolated, silenced

_STEPS = 12  # past the opening steps of RAdam and AdaShift, and two of Lookahead's cycles
_TOLERANCE = 1e-6
_LASTING = 0.2  # Adafactor's update grows with the weights, which moves the shrink by up to this share
# The probe uses its own lr and λ, so that its result does not depend on where the schedule stands. Powers of
# two keep the arithmetic exact.
_LR, _WEIGHT_DECAY = 2.0**-4, 2.0**-3
_RUNNING_LRS = (_LR,) * (_STEPS - 2) + (_LR / 2,) * 2  # FTRL shrinks the weights whenever lr falls
_OTHER_POINTS = ((2.0**-14, 2.0**-3), (2.0**-7, 2.0), (1.0, 2.0**-12), (_LR, 0.0))  # (lr, λ)


class _Case(NamedTuple):
    """A test weight and its gradients. A plain decay removes the same share in every case."""

    weight_size: float
    gradient_size: float
    orthogonal: bool = False  # to the weight, as in a scale-invariant layer, which AdamP decays less
    rows: int = 4


_CASES = (
    _Case(1, 1),
    _Case(1, 2**-20),
    _Case(2**-10, 1),
    _Case(2**7, 2**7, rows=12),
    _Case(1, 1, orthogonal=True),
)


class _Reading(NamedTuple):
    """A measured d, and how far rounding may have moved it."""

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

    @property
    def name(self) -> str:
        if self.scale == 1 and self.power < 2:
            return PowerRule(self.power, self.power).name
        return f"{self.scale:.4g}·{('', 'lr·', 'lr²·')[self.power]}weight_decay"


class Probed(NamedTuple):
    """What a probe found.

    Attributes:
        rule: The rule, where the behaviour fits one. An optimizer may begin with steps that move nothing.
        steady: Every step removes the same share at the same settings, and no later step brings it back.
        shadow: The kind of `Shadow` (one twin or two) that shrinks as the real weights do, if either does.
        idle_without_decay: At λ = 0 nothing shrinks, even if no rule fits at other λ.
        rewritten: The settings that the optimizer itself changes as it steps.
    """

    rule: Rule | None
    steady: bool = False
    shadow: Literal["single", "pair"] | None = None
    idle_without_decay: bool = False
    rewritten: frozenset[str] = frozenset()


def probe(optimizer: Optimizer, group: Group) -> Probed:
    """How `optimizer` decays `group`.

    >>> optimizer = torch.optim.AdamW([torch.ones(2, requires_grad=True)])
    >>> probe(optimizer, optimizer.param_groups[0]).rule
    FittedRule(scale=1.0, power=1)
    """
    with silenced():
        return _Probe(optimizer, group).run()


def small_weight(group: Group) -> Tensor:
    """A weight for a twin, with as many dimensions as the group's largest."""
    return _draw(_CASES[0], largest_weight(group).ndim)[0]


def share_removed(start: Tensor, kept: Tensor) -> float:
    """The d that best explains `kept` as (1 − d)·`start`."""
    return (((start - kept) * start).sum() / start.square().sum()).item()


def rounding_error(start: Tensor, result: Tensor) -> float:
    """The most that rounding can have moved an element in a step from `start` to `result`."""
    in_float32 = torch.equal(result, result.float().double()) and not torch.equal(result, start)
    size = max(start.abs().max().item(), result.abs().max().item())
    return 4 * size * torch.finfo(torch.float32 if in_float32 else torch.float64).eps


_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def none_if_it_raises(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result | None]:
    """A twin runs another library's code on a weight that it did not expect. If that fails, nothing is known,
    and the training run must go on."""

    @wraps(function)
    def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        try:
            return function(*args, **kwargs)
        except Exception:
            return None

    return guarded


@none_if_it_raises
def loses_small_decay(
    optimizer: Optimizer, group: Group, dtype: torch.dtype, step: Step, shrink: float
) -> bool:
    """Whether rounding removes a d well under the resolution of `dtype`.

    It does not with a master copy, compensated sums, or a decay that is added to the update.

    Args:
        optimizer: The optimizer.
        group: One of its parameter groups.
        dtype: The type of the weights.
        step: An lr and a λ.
        shrink: The d that they give.
    """
    small, steps = torch.finfo(dtype).eps / 16, 64
    generator = torch.Generator().manual_seed(0)
    with silenced():
        start = torch.randn(32, 32, generator=generator).to(dtype)
        changes = {"lr": step.lr, "weight_decay": step.weight_decay * small / shrink}
        twins = [Twin(optimizer, group, sign * start, **changes) for sign in (1, -1)]
        for _ in range(steps):
            gradient = torch.randn(start.shape, generator=generator).to(dtype)
            plus, minus = (twin.step(gradient).double() for twin in twins)
    return share_removed(start.double(), (plus - minus) / 2) < steps * small / 2


class _Probe:
    def __init__(self, optimizer: Optimizer, group: Group) -> None:
        self._optimizer, self._group = optimizer, group
        self._ndim = largest_weight(group).ndim
        self._has_moved = False
        self._rewritten: set[str] = set()

    def run(self) -> Probed:
        return self._verdict()._replace(rewritten=frozenset(self._rewritten))

    def _verdict(self) -> Probed:
        reading = self._direct_shrink(_LR, _WEIGHT_DECAY)
        if not self._has_moved:
            return Probed(None)
        running = self._running_shrinks(_CASES[0])
        if reading and running and self._leaves_update_alone():
            if reading.allows(0.0) and not self._ignores_decay():  # as with decay toward the first weights
                return Probed(None, idle_without_decay=True)
            if self._ignores_direction() and (lasting := self._lasting_decay(reading, running)):
                return lasting
        undecayed = self._direct_shrink(_LR, 0.0)
        is_still = undecayed and undecayed.allows(0.0)
        drift = self._running_shrinks(_CASES[0], weight_decay=0.0)
        idle = bool(is_still and drift and abs(sum(each.shrink for each in drift)) < _LASTING)
        followable = running and self._ignores_gradient(running) and self._needs_no_gradient(running)
        rule = L2() if is_still and self._joins_gradient() else None
        return Probed(rule, shadow="single" if followable else None, idle_without_decay=idle)

    def _lasting_decay(self, reading: _Reading, running: list[_Reading]) -> Probed | None:
        """The verdict, if each step removes the same share with and without a reset before it."""
        direct = {lr: self._direct_shrink(lr, _WEIGHT_DECAY, _CASES[:1]) for lr in set(_RUNNING_LRS)}
        expected = [each for lr in _RUNNING_LRS if (each := direct[lr])]
        opening = 0 if reading.allows(0.0) else sum(1 for _ in takewhile(lambda r: r.allows(0.0), running))
        if len(expected) < _STEPS or not _agree(running[opening:], expected[opening:], _LASTING):
            return None
        # An optimizer that tunes its own step size, as Prodigy does, may scale its decay by that.
        rule = None if self._rewritten and not reading.allows(0.0) else self._power_law(reading.shrink)
        return Probed(rule, not opening, "single" if self._needs_no_gradient(running, _LASTING) else "pair")

    @none_if_it_raises
    def _direct_shrink(
        self, lr: float, weight_decay: float, cases: tuple[_Case, ...] = _CASES
    ) -> _Reading | None:
        """d, if it is the same for every element, step and case."""
        readings = (reading for case in cases for reading in self._readings(case, lr, weight_decay))
        first = next(readings)
        agree = all(_Reading(d, own + first.rounding).allows(first.shrink) for d, own in readings)
        return first if agree else None

    def _readings(self, case: _Case, lr: float, weight_decay: float) -> Iterator[_Reading]:
        started = False
        for start, plus, minus in self._pair(case, lr, weight_decay, reset=True):
            started = started or not torch.equal(plus, start)
            if not started:  # SOAP and others only gather statistics at first
                continue
            self._has_moved = True
            kept = (plus - minus) / 2
            shrink, rounding = share_removed(start, kept), rounding_error(start, plus) / case.weight_size
            reading = _Reading(shrink if abs(shrink) > 1e-15 else 0.0, rounding)
            yield reading
            # Every element must have lost that same share.
            yield _Reading(shrink + _unevenness(start, kept) / case.weight_size / 4, rounding)
        if not started:  # as at lr = 0
            yield _Reading(0.0, rounding_error(start, start) / case.weight_size)

    def _power_law(self, shrink: float) -> FittedRule | None:
        """The rule that gives d = `shrink` at the probe's own lr and λ, if it holds at other values too."""
        in_use = (float(self._group["lr"]), float(self._group.get("weight_decay") or 0.0))
        readings = {point: self._direct_shrink(*point, _CASES[:1]) for point in (*_OTHER_POINTS, in_use)}
        for power in (1, 0, 2):
            rule = FittedRule(float(f"{shrink / _WEIGHT_DECAY / _LR**power:.12g}"), power)
            if all(
                reading and reading.allows(rule.per_step(Step(weight_decay, lr, lr)))
                for (lr, weight_decay), reading in readings.items()
            ):
                return rule
        return None

    @none_if_it_raises
    def _joins_gradient(self) -> bool:
        """Whether setting λ does just what adding λθ to the gradient does."""
        for case in _CASES:
            weight, gradients = _draw(case, self._ndim)
            built_in, by_hand = self._twin(weight, _LR, _WEIGHT_DECAY), self._twin(weight, _LR, 0.0)
            for gradient in gradients:
                expected, found = by_hand.step(gradient + _WEIGHT_DECAY * weight), built_in.step(gradient)
                allowed = rounding_error(weight, found) + _TOLERANCE * (found - weight).abs().max().item()
                if not (found - expected).abs().max().item() <= allowed:
                    return False
                weight = expected
        return True

    @none_if_it_raises
    def _leaves_update_alone(self) -> bool:
        """Whether λ leaves the direction of the update unchanged.

        Cautious decay, which acts only where θ and the update agree in sign, fails here. It would otherwise
        read as d/2.
        """
        runs = [list(self._pair(_CASES[0], _LR, each, reset=True))[-1] for each in (_WEIGHT_DECAY, 0.0)]
        (start, plus, minus), (_, plain_plus, plain_minus) = runs
        update, plain = plus + minus, plain_plus + plain_minus
        rescaled = plain * (1 - share_removed(plain, update)) if plain.any() else plain
        allowed = 2 * rounding_error(start, plus) + _TOLERANCE * plain.abs().max().item()
        return (update - rescaled).abs().max().item() <= allowed

    @none_if_it_raises
    def _ignores_direction(self) -> bool:
        """Whether the update is the same for any weights of one size. Twins at θ and −θ would not notice
        an update that is projected away from θ."""
        start, gradients = _draw(_CASES[0], self._ndim)
        updates = []
        for weight in (start, start.flatten().roll(1).view_as(start)):
            twin = self._twin(weight, _LR, 0.0)
            with isolated():  # both draw the same random numbers
                for gradient in gradients:
                    twin.weight.data.copy_(weight)
                    update = twin.step(gradient) - weight
            updates.append(update)
        return bool((updates[0] - updates[1]).norm() <= 0.01 * updates[0].norm() + 1e-5)

    @none_if_it_raises
    def _ignores_decay(self) -> bool:
        """Whether a run ends at the same weights with λ as without."""
        ends = [list(self._pair(_CASES[0], _LR, each, reset=False))[-1][1] for each in (_WEIGHT_DECAY, 0.0)]
        return torch.equal(*ends)

    @none_if_it_raises
    def _running_shrinks(
        self, case: _Case, weight_decay: float = _WEIGHT_DECAY, only_even: bool = False
    ) -> list[_Reading] | None:
        """The share of the distance between the twins that each step removes, with no reset."""
        readings, before = [], None
        for start, plus, minus in self._pair(case, _LR, weight_decay, reset=False):
            before, apart = start if before is None else before, (plus - minus) / 2
            rounding = rounding_error(start, plus) / case.weight_size
            if only_even and not _unevenness(before, apart) / case.weight_size <= 4 * rounding + _TOLERANCE:
                return None
            readings.append(_Reading(share_removed(before, apart), rounding))
            before = apart
        return readings

    def _ignores_gradient(self, shrinks: list[_Reading]) -> bool:
        """Whether every case loses these shares, from every element alike."""
        runs = (self._running_shrinks(case, only_even=True) for case in _CASES)
        return all(run and _agree(run, shrinks, _TOLERANCE) for run in runs)

    @none_if_it_raises
    def _needs_no_gradient(self, shrinks: list[_Reading], tolerance: float = _TOLERANCE) -> bool:
        """Whether a single twin with zero gradients loses these shares too."""
        weight = _draw(_CASES[0], self._ndim)[0]
        twin, readings = self._twin(weight, _LR, _WEIGHT_DECAY), []
        settings = twin.settings()
        for lr in _RUNNING_LRS:
            twin.adopt(settings, lr=lr)
            before, weight = weight, twin.step(torch.zeros_like(weight))
            readings.append(_Reading(share_removed(before, weight), rounding_error(before, weight)))
        return _agree(readings, shrinks, tolerance)

    def _pair(self, case: _Case, lr: float, weight_decay: float, reset: bool) -> Iterator[tuple[Tensor, ...]]:
        """θ, and where each step takes the twins that started at θ and at −θ."""
        start, gradients = _draw(case, self._ndim)
        twins = {sign: self._twin(sign * start, lr, weight_decay) for sign in (1, -1)}
        settings = twins[1].settings()
        for index, gradient in enumerate(gradients):
            ends = []
            for sign, twin in twins.items():
                if reset:
                    twin.weight.data.copy_(sign * start)
                # A shadow, too, gets the real optimizer's settings before each step.
                twin.adopt(settings, lr=lr if reset else _RUNNING_LRS[index])
                # Both twins draw the same numbers, but no two cases do: a random decay must not look steady.
                for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
                    seed(_STEPS * _CASES.index(case) + index)
                ends.append(twin.step(gradient))
            self._rewritten |= twins[1].rewritten - {"lr"}
            yield start, *ends

    def _twin(self, start: Tensor, lr: float, weight_decay: float) -> Twin:
        return Twin(self._optimizer, self._group, start, lr=lr, weight_decay=weight_decay)


def _draw(case: _Case, ndim: int) -> tuple[Tensor, list[Tensor]]:
    generator = torch.Generator().manual_seed(0)
    shape = (case.rows, 8, 2, 2, 2)[:ndim]
    # Short mantissas survive an optimizer that computes in float32.
    weight, *gradients = torch.randn(_STEPS + 1, *shape, generator=generator).bfloat16().double()
    if case.orthogonal:
        gradients = [g - weight * (g * weight).sum() / weight.square().sum() for g in gradients]
    return weight * case.weight_size, [gradient * case.gradient_size for gradient in gradients]


def _agree(found: list[_Reading], expected: list[_Reading], tolerance: float) -> bool:
    return all(
        abs(one.shrink - other.shrink) <= one.rounding + other.rounding + tolerance * abs(other.shrink)
        for one, other in zip(found, expected, strict=True)
    )


def _unevenness(start: Tensor, kept: Tensor) -> float:
    """How far any element of `kept` is from one common share of `start`."""
    return (kept - (1 - share_removed(start, kept)) * start).abs().max().item()
