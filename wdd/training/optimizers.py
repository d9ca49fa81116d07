"""Building the optimizer that a run's flags name."""

import pkgutil
from typing import Any

import torch
from torch.optim import Optimizer

from wdd.config.flags import Flags, nested, section
from wdd.decay.settings import known_optimizer, rule_of
from wdd.errors import InputError, require


def names_rule_class(flags: Flags) -> bool:
    """Whether `decay` is an import path. In a third-party optimizer it may well be a number."""
    package, dot, _ = str(flags.get("optimizer.decay")).partition(".")
    return bool(dot) and package.isidentifier()


def build_optimizer(flags: Flags, params: Any) -> Optimizer:
    """The optimizer of a resolved config, or a refusal that names the flag."""
    arguments: dict[str, Any]
    if names_rule_class(flags):
        arguments = section(flags, "optimizer") | {"decay": rule_of(flags)}
    else:
        arguments = nested(flags, "optimizer")
    if "betas" in arguments:
        arguments["betas"] = tuple(arguments["betas"])
    try:
        return pkgutil.resolve_name(flags["optimizer"])(params, **arguments)
    except (ValueError, RuntimeError) as error:
        if str(error).partition(" ")[0] in arguments:
            raise InputError(f"--optimizer.{error}") from None
        raise InputError(f"--optimizer {flags['optimizer']}: {error}") from None


def check_optimizer(flags: Flags) -> None:
    """Refuse settings that the optimizer would, before any data is read."""
    lr = flags.get("optimizer.lr")
    require(lr is None or lr > 0, f"--optimizer.lr must be above 0, not {lr}")
    build_optimizer(flags, [torch.zeros(2, 2, requires_grad=True)])


def check_step(flags: Flags, device: torch.device) -> None:
    """torch finds some settings wrong only at the first step. Other optimizers may need the real weights."""
    if flags["optimizer"].startswith("torch.optim."):
        weight = torch.ones(2, 2, device=device, requires_grad=True)
        weight.grad = torch.ones_like(weight)
        try:
            build_optimizer(flags, [weight]).step(weight.detach().sum)  # type: ignore[arg-type]
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"--optimizer {flags['optimizer']}: {error}") from None


def takes_any_layout(flags: Flags) -> bool:
    """Whether weights may be channels-last. LBFGS and many third-party optimizers call `view` on them."""
    return known_optimizer(flags) is not None
