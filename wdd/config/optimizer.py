"""The optimizer and decay rule that a config names."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, NamedTuple, Self

from wdd.config.fields import Entry, plain, typed
from wdd.config.flags import Flags, flatten, nested
from wdd.decay.rules import RULES, Rule, as_rule
from wdd.errors import InputError, require


class Defaults(NamedTuple):
    """What an optimizer does with no arguments."""

    decay: str
    lr: float
    weight_decay: float


# Listed here so that a config can be read without torch. A test checks each row against its optimizer.
DEFAULTS = {
    "wdd.Adam": Defaults("decoupled", 1e-3, 0.0),
    "wdd.SGD": Defaults("l2", 1e-3, 0.0),
    "wdd.Decayed": Defaults("decoupled", 1e-3, 0.0),
    "torch.optim.Adadelta": Defaults("l2", 1.0, 0.0),
    "torch.optim.Adafactor": Defaults("decoupled", 1e-2, 0.0),
    "torch.optim.Adagrad": Defaults("l2", 1e-2, 0.0),
    "torch.optim.Adam": Defaults("l2", 1e-3, 0.0),
    "torch.optim.Adamax": Defaults("l2", 2e-3, 0.0),
    "torch.optim.AdamW": Defaults("decoupled", 1e-3, 1e-2),
    "torch.optim.Muon": Defaults("decoupled", 1e-3, 0.1),
    "torch.optim.NAdam": Defaults("l2", 2e-3, 0.0),
    "torch.optim.RAdam": Defaults("l2", 1e-3, 0.0),
    "torch.optim.RMSprop": Defaults("l2", 1e-2, 0.0),
    "torch.optim.SGD": Defaults("l2", 1e-3, 0.0),
}


@dataclass(frozen=True)
class ClassConfig:
    """A class to import, and the arguments to call it with. An argument may be a `ClassConfig` in turn.

    Attributes:
        flag: The flag that names the class, for messages.
        defaults: What an argument is if it is left out. Known once `fit` has imported the class.
        accepted: The names of all its arguments, likewise.
    """

    flag: str
    path: str
    arguments: dict[str, Any]
    defaults: dict[str, Any] = field(default_factory=dict)
    accepted: tuple[str, ...] = ()

    def entries(self) -> Iterator[Entry]:
        yield Entry(self.flag, self.path, None, True)
        for name, value in self.arguments.items():
            if isinstance(value, ClassConfig):
                yield from value.entries()
            else:
                for flag, leaf in flatten({name: value}, self.flag).items():
                    yield Entry(flag, plain(leaf), plain(self.defaults.get(name)), True)

    def as_dict(self) -> dict[str, Any]:
        """The form that LightningCLI reads."""
        arguments = {
            name: value.as_dict() if isinstance(value, ClassConfig) else plain(value)
            for name, value in self.arguments.items()
        }
        return {"class_path": self.path, "init_args": arguments}

    def paths(self) -> Iterator[str]:
        """Every class that this names."""
        yield self.path
        for value in self.arguments.values():
            yield from value.paths() if isinstance(value, ClassConfig) else ()


class OptimizerConfig(ClassConfig):
    """An optimizer. Its `decay` may name a rule's class, and `wdd.Decayed` has an inner `optimizer`."""

    @classmethod
    def read(cls, flags: Flags, flag: str = "optimizer") -> Self:
        """The optimizer that `flag` names. Reading imports nothing.

        >>> OptimizerConfig.read({"optimizer": "wdd.SGD", "optimizer.lr": 0.1}).rule.name
        'l2'
        """
        classes: dict[str, ClassConfig] = {}
        if isinstance(flags.get(f"{flag}.optimizer"), str):
            classes["optimizer"] = cls.read(flags, f"{flag}.optimizer")
        if _names_class(rule := flags.get(f"{flag}.decay")):
            classes["decay"] = ClassConfig(f"{flag}.decay", str(rule), nested(flags, f"{flag}.decay"))
        theirs = tuple(f"{part.flag}." for part in classes.values())
        own = {name: value for name, value in flags.items() if not name.startswith(theirs)}
        return cls(flag, str(flags[flag]), nested(own, flag) | classes)

    @property
    def inner(self) -> "OptimizerConfig | None":
        """The optimizer that this one wraps."""
        inner = self.arguments.get("optimizer")
        return inner if isinstance(inner, OptimizerConfig) else None

    @property
    def known_as(self) -> str | None:
        """Its key in `DEFAULTS`, by whichever import path the config names it.

        >>> OptimizerConfig.read({"optimizer": "torch.optim.adamw.AdamW"}).known_as
        'torch.optim.AdamW'
        """
        if self.path in DEFAULTS:
            return self.path
        matches = [
            known
            for known in DEFAULTS
            for package, _, name in [known.rpartition(".")]
            if self.path == name or (self.path.startswith(f"{package}.") and self.path.endswith(f".{name}"))
        ]
        return matches[0] if len(matches) == 1 else None

    @property
    def lr(self) -> float | None:
        """The peak learning rate. None where neither the config nor `DEFAULTS` has it."""
        return self.inner.lr if self.inner else self._number("lr")

    @property
    def weight_decay(self) -> float | None:
        return self._number("weight_decay")

    def _number(self, name: str) -> float | None:
        default = getattr(DEFAULTS.get(self.known_as or ""), name, None)
        return typed(f"{self.flag}.{name}", self.arguments.get(name, default), float)

    @property
    def rule(self) -> Rule | None:
        """Its decay rule, or None for an optimizer that only a run can find out about."""
        decay, known = self.arguments.get("decay"), self.known_as
        if isinstance(decay, ClassConfig):
            return _import_rule(decay)
        if known is None:  # it may be a subclass of wdd's, or mean something else by `decay`
            return RULES.get(str(decay))
        if "decay" in self.arguments:
            return as_rule(self.arguments["decay"])
        return RULES["decoupled" if self.arguments.get("decoupled_weight_decay") else DEFAULTS[known].decay]


def _names_class(decay: Any) -> bool:
    """Whether `decay` is the import path of a rule. In a third-party optimizer it may be a number."""
    package, dot, _ = str(decay).partition(".")
    return decay == "PowerRule" or (bool(dot) and package.isidentifier())


def _import_rule(rule: ClassConfig) -> Rule:
    try:
        found = resolve_name(rule.path if "." in rule.path else f"wdd.{rule.path}")
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"--{rule.flag}: cannot import the decay rule {rule.path}: {error}") from None
    require(
        isinstance(found, type) and issubclass(found, Rule),
        f"--{rule.flag}: {rule.path} is not a subclass of wdd.Rule",
    )
    try:
        return found(**rule.arguments)
    except TypeError as error:
        raise InputError(f"--{rule.flag}: cannot build the decay rule {rule.path}: {error}") from None
