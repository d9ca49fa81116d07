"""Configs as flat mappings from dotted flags to values, which is how wdd stacks and compares them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from wdd.errors import require

Flags = dict[str, Any]

# The flags that choose a class. Its arguments lie below the flag, but a network's in model.network_args.
_CHOICE = re.compile(r"(groups\.[^.]+\.)?optimizer(\.optimizer)?(\.decay)?|model\.network")


def flatten(config: Mapping[str, Any], prefix: str = "") -> Flags:
    """The flags that a config stands for. Lists stay whole.

    >>> flatten({"optimizer": {"class_path": "wdd.SGD", "init_args": {"lr": 0.1}}})
    {'optimizer': 'wdd.SGD', 'optimizer.lr': 0.1}
    """
    flags: Flags = {}
    for key, value in config.items():
        parts = f"{prefix}.{key}".split(".")
        flag = ".".join(part for part in parts if part not in ("", "class_path", "init_args", "dict_kwargs"))
        for found, leaf in (flatten(value, flag) if isinstance(value, Mapping) else {flag: value}).items():
            require(found not in flags, f"the key {found!r} appears twice")
            flags[found] = leaf
    return flags


def _replaced_choices(below: Flags, above: Flags) -> list[str]:
    """The prefix of the arguments of each class in `below` that `above` replaces."""
    return [
        "model.network_args." if flag == "model.network" else f"{flag}."
        for flag in above
        if flag in below and _CHOICE.fullmatch(flag) and not _same_class(str(below[flag]), str(above[flag]))
    ]


def stack(layers: Iterable[Flags], onto: Flags | None = None) -> Flags:
    """Later layers win. A class's arguments go when another class is chosen, and `list.0` sets one element.

    >>> stack([{"optimizer": "wdd.Adam", "optimizer.lr": 1e-3}, {"optimizer": "wdd.SGD"}])
    {'optimizer': 'wdd.SGD'}
    >>> stack([{"optimizer.betas": [0.9, 0.999]}, {"optimizer.betas.0": 0.5}])
    {'optimizer.betas': [0.5, 0.999]}
    """
    flags = dict(onto or {})
    for layer in layers:
        for prefix in _replaced_choices(flags, layer):
            flags = {flag: value for flag, value in flags.items() if not flag.startswith(prefix)}
        for flag, value in layer.items():
            owner, _, index = flag.rpartition(".")
            if index.isdecimal():
                elements = flags.get(owner)
                require(
                    isinstance(elements, list) and int(index) < len(elements),
                    f"--{flag}: no earlier setting gives {owner} an element {index}; set the whole list",
                )
                flags[owner] = [value if at == int(index) else old for at, old in enumerate(flags[owner])]
            else:
                flags[flag] = value
    return flags


def nested(flags: Flags, name: str) -> dict[str, Any]:
    """All arguments under `name`, with their mappings put together again.

    >>> nested({"optimizer.lr": 0.1, "optimizer.scales.head": 2, "data.flip": True}, "optimizer")
    {'lr': 0.1, 'scales': {'head': 2}}
    """
    prefix, arguments = f"{name}.", {}
    for flag in flags:
        if flag.startswith(prefix):
            key, deeper, _ = flag[len(prefix) :].partition(".")
            if not deeper:
                arguments[key] = flags[flag]
                continue
            require(
                flags.get(prefix + key) is None, f"--{prefix}{key} is given both a value and keys of its own"
            )
            arguments[key] = nested(flags, prefix + key)
    return arguments


def _same_class(one: str, other: str) -> bool:
    return one == other or one.endswith(f".{other}") or other.endswith(f".{one}")
