"""What a step did to each group's weights: wdd's optimizers are asked, and others are probed and shadowed."""

import math
from collections import Counter
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from wdd.decay.rules import PowerRule, Rule, Step, as_rule
from wdd.monitor.probe import FittedRule, Probed, none_if_it_raises, probe
from wdd.monitor.shadow import Shadow, first_shrink
from wdd.monitor.wrappers import is_torchs, is_wdds, largest_weight, stepper_of
from wdd.optim import SGD
from wdd.optim.options import Group
from wdd.optim.twin import Settings, silenced

# A change in these needs no new probe: a rule takes lr and λ as inputs, and momentum does not affect d.
_SCHEDULED = frozenset({"lr", "weight_decay", "momentum", "beta1"})
_MOST_CHANGES = 3  # a number that has changed this often follows a schedule, and starts no more probes
_MOST_CONFIRMING = 4  # shadows whose only job is to confirm that the rule which the probe found still holds


@dataclass(frozen=True)
class Measured(Rule):
    """The d that a shadow lost in one step."""

    shrink: float
    name = "measured"

    def per_step(self, step: Step) -> float:
        return self.shrink


class Decay(NamedTuple):
    """One group's decay at one step.

    Attributes:
        rule: None where it cannot be determined.
        step: What the rule is given. Its lr is NaN where the optimizer chooses its own.
        active: Whether the step was taken and any parameter of the group had a gradient.
        cautious: Only the elements that agree in sign with their update were decayed.
        anchored: The weights were decayed toward their initial values, not toward zero.
        l2_share: Under L2, the share that every weight lost, where the update is linear in the gradient.
    """

    rule: Rule | None
    step: Step
    active: bool = True
    cautious: bool = False
    anchored: bool = False
    l2_share: float | None = None

    @property
    def per_step(self) -> float | None:
        """d, where there is one."""
        return None if self.rule and self.rule.in_gradient else self._evaluate("per_step")

    @property
    def effective(self) -> float | None:
        """Λ, where it is known. At lr = 0 it can be infinite."""
        return self._evaluate("effective")

    @property
    def share_lost(self) -> float | None:
        """The share of its size that every weight lost, where there is one such share."""
        shrink = self.l2_share if self.rule and self.rule.in_gradient else self.per_step
        return None if shrink and (self.cautious or self.anchored) else shrink

    def _evaluate(self, quantity: str) -> float | None:
        if self.rule is None:
            return None
        if self.rule.needs_second_moment and not self.step.weight_decay:
            return 0.0
        if self.rule.needs_second_moment and not self.step.second_moment:
            return None
        value = float(getattr(self.rule, quantity)(self.step))
        return None if math.isnan(value) else value


@dataclass
class _Known:
    """What has been found out about one group of another library's optimizer.

    Attributes:
        probed: The latest probe's verdict.
        settings: The settings that it was given.
        changes: How often each of the numbers among them has changed.
        shadow: The twin that steps beside the group, if one does.
    """

    probed: Probed
    settings: dict[str, Any] = field(default_factory=dict)
    changes: Counter[str] = field(default_factory=Counter)
    shadow: Shadow | None = None


@dataclass
class Prepared:
    """What must be read of a group before the step changes it.

    Attributes:
        active: Any of its parameters has a gradient.
        probed: The probe's verdict, under another library's optimizer.
        shadow_settings: The settings with which its shadow takes this step, if it has one.
        last_steps: What a wdd optimizer reported of its previous step. A skipped step leaves it unchanged.
    """

    active: bool
    probed: Probed | None = None
    shadow_settings: Settings | None = None
    last_steps: tuple[Step, ...] | None = None


class DecayReader:
    """Reads one optimizer. For each step, call `prepare` before it, `read` after it, and then `settle`.

    Args:
        optimizer: The optimizer.
        state: What `state_dict` returned in an earlier run.

    Attributes:
        started_late: Set it if the optimizer has taken steps before this reader's first.
        refuted: The groups whose real weights have not followed the predicted decay.
    """

    def __init__(self, optimizer: Optimizer, state: dict[str, Any] | None = None) -> None:
        self._optimizer, self.started_late = optimizer, False
        self._known: dict[int, _Known] = {}
        self._alike: dict[str, Probed] = {}
        self._saved_shadows: dict[str, str | None] = dict(state["shadows"]) if state else {}
        self.refuted: set[int] = set(state["refuted"]) if state else set()

    def state_dict(self) -> dict[str, Any]:
        shadows = {str(index): known.shadow.save() for index, known in self._known.items() if known.shadow}
        return {"shadows": self._saved_shadows | shadows, "refuted": sorted(self.refuted)}

    def prepare(self) -> list[Prepared]:
        """Probe what is new. The gradients must be there."""
        return [self._prepare(index, group) for index, group in enumerate(self._optimizer.param_groups)]

    def read(self, prepared: list[Prepared], stepped: bool = True) -> list[Decay]:
        """Each group's decay as its rule predicts it. Reads no device."""
        return [self._read(index, each, stepped) for index, each in enumerate(prepared)]

    def settle(self, prepared: list[Prepared], decays: list[Decay]) -> list[Decay]:
        """Step the shadows and correct the predictions by them. A refuted group's decay becomes unknown."""
        if not (self.refuted or self._known):
            return decays
        settled, has_changed = list(decays), False
        for index, (each, decay) in enumerate(zip(prepared, decays, strict=True)):
            if index in self.refuted:
                settled[index] = Decay(None, decay.step, decay.active)
            elif each.shadow_settings and decay.active:
                settled[index] = self._follow(self._known[index], each.shadow_settings, decay)
                has_changed |= self._known[index].probed.steady and decay.rule not in (
                    None,
                    settled[index].rule,
                )
        if has_changed:  # a shadow has left its rule, so the groups without one probably have too
            for index, known in self._known.items():
                if known.probed.shadow and not known.shadow:
                    known.probed = Probed(None, idle_without_decay=True)
                    settled[index] = self._read(index, Prepared(decays[index].active, known.probed), True)
        return settled

    def predict(self, index: int, param: Tensor) -> Decay:
        """The decay of one parameter of a group at the peak lr, with no step taken and no gradient needed."""
        stepper, group = stepper_of(self._optimizer, index)[0], self._optimizer.param_groups[index]
        step = self._read(index, Prepared(False), stepped=False).step
        step = step._replace(lr=max(step.lr, step.peak_lr))
        if is_wdds(stepper) or not _has_rates(group):
            return self._read(index, Prepared(False), stepped=False)._replace(step=step)
        alone = group | {"params": [param]}
        probed = self._probe(stepper, alone)
        if probed.rule is None and probed.steady:
            shrink = first_shrink(stepper, alone, probed.shadow == "pair", step)
            return Decay(None if shrink is None else Measured(shrink), step)
        return Decay(_rule_of(probed, step.weight_decay), step)

    def _prepare(self, index: int, group: Group) -> Prepared:
        active = any(param.grad is not None for param in group["params"])
        stepper = stepper_of(self._optimizer, index)[0]
        if is_wdds(stepper):
            return Prepared(active, last_steps=stepper.last_steps)  # type: ignore[attr-defined]
        if not group["params"] or not _has_rates(group):
            return Prepared(active)
        known = self._known.get(index)
        if known is None or known.settings != _settings(stepper, group, known):
            known = self._learn(index, stepper, group)
        settings = Settings.of(stepper, group, (bool, int, float, str)) if known.shadow else None
        return Prepared(active, known.probed, settings)

    def _probe(self, stepper: Optimizer, group: Group) -> Probed:
        """Some projects give every tensor a group of its own, so groups that are alike share a probe."""
        own = {name: value for name, value in group.items() if name not in ("params", "param_names", "name")}
        attributes = Settings.of(stepper, group, (bool, float, str)).attributes
        key = repr((id(stepper), own, attributes, largest_weight(group).ndim))
        if key not in self._alike:
            self._alike[key] = probe(stepper, group)
        return self._alike[key]

    def _learn(self, index: int, stepper: Optimizer, group: Group) -> _Known:
        probed, earlier = self._probe(stepper, group), self._known.get(index)
        known = self._known[index] = _Known(probed)
        if earlier:
            changed = _settings(stepper, group, earlier).items() - earlier.settings.items()
            known.changes = earlier.changes + Counter(name for name, value in changed if type(value) is float)
        known.settings = _settings(stepper, group, known)
        if earlier and earlier.shadow and probed.shadow == earlier.probed.shadow:
            known.shadow = earlier.shadow
        elif probed.shadow:
            known.shadow = self._new_shadow(index, stepper, probed, self.started_late or earlier is not None)
        return known

    @none_if_it_raises
    def _new_shadow(self, index: int, stepper: Optimizer, probed: Probed, is_late: bool) -> Shadow | None:
        saved = self._saved_shadows.pop(str(index), None)
        if saved is None and is_late and not probed.steady:
            return None  # it would take the optimizer's special first steps, which the real one is past
        # A shadow costs about as much as another small parameter. With a steady rule it only looks out for a
        # later change, which torch's optimizers never make, and which a few groups are enough to show.
        group = self._optimizer.param_groups[index]
        shadows = sum(bool(known.shadow) for known in self._known.values())
        is_covered = probed.steady and shadows >= (_MOST_CONFIRMING if group.get("weight_decay") else 1)
        if probed.rule and (is_torchs(stepper) or is_covered):
            return None
        with silenced():
            return Shadow(stepper, group, probed.shadow == "pair", saved)

    def _read(self, index: int, prepared: Prepared, stepped: bool) -> Decay:
        group, active = self._optimizer.param_groups[index], prepared.active and stepped
        stepper, position = stepper_of(self._optimizer, index)
        if is_wdds(stepper):
            own: Any = stepper
            stepped = stepped and own.last_steps is not prepared.last_steps  # or it skipped an overflow
            step = own.last_steps[position] if stepped else own.next_step(own.param_groups[position])
            cautious, anchored = bool(group["cautious_decay"]), group["decay_toward"] == "init"
            return Decay(self._own_rule(stepper, group), step, active and stepped, cautious, anchored)
        lr, weight_decay = rates(group)
        declared = (
            group.get("max_lr") or group.get("initial_lr") or getattr(stepper, "defaults", {}).get("lr")
        )
        step = Step(weight_decay, _number(declared) or lr, _number(group.get("lr"), math.nan))
        if prepared.probed is None:
            return Decay(None if group["params"] else PowerRule(1, 1), step, active)
        has_opening = isinstance(prepared.probed.rule, FittedRule) and not prepared.probed.steady
        if has_opening and not (prepared.shadow_settings or self.started_late):
            return Decay(None, step, active)  # only a shadow can tell when the decay begins
        return Decay(_rule_of(prepared.probed, weight_decay), step, active)

    @staticmethod
    def _own_rule(stepper: Optimizer, group: Group) -> Rule:
        rule = as_rule(group["decay"])
        is_plain_shrink = rule.in_gradient and isinstance(stepper, SGD) and not group["momentum"]
        return PowerRule(1, 1) if is_plain_shrink else rule

    @staticmethod
    def _follow(known: _Known, settings: Settings, decay: Decay) -> Decay:
        reading = (
            known.shadow.step(settings, decay.step.lr, decay.step.weight_decay) if known.shadow else None
        )
        if reading is None:
            known.shadow = None
            return decay
        shrink, rounding = reading
        if decay.rule and decay.rule.in_gradient:
            return decay._replace(l2_share=shrink)
        predicted = decay.per_step
        if predicted is not None and abs(shrink - predicted) <= rounding + 1e-6 * abs(predicted):
            return decay  # they agree, and the rule is exact and has a Λ even at lr = 0
        return decay._replace(rule=Measured(shrink if abs(shrink) > rounding else 0.0))


def rates(group: Group) -> tuple[float, float]:
    """The group's lr and λ, with 0 for one that it lacks."""
    lr, weight_decay = group.get("lr"), group.get("weight_decay")
    if type(lr) is float is type(weight_decay):  # the usual case, and this runs several times a step
        return lr, weight_decay
    return _number(lr), _number(weight_decay)


def _rule_of(probed: Probed, weight_decay: float) -> Rule | None:
    is_idle = probed.rule is None and probed.idle_without_decay and not weight_decay
    return FittedRule(0.0, 1) if is_idle else probed.rule


def _has_rates(group: Group) -> bool:
    return _is_number(group.get("lr")) and _is_number(group.get("weight_decay") or 0)


def _settings(optimizer: Optimizer, group: Group, known: _Known) -> dict[str, Any]:
    """What the rule might depend on, besides lr and λ. Integers are left out: most are counters."""
    ignored = _SCHEDULED | known.probed.rewritten
    own, attributes = Settings.of(optimizer, group, (bool, float, str))
    return {"has momentum": bool(group.get("momentum"))} | {
        name: value
        for name, value in (attributes | own).items()
        if name not in ignored and known.changes.get(name, 0) < _MOST_CHANGES
    }


def _number(value: Any, otherwise: float = 0.0) -> float:
    return float(value) if _is_number(value) else otherwise


def _is_number(value: Any) -> bool:
    return isinstance(value, float | Real) or (isinstance(value, Tensor) and value.numel() == 1)
