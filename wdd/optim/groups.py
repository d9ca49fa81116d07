"""Parameter groups that exempt biases, normalisation weights and named parameters from decay."""

from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from wdd.errors import InputError

EXEMPT = "exempt"


def decay_groups(
    model: nn.Module, exempt: str | Iterable[str] = (), *, ask_model: bool = True
) -> list[dict[str, Any]]:
    """The groups `decayed` and `exempt`, for any torch optimizer. An empty group is left out.

    Exempt are parameters of under two dimensions, biases, the weights of layer and RMS norms, and those that
    the model lists in `no_weight_decay()` or `no_weight_decay_keywords()`, as timm's and Swin's do.

    >>> [(group["name"], len(group["params"])) for group in decay_groups(nn.Linear(4, 2))]
    [('decayed', 1), ('exempt', 1)]

    Args:
        model: The network.
        exempt: Glob patterns for the names of more parameters to exempt. Each must match one.
        ask_model: Whether to exempt what the model lists.
    """
    names = exempt_names(model, exempt, ask_model=ask_model)
    params = dict(model.named_parameters())
    groups: list[dict[str, Any]] = [
        {"name": "decayed", "params": [param for name, param in params.items() if name not in names]},
        {"name": EXEMPT, "params": [p for name, p in params.items() if name in names], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def exempt_names(model: nn.Module, exempt: str | Iterable[str] = (), *, ask_model: bool = True) -> set[str]:
    """The names of the parameters that `decay_groups` exempts. A tied weight has all of its names there."""
    params = dict(model.named_parameters(remove_duplicate=False))
    chosen = {params[name] for name in matching(params, exempt, what="exempt")}
    chosen |= {param for name, param in params.items() if param.ndim < 2 or name.split(".")[-1] == "bias"}
    for module in model.modules():
        if isinstance(module, nn.LayerNorm | nn.RMSNorm):
            chosen.update(module.parameters())
        if ask_model:
            chosen.update(_listed_by(module))
    return {name for name, param in params.items() if param in chosen}


def matching(names: Collection[str], patterns: str | Iterable[str], what: str = "the pattern") -> set[str]:
    """The names that match any of these glob patterns. A pattern that matches none is refused, as `what`.

    >>> matching(["fc.weight", "fc.bias", "conv1.weight"], "fc.*") == {"fc.weight", "fc.bias"}
    True
    """
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matched = {name for name in names if fnmatchcase(name, pattern)}
        if not matched:
            closest = ", ".join(get_close_matches(pattern, names, cutoff=0))
            raise InputError(
                f"{what} {pattern!r} matches no parameter's whole name; the closest are {closest}"
            )
        found |= matched
    return found


def _listed_by(module: Any) -> Iterator[nn.Parameter]:
    """The parameters that a module itself says not to decay. It may list some that it does not have."""
    listed = (getattr(module, name, None) for name in ("no_weight_decay", "no_weight_decay_keywords"))
    names, words = ((each() if callable(each) else each) or () for each in listed)
    patterns = [*names, *(f"*{word}*" for word in words)]
    for name, param in module.named_parameters(remove_duplicate=False) if patterns else ():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            yield param
