"""The λ that gives the same decay under another rule."""

import math

from wdd.decay.rules import Rule, Step, as_rule
from wdd.errors import require


def convert_weight_decay(weight_decay: float, *, source: str | Rule, target: str | Rule, lr: float) -> float:
    """The `weight_decay` at which the rule `target` shrinks the weights as much as the rule `source` does.

    The two are matched at `lr`, the peak learning rate. Below the peak they may differ.

    >>> convert_weight_decay(0.01, source="decoupled", target="independent", lr=1e-3)
    1e-05

    Raises:
        ValueError: For `l2` and `scheduled`, whose decay depends on the gradients, and for a target whose
            decay is not proportional to `weight_decay`.
    """
    require(0 <= weight_decay < math.inf, f"weight_decay must be finite and at least 0, not {weight_decay}")
    require(0 < lr < math.inf, f"lr must be finite and above 0, not {lr}")
    source, target = as_rule(source), as_rule(target)
    for rule in (source, target):
        require(
            rule.has_closed_form,
            f"no λ matches the {rule.name} rule exactly: what it removes depends on the gradients",
        )
    step = Step.at_peak(weight_decay, lr)
    shrink = source.per_step(step)
    return weight_decay if target.per_step(step) == shrink else weight_decay_for(shrink, rule=target, lr=lr)


def weight_decay_for(shrink: float, *, rule: Rule, lr: float) -> float:
    """The λ at which `rule` has d = `shrink` at the peak learning rate `lr`."""
    per_unit = rule.per_step(Step.at_peak(1.0, lr))
    require(
        per_unit > 0 and math.isclose(rule.per_step(Step.at_peak(shrink / per_unit, lr)), shrink),
        f"cannot find λ for the {rule.name} rule: its d is not proportional to λ",
    )
    return shrink / per_unit
