"""The decay rules. One step is θ ← θ − d·θ − lr·u, and a rule says what d is.

θ is the weights, u the optimizer's update, and d the share of each weight that decay removes. Rules are
written in λ (`weight_decay`), α (the peak learning rate) and s (the schedule's multiplier, so lr = α·s).
"""

import inspect
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, final

from wdd.errors import InputError, require


class Step(NamedTuple):
    """What a rule may depend on at one step of one parameter group.

    Attributes:
        weight_decay: λ.
        peak_lr: α, the group's peak learning rate.
        lr: α·s, the learning rate of this step.
        second_moment: mean(v̂), the mean of Adam's second moment, for a rule that sets
            `needs_second_moment`. On a GPU it is a tensor, so keep to arithmetic operators.
        index: The steps taken before this one.
        total_steps: The steps in the whole run, where known.
    """

    weight_decay: float
    peak_lr: float
    lr: float
    second_moment: Any = None
    index: int = 0  # type: ignore[assignment]
    total_steps: int | None = None

    @classmethod
    def at_peak(cls, weight_decay: float, lr: float) -> "Step":
        """The first step of a run that starts at its peak learning rate."""
        return cls(weight_decay, lr, lr, total_steps=1)

    @property
    def multiplier(self) -> float:
        """s, the schedule multiplier."""
        if self.lr == self.peak_lr:
            return 1.0
        if self.peak_lr == 0:
            raise InputError("this decay rule needs a peak learning rate above 0: pass peak_lr=")
        return self.lr / self.peak_lr

    @property
    def progress(self) -> float:
        """The share of the run that came before this step: `index` / `total_steps`."""
        if self.total_steps is None:
            raise InputError("this decay rule reads step.progress: pass total_steps= to the optimizer")
        return self.index / self.total_steps


class Rule(ABC):
    """A decay rule. Subclass it and write `per_step` to try an idea with every tool in wdd.

    >>> class Root(Rule):
    ...     def per_step(self, step):
    ...         return step.weight_decay * step.peak_lr * step.multiplier**0.5
    >>> Root().effective(Step(weight_decay=0.1, peak_lr=1.0, lr=0.25))
    0.2

    Attributes:
        in_gradient: λθ joins the gradient, and there is no d.
        needs_second_moment: `per_step` reads `Step.second_moment`, which only Adam has.
    """

    in_gradient = False
    needs_second_moment = False

    @abstractmethod
    def per_step(self, step: Step) -> float:
        """d, the share of each weight that this step removes."""

    def effective(self, step: Step) -> float:
        """The effective decay factor Λ = d/lr: the L2 coefficient that gives gradient descent this step."""
        shrink = self.per_step(step)
        if step.lr == 0:
            return math.inf if shrink else math.nan
        return shrink / step.lr

    @property
    def has_closed_form(self) -> bool:
        """Whether the settings alone say what a step removes."""
        return not (self.in_gradient or self.needs_second_moment)

    @property
    def name(self) -> str:
        return next((name for name, rule in RULES.items() if rule == self), type(self).__name__)

    @property
    def signature(self) -> str:
        """The name, with the arguments of a rule that is not in the table. Saved state records it.

        >>> PowerRule(1, 0.5).signature
        'PowerRule(lr_power=1.0, schedule_power=0.5)'
        """
        if self in RULES.values():
            return self.name
        arguments = [
            f"{name}={_as_text(getattr(self, attribute))}"
            for name in inspect.signature(type(self)).parameters
            for attribute in (name, f"_{name}")
            if hasattr(self, attribute)
        ]
        return f"{self.name}({', '.join(arguments)})"

    @property
    def equation(self) -> str:
        return f"d = {type(self).__name__}.per_step(λ, α, lr)"


def _as_text(argument: Any) -> str:
    """Text that is the same in every process, which the `repr` of a function or an object is not."""
    if isinstance(argument, Rule):
        return argument.signature
    if isinstance(argument, dict):
        return _as_text(sorted(map(_as_text, argument.items())))
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_as_text, argument))}]"
    if isinstance(argument, Real):
        return repr(float(argument))
    return repr(argument) if argument is None or isinstance(argument, str) else type(argument).__name__


class L2(Rule):
    """Classic L2 regularisation, as in `torch.optim.Adam` and `torch.optim.SGD`."""

    in_gradient = True
    equation = "g ← g + λ·θ"

    def per_step(self, step: Step) -> float:
        return 0.0

    def effective(self, step: Step) -> float:
        return step.weight_decay

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))


@final
@dataclass(frozen=True)
class PowerRule(Rule):
    """The family d = λ·αᵃ·sᵏ.

    >>> PowerRule(lr_power=1, schedule_power=0).name
    'fixed'

    Args:
        lr_power: a, the power of the peak learning rate.
        schedule_power: k, the power of the schedule multiplier.
    """

    lr_power: float
    schedule_power: float

    def __post_init__(self) -> None:
        require(
            0 <= self.lr_power < math.inf and 0 <= self.schedule_power < math.inf,
            f"the powers of a decay rule must be finite and at least 0, not {self}",
        )

    def per_step(self, step: Step) -> float:
        return self._scaled(step, self.lr_power, self.schedule_power)

    def effective(self, step: Step) -> float:
        # Lowering both powers, rather than dividing by lr, keeps the limit at lr = 0.
        try:
            return self._scaled(step, self.lr_power - 1, self.schedule_power - 1)
        except (ZeroDivisionError, OverflowError):
            return math.inf if step.weight_decay else 0.0

    @staticmethod
    def _scaled(step: Step, lr_power: float, schedule_power: float) -> float:
        if lr_power == schedule_power:  # needs no peak, which may be 0
            return step.weight_decay * step.lr**lr_power
        return step.weight_decay * step.peak_lr**lr_power * step.multiplier**schedule_power

    @property
    def equation(self) -> str:
        powers = {"α": self.lr_power, "s": self.schedule_power}
        raised: dict[float, str] = {1: "", 2: "²"}
        factors = [base + raised.get(power, f"^{power:g}") for base, power in powers.items() if power]
        return "d = " + "·".join([*factors, "λ"])


@dataclass(frozen=True)
class Scheduled(Rule):
    """AdamS (Xie et al. 2023): decoupled decay over the root of the mean second moment."""

    needs_second_moment = True
    equation = "d = α·s·λ/√mean(v̂)"

    def per_step(self, step: Step) -> float:
        return step.lr * self.effective(step)

    def effective(self, step: Step) -> float:
        return step.weight_decay / step.second_moment**0.5


class NamedRule(NamedTuple):
    """A row of the table of rules.

    Attributes:
        paper: The paper's name for its step, if it has one.
        libraries: The optimizers elsewhere that decay in this way.
    """

    rule: Rule
    paper: str = ""
    libraries: tuple[str, ...] = ()


TABLE = {
    "l2": NamedRule(L2(), libraries=("torch Adam and SGD",)),
    "decoupled": NamedRule(
        PowerRule(1, 1),  # d = α·s·λ: decay anneals with the learning rate
        paper="Eq. 2",
        libraries=("torch AdamW", "optax adamw", "Keras 3", "DeepSpeed", "bitsandbytes"),
    ),
    "fixed": NamedRule(
        PowerRule(1, 0),  # d = α·λ: decay stays at full strength while the learning rate anneals
        paper="Eq. 1",
    ),
    "absolute": NamedRule(
        PowerRule(0, 0),  # d = λ: like `fixed`, but λ is not multiplied by the learning rate
        paper="Eq. 1",
        libraries=("TensorFlow Addons AdamW and SGDW", "optax adafactor"),
    ),
    "independent": NamedRule(
        PowerRule(0, 1),  # d = s·λ: AdamW as Loshchilov and Hutter wrote it
        paper="Alg. 1",
        libraries=("Composer DecoupledAdamW and DecoupledSGDW",),
    ),
    "corrected": NamedRule(PowerRule(1, 2), libraries=("AdamC",)),  # d = α·s²·λ
    "scheduled": NamedRule(Scheduled(), libraries=("AdamS",)),
}
RULES = {name: row.rule for name, row in TABLE.items()}


def as_rule(decay: str | Rule) -> Rule:
    """The rule that a `decay=` argument stands for."""
    if isinstance(decay, Rule):
        return decay
    if not isinstance(decay, str) or decay not in RULES:
        raise InputError(f"decay must be one of {', '.join(RULES)}, or a wdd.Rule, not {decay!r}")
    return RULES[decay]


def require_valid_options(rule: Rule, cautious_decay: Any, decay_toward: Any) -> None:
    require(decay_toward in ("zero", "init"), f"decay_toward must be zero or init, not {decay_toward!r}")
    require(cautious_decay in (True, False), f"cautious_decay must be true or false, not {cautious_decay!r}")
    require(
        not (cautious_decay and rule.in_gradient),
        f"cautious_decay masks a shrink of the weights, and decay {rule.name} has none: use decoupled",
    )


class DecayTooStrongError(InputError):
    """A step would erase the weights or flip their signs."""


def checked_per_step(rule: Rule, step: Step) -> float:
    """d for this step, refused unless it is at least 0 and under 1."""
    try:
        shrink = rule.per_step(step)
    except (ZeroDivisionError, OverflowError):
        shrink = math.inf
    if not 0 <= shrink < 1:
        raise DecayTooStrongError(
            f"weight_decay {step.weight_decay:g} at lr {step.lr:g} gives d = {shrink:g} under the "
            f"{rule.name} rule ({rule.equation}); d is the share removed in one step, so 0 ≤ d < 1"
        )
    return shrink
