"""The decay rule, schedule and numbers that a config asks for, read without torch."""

import math
from dataclasses import fields
from pkgutil import resolve_name
from typing import Any, NamedTuple

from wdd.config.flags import Flags, section
from wdd.decay.rules import RULES, Rule, as_rule
from wdd.decay.schedules import Schedule
from wdd.errors import InputError, require


class Defaults(NamedTuple):
    """What an optimizer does with no arguments."""

    decay: str
    lr: float
    weight_decay: float


# Finding these out takes torch, so they are listed, and a test holds each row to its optimizer.
DEFAULTS = {
    "wdd.Adam": Defaults("decoupled", 1e-3, 0.0),
    "wdd.SGD": Defaults("l2", 1e-3, 0.0),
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


def known_optimizer(flags: Flags) -> str | None:
    """The key in `DEFAULTS` of the config's optimizer, by whichever import path the config names it.

    >>> known_optimizer({"optimizer": "torch.optim.adamw.AdamW"})
    'torch.optim.AdamW'
    """
    path = str(flags.get("optimizer"))
    matches = [
        known
        for known in DEFAULTS
        for package, _, name in [known.rpartition(".")]
        if path == name or (path.startswith(f"{package}.") and path.endswith(f".{name}"))
    ]
    return matches[0] if len(matches) == 1 else None


def rule_of(flags: Flags) -> Rule | None:
    """The decay rule of a flat config, or None for an optimizer that only a run can find out about.

    >>> rule_of({"optimizer": "wdd.SGD"}).name, rule_of({"optimizer": "torch.optim.AdamW"}).name
    ('l2', 'decoupled')
    """
    decay, optimizer = flags.get("optimizer.decay"), known_optimizer(flags)
    if isinstance(decay, str) and ("." in decay or decay == "PowerRule"):
        return _import_rule(decay, section(flags, "optimizer.decay"))
    if optimizer is None:  # it may be a subclass of wdd's, or mean something else by `decay`
        return RULES.get(str(decay))
    if "optimizer.decay" in flags:
        return as_rule(flags["optimizer.decay"])
    return RULES["decoupled" if flags.get("optimizer.decoupled_weight_decay") else DEFAULTS[optimizer].decay]


def schedule_of(flags: Flags) -> Schedule:
    """The schedule of a flat config."""
    options, valid = section(flags, "schedule"), [option.name for option in fields(Schedule)]
    for option in options:
        require(option in valid, f"--schedule.{option} does not exist; choose from {', '.join(valid)}")
    return Schedule(**options)


def amount(flags: Flags, flag: str) -> float:
    """A finite number of at least 0."""
    value = flags[flag]
    require(
        type(value) in (int, float) and 0 <= value < math.inf,
        f"--{flag} must be a number of at least 0, such as 0.001 or 1e-3, not {value!r}",
    )
    return float(value)


def whole(flags: Flags, flag: str) -> int | None:
    """A whole number of at least 1, or None where the flag is missing or null."""
    value = flags.get(flag)
    require(
        value is None or (type(value) is int and value >= 1),
        f"--{flag} must be a whole number of at least 1, not {value!r}",
    )
    return value


def _import_rule(path: str, arguments: dict[str, Any]) -> Rule:
    try:
        found = resolve_name(path if "." in path else f"wdd.{path}")
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"cannot import the decay rule {path}: {error}") from None
    require(isinstance(found, type) and issubclass(found, Rule), f"{path} is not a subclass of wdd.Rule")
    try:
        return found(**arguments)
    except TypeError as error:
        raise InputError(f"cannot build the decay rule {path}: {error}") from None
