"""What an optimizer's next step will do to each group: wdd's optimizers are asked, and others probed."""

import math
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from wdd.decay.rules import PowerRule, Rule, Step, as_rule
from wdd.monitor.probe import MeasuredRule, Probed, find_rule, largest_weight
from wdd.optim.base import DecayOptimizer, Group, peak_lr
from wdd.optim.sgd import SGD

# A rule follows lr and λ without a new probe, and schedulers that cycle momentum leave the decay alone.
_SCHEDULED = frozenset({"lr", "weight_decay", "momentum"})
_SETTING_TYPES = (bool, float, str)  # integers are mostly counters


class Decay(NamedTuple):
    """One group's decay at one step.

    Attributes:
        rule: None where it cannot be determined.
        step: What the rule is given. Its lr is NaN where the optimizer chooses its own.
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
        self._probed: dict[tuple[int, bool], tuple[Probed, list[Any]]] = {}
        self._alike: dict[str, Probed] = {}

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
        return Step(weight_decay, _number(declared) or lr, _number(group.get("lr"), math.nan))

    def _rule(self, index: int, group: Group) -> Rule | None:
        if isinstance(self._optimizer, DecayOptimizer):
            rule = as_rule(group["decay"])
            is_plain_descent = isinstance(self._optimizer, SGD) and not group["momentum"]
            return PowerRule(1, 1) if rule.in_gradient and is_plain_descent else rule
        if not group["params"]:
            return PowerRule(1, 1)
        if not (_is_number(group.get("lr")) and _is_number(group.get("weight_decay") or 0)):
            return None
        key = index, bool(group.get("weight_decay"))
        probed, settings = self._probed.get(key, (None, None))
        # A failed probe is not repeated: such optimizers may change their settings at every step.
        if probed is None or (probed.rule and settings != self._settings(group, probed)):
            probed = self._probe(group)
            self._probed[key] = probed, self._settings(group, probed)
        return probed.rule

    def _probe(self, group: Group) -> Probed:
        """Some projects give every tensor a group of its own, so groups that are alike share a probe."""
        own = {name: value for name, value in group.items() if name not in ("params", "param_names", "name")}
        settings = [value for value in vars(self._optimizer).values() if type(value) in _SETTING_TYPES]
        key = repr((own, settings, largest_weight(group).ndim))
        probed = self._alike.get(key) or find_rule(self._optimizer, group)
        if not isinstance(probed.rule, MeasuredRule):  # which keeps reading its own group
            self._alike[key] = probed
        return probed

    def _settings(self, group: Group, probed: Probed) -> list[Any]:
        """What the rule might depend on, besides lr and λ."""
        ignored = _SCHEDULED | probed.rewritten
        return [bool(group.get("momentum"))] + [
            value
            for name, value in (*group.items(), *vars(self._optimizer).items())
            if type(value) in _SETTING_TYPES and name not in ignored and not name.startswith("_")
        ]


def rates(group: Group) -> tuple[float, float]:
    """The group's lr and λ, with 0 for one that it lacks."""
    return _number(group.get("lr")), _number(group.get("weight_decay"))


def _number(value: Any, otherwise: float = 0.0) -> float:
    return float(value) if _is_number(value) else otherwise


def _is_number(value: Any) -> bool:
    return isinstance(value, float | Real) or (isinstance(value, Tensor) and value.numel() == 1)
