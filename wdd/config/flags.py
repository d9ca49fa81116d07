"""Configs as flat mappings from dotted flags to values, which is how wdd stacks and compares them."""

from collections.abc import Iterable, Mapping
from typing import Any

from wdd.errors import require

Flags = dict[str, Any]

# Each flag that chooses a class, with the prefix of that class's own arguments.
CHOICES = {
    "optimizer": "optimizer",
    "optimizer.decay": "optimizer.decay",
    "model.network": "model.network_args",
}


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


def replaced_choices(below: Flags, above: Flags) -> list[str]:
    """The flags at which `above` chooses another class than `below` does."""
    return [
        flag
        for flag in CHOICES
        if flag in below and flag in above and not _same_class(str(below[flag]), str(above[flag]))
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
        for choice in replaced_choices(flags, layer):
            flags = {
                flag: value for flag, value in flags.items() if not flag.startswith(f"{CHOICES[choice]}.")
            }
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


def section(flags: Flags, name: str) -> Flags:
    """The arguments directly under `name`.

    >>> section({"schedule.floor": 0.1, "data.flip": True}, "schedule")
    {'floor': 0.1}
    """
    prefix = f"{name}."
    below = [flag for flag in flags if flag.startswith(prefix)]
    return {key: flags[flag] for flag in below if "." not in (key := flag[len(prefix) :])}


def nested(flags: Flags, name: str) -> dict[str, Any]:
    """All arguments under `name`, with their mappings put together again.

    >>> nested({"optimizer.lr": 0.1, "optimizer.scales.head": 2, "data.flip": True}, "optimizer")
    {'lr': 0.1, 'scales': {'head': 2}}
    """
    arguments = section(flags, name)
    for flag in flags:
        key, deeper, _ = flag.removeprefix(f"{name}.").partition(".")
        if flag.startswith(f"{name}.") and deeper:
            require(f"{name}.{key}" not in flags, f"--{name}.{key} is given both a value and keys of its own")
            arguments[key] = nested(flags, f"{name}.{key}")
    return arguments


def _same_class(one: str, other: str) -> bool:
    return one == other or one.endswith(f".{other}") or other.endswith(f".{one}")
