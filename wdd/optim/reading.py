"""What an optimizer's next step will do to each group: wdd's optimizers are asked, and others probed."""

import math
from typing import Any, NamedTuple

from torch.optim import Optimizer

from wdd.decay.rules import PowerRule, Rule, Step, as_rule
from wdd.optim.base import DecayOptimizer, Group, peak_lr
from wdd.optim.probe import find_rule
from wdd.optim.sgd import SGD

# A rule follows lr and λ without a new probe, and schedulers that cycle momentum leave the decay alone.
_SCHEDULED = frozenset({"lr", "weight_decay", "momentum"})


class Decay(NamedTuple):
    """One group's decay at one step.

    Attributes:
        rule: None where it cannot be determined.
        step: What the rule is given.
        active: Whether any of the group's parameters has a gradient. The others are not decayed.
    """

    rule: Rule | None
    step: Step
    active: bool

    @property
    def per_step(self) -> float | None:
        """d, where there is one."""
        return None if self.rule and self.rule.in_gradient else self._evaluate("per_step")

    @property
    def effective(self) -> float | None:
        """Λ, where it is known. At lr = 0 it can be infinite."""
        return self._evaluate("effective")

    def _evaluate(self, quantity: str) -> float | None:
        if self.rule is None:
            return None
        if self.rule.needs_second_moment and not self.step.weight_decay:
            return 0.0
        if self.rule.needs_second_moment and not self.step.second_moment:
            return None
        value = float(getattr(self.rule, quantity)(self.step))
        return None if math.isnan(value) else value


class DecayReader:
    """Reads one optimizer. A foreign one is probed once, and again if a setting besides lr or λ changes."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._probed: dict[tuple[int, bool], tuple[list[Any], Rule | None]] = {}

    def read(self) -> list[Decay]:
        """Each group's decay at the coming step. `second_moment` completes it afterwards."""
        return [
            Decay(
                self._rule(index, group),
                self._step(group),
                any(param.grad is not None for param in group["params"]),
            )
            for index, group in enumerate(self._optimizer.param_groups)
        ]

    def second_moment(self) -> Any:
        """mean(v̂) of the step just taken, if a rule needed it: a number, or a tensor on the device."""
        steps = self._optimizer.last_steps if isinstance(self._optimizer, DecayOptimizer) else ()
        return steps[0].second_moment if steps else None

    def _step(self, group: Group) -> Step:
        lr, weight_decay = rates(group)
        if isinstance(self._optimizer, DecayOptimizer):
            return Step(weight_decay, peak_lr(group), lr)
        declared = group.get("max_lr") or group.get("initial_lr") or self._optimizer.defaults.get("lr")
        return Step(weight_decay, float(declared or lr), lr)

    def _rule(self, index: int, group: Group) -> Rule | None:
        if isinstance(self._optimizer, DecayOptimizer):
            rule = as_rule(group["decay"])
            is_plain_descent = isinstance(self._optimizer, SGD) and not group["momentum"]
            return PowerRule(1, 1) if rule.in_gradient and is_plain_descent else rule
        if not group["params"]:
            return PowerRule(1, 1)
        if group.get("lr") is None:
            return None
        key = index, bool(group.get("weight_decay"))
        settings = [
            value
            for name, value in (*group.items(), *vars(self._optimizer).items())
            if type(value) in (bool, float, str) and name not in _SCHEDULED and name[0] != "_"
        ] + [bool(group.get("momentum"))]
        known = self._probed.get(key)
        # A failed probe is not repeated: such optimizers may change their settings at every step.
        if known is None or (known[1] and known[0] != settings):
            known = self._probed[key] = settings, find_rule(self._optimizer, group)
        return known[1]


def rates(group: Group) -> tuple[float, float]:
    """The group's lr and λ, with 0 for one that it lacks."""
    return float(group.get("lr") or 0.0), float(group.get("weight_decay") or 0.0)
