"""Building the optimizer that a config names, over its groups of parameters."""

import pkgutil
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from wdd.config.groups import group_settings
from wdd.config.optimizer import ClassConfig, OptimizerConfig
from wdd.config.run import EXEMPT_GROUP, MAIN_GROUP, RunConfig
from wdd.errors import InputError, require
from wdd.optim import Combined
from wdd.optim.groups import exempt_names, matching

Group = dict[str, Any]


def build_optimizer(config: RunConfig, network: nn.Module) -> Optimizer:
    """One optimizer for the whole network, which combines several if groups have their own."""
    settings = group_settings(config)
    main = settings[MAIN_GROUP]
    if not config.groups and config.model.decay_biases_and_norms:
        return _instantiate(main.optimizer, [{"params": list(network.parameters())}])
    by_optimizer: dict[str, tuple[OptimizerConfig, list[Group]]] = {}
    for name, group in _groups(config, network):
        optimizer, lr, weight_decay, flag, exempt = settings[name]
        if name != MAIN_GROUP:
            group |= {"lr": lr} if lr else {}
            group |= {"exempt": True} if exempt else {}
            group["main_weight_decay"] = main.weight_decay or 0.0  # a schedule of λ keeps the ratio to it
        if "weight_decay" in optimizer.accepted:
            group["weight_decay"] = 0.0 if group.get("exempt") else weight_decay or 0.0
        else:
            require(
                not weight_decay, f"--{flag}: {optimizer.path} has no weight_decay; wrap it in wdd.Decayed"
            )
        by_optimizer.setdefault(optimizer.flag, (optimizer, []))[1].append(group)
    optimizers = [_instantiate(*pair) for pair in by_optimizer.values()]
    return optimizers[0] if len(optimizers) == 1 else Combined(optimizers)


def _groups(config: RunConfig, network: nn.Module) -> list[tuple[str, Group]]:
    """The main group, then the user's, each followed by its exempt part. Empty ones are left out."""
    params = dict(network.named_parameters())
    owner = dict.fromkeys(params, MAIN_GROUP)
    for name, group in config.groups.items():
        matched = matching(params, group.match, f"--groups.{name}.match")
        free = [param for param in matched if owner[param] == MAIN_GROUP]
        require(free, f"--groups.{name}.match gets no parameter: earlier groups have all that it matches")
        owner |= dict.fromkeys(free, name)
    exempt = set() if config.model.decay_biases_and_norms else exempt_names(network)
    groups: list[tuple[str, Group]] = []
    for name in (MAIN_GROUP, *config.groups):
        own = [param for param in params if owner[param] == name]
        exempt_name = EXEMPT_GROUP if name == MAIN_GROUP else f"{name}_{EXEMPT_GROUP}"
        decayed = [params[key] for key in own if key not in exempt]
        undecayed = [params[key] for key in own if key in exempt]
        groups.append((name, {"name": name, "params": decayed}))
        groups.append((name, {"name": exempt_name, "params": undecayed, "exempt": True}))
    return [(name, group) for name, group in groups if group["params"]]


def _instantiate(config: OptimizerConfig, groups: list[Group]) -> Optimizer:
    arguments = {
        name: value for name, value in config.arguments.items() if not isinstance(value, ClassConfig)
    }
    if isinstance(config.arguments.get("decay"), ClassConfig):
        arguments["decay"] = config.rule
    first: Any = groups
    if config.inner:  # the wrapper takes each group's λ, and the optimizer inside it has none
        default = config.weight_decay
        arguments["weight_decay"] = [group.pop("weight_decay", default) for group in groups]
        first = _instantiate(config.inner, groups)
    try:
        return pkgutil.resolve_name(config.path)(first, **arguments)
    except (ValueError, RuntimeError, TypeError) as error:
        if str(error).partition(" ")[0] in arguments:
            raise InputError(f"--{config.flag}.{error}") from None
        raise InputError(f"--{config.flag} {config.path}: {error}") from None


def check_optimizer(config: OptimizerConfig, trains_on_cpu: bool) -> None:
    """Refuse settings that the optimizer would, by building it on a stand-in for the network.

    torch finds some settings wrong only at the first step, so its optimizers take one.
    """
    own = config.inner or config
    require(own.lr is None or own.lr > 0, f"--{own.flag}.lr must be above 0, not {own.lr}")
    require(
        config.inner or config.known_as != "wdd.Decayed",
        f"--{config.flag} wdd.Decayed needs the optimizer that it wraps: give --{config.flag}.optimizer",
    )
    weight = torch.ones(2, 2, requires_grad=True)
    optimizer = _instantiate(config, [{"params": [weight]}])
    needs_the_gpu = config.arguments.get("capturable") and not trains_on_cpu
    if config.path.startswith("torch.optim.") and not needs_the_gpu:
        weight.grad = torch.ones_like(weight)
        try:
            optimizer.step(weight.detach().sum)  # type: ignore[arg-type]
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"--{config.flag} {config.path}: {error}") from None


def takes_any_layout(config: RunConfig) -> bool:
    """Whether weights may be channels-last. LBFGS and many third-party optimizers call `view` on them."""
    return all((optimizer.inner or optimizer).known_as for optimizer in config.optimizers)
