"""Reading a study file: every config × every grid point × every seed."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wdd.config.arguments import Layer, config_flags, config_layer
from wdd.config.files import SHIPPED, find_file, read_yaml
from wdd.config.flags import Flags, flatten
from wdd.data.settings import SOURCE_NAMES
from wdd.errors import InputError, require

MOST_RUNS = 100_000
SEED = "seed_everything"
_PATHS = ("data.source", "data.cache_dir", "trainer.default_root_dir")

Axes = dict[str, list[Any]]


@dataclass(frozen=True)
class Arm:
    """One config of a study, with the values that each varied flag takes. The seeds are an axis too."""

    layers: list[Layer]
    axes: Axes
    overrides: list[Layer]


@dataclass(frozen=True)
class Study:
    name: str
    origin: str
    arms: list[Arm]


def read_study(name: str, overrides: list[Layer]) -> Study:
    """The study in a file, with the command line's `overrides` applied to every run."""
    path = find_file(name, shipped=SHIPPED / "studies")
    content = read_yaml(path)
    try:
        _require_keys(content, ("configs", "set", "grid", "seeds"))
        entries = _listed(content.get("configs"))
        require(entries, "a study needs `configs:`, a list of config files")
        arms = [_arm(entry, content, path, overrides) for entry in entries]
        runs = sum(math.prod(len(values) for values in arm.axes.values()) for arm in arms)
        require(runs <= MOST_RUNS, f"the grid has {runs:,} runs, and the limit is {MOST_RUNS:,}")
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    return Study(path.stem, name, arms)


def _arm(entry: Any, study: dict[str, Any], path: Path, overrides: list[Layer]) -> Arm:
    entry = entry if isinstance(entry, dict) else {"config": entry}
    _require_keys(entry, ("config", "name", "set", "grid"))
    files = _listed(entry.get("config"))
    require(files, "each entry of `configs:` is a file, or a mapping with `config:`")
    layers = [_config(str(file), path.parent) for file in files]
    layers.insert(0, Layer({"name": layers[0].name}))
    layers += [Layer(_from_study(_mapping(part, "set"), path), path.name) for part in (study, entry)]
    if entry.get("name") not in (None, ""):
        layers.append(Layer({"name": str(entry["name"])}))

    own_axes = _axes(_mapping(entry, "grid"))
    axes = _axes(_mapping(study, "grid")) | own_axes
    axes = {flag: [_beside(flag, value, path) for value in values] for flag, values in axes.items()}
    if study.get("seeds") is not None:
        require(SEED not in axes, f"give `seeds:` or a grid of {SEED}, not both")
        require(isinstance(study["seeds"], list), "`seeds:` must be a list, such as [0, 1, 2]")
        axes[SEED] = _values("seeds", study["seeds"])
    fixed = {flag for layer in overrides for flag in layer.flags}
    fixed |= _from_study(_mapping(entry, "set"), path).keys() - own_axes.keys()
    axes = {flag: values for flag, values in axes.items() if not {flag, re.sub(r"\.\d+$", "", flag)} & fixed}
    return Arm(layers, axes, overrides)


def _config(name: str, beside: Path) -> Layer:
    """A study may share its name with a shipped config, as sgd.yaml does, and is never taken for it."""
    layer = config_layer(name, beside)
    return config_layer(name, SHIPPED) if "configs" in layer.flags else layer


def _axes(grid: dict[str, Any], prefix: str = "") -> Axes:
    axes: Axes = {}
    for key, spec in grid.items():
        flag = f"{prefix}{key}"
        if spec and isinstance(spec, dict) and not spec.keys() & {"from", "to", "points"}:
            axes |= _axes(spec, f"{flag}.")
        else:
            axes |= flatten({flag: _values(flag, spec)})
    return axes


def _values(flag: str, spec: Any) -> list[Any]:
    values = log_spaced(flag, spec) if isinstance(spec, dict) else _listed(spec)
    require(values, f"{flag} has no values")
    require(values.count(0) < 2, f"{flag} has 0 twice, as [0,1,0,5] would: write decimals with a point")
    return values


def log_spaced(flag: str, spec: dict[str, Any]) -> list[float]:
    """The points of `{from, to, points}`, rounded so that a finer grid meets the same values again.

    >>> log_spaced("data.batch_size", {"from": 32, "to": 128, "points": 3})
    [32, 64, 128]
    """
    require(
        spec.keys() == {"from", "to", "points"}, f"{flag}: a range has `from`, `to` and `points`, and no more"
    )
    first, last, points = spec["from"], spec["to"], spec["points"]
    require(
        all(type(end) in (int, float) and 0 < end < math.inf for end in (first, last)),
        f"{flag}: a range is log-spaced, so `from` and `to` must be numbers above 0",
    )
    require(
        type(points) is int and 2 <= points <= MOST_RUNS, f"{flag}: `points` must be from 2 to {MOST_RUNS:,}"
    )
    values = [float(f"{first * (last / first) ** (at / (points - 1)):.12g}") for at in range(points)]
    return [int(value) for value in values] if all(value.is_integer() for value in values) else values


def _from_study(settings: dict[str, Any], path: Path) -> Flags:
    return {flag: _beside(flag, value, path) for flag, value in config_flags(settings).items()}


def _beside(flag: str, value: Any, path: Path) -> Any:
    """A study's paths are relative to its file."""
    if flag not in _PATHS or value in (None, ""):
        return value
    require(not isinstance(value, list | dict), f"{flag} takes one path or name, not {value}")
    is_named = flag == "data.source" and value in SOURCE_NAMES
    return value if is_named else str(path.parent / Path(str(value)).expanduser())


def _mapping(part: dict[str, Any], key: str) -> dict[str, Any]:
    require(isinstance(part.get(key) or {}, dict), f"`{key}:` must map dotted flags to values")
    return part.get(key) or {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _require_keys(mapping: dict[str, Any], valid: tuple[str, ...]) -> None:
    for key in mapping:
        require(key in valid, f"`{key}:` is not a key here; choose from {', '.join(valid)}")
