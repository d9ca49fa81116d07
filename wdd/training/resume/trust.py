"""Which of the settings in a checkpoint are safe to use, because they cannot name code to import."""

import re
from typing import Any

import torch

from wdd.config.arguments import TEXT_FLAGS
from wdd.config.run import SECTIONS, TASKS
from wdd.decay.rules import RULES
from wdd.tasks.networks import is_shipped

_SAFE_CALLBACKS = (
    "wdd.callbacks.NormMonitor",
    "wdd.callbacks.WeightDecayMonitor",
    "lightning.pytorch.callbacks.EarlyStopping",
    "lightning.pytorch.callbacks.LearningRateMonitor",
)
_OPTIMIZER = r"(groups\.[\w-]+\.)?optimizer(\.optimizer)?"
_FLAG = re.compile(
    rf"seed_everything|checkpoint_seconds|({'|'.join(SECTIONS)}|model\.network_args|groups\.[\w-]+|{_OPTIMIZER}"
    r"(\.decay)?)\.(?!help$|class_path$|init_args$|dict_kwargs$)\w+"
)


def is_inert(flag: Any, value: Any) -> bool:
    """Whether this setting imports nothing but wdd, torch's optimizers and torchvision's classifiers."""
    if flag in TEXT_FLAGS:
        return flag in ("name", "data.source", "data.cache_dir") and isinstance(value, str)
    if flag == "task":
        return value in [*TASKS]
    if re.fullmatch(_OPTIMIZER, str(flag)):
        ours = ["wdd.Adam", "wdd.SGD", "wdd.Decayed"]
        return value in [*ours, *(f"torch.optim.{name}" for name in torch.optim.__all__)]
    if re.fullmatch(rf"{_OPTIMIZER}\.decay", str(flag)):
        return value in [*RULES, "wdd.PowerRule"]
    if re.fullmatch(r"groups\.[\w-]+\.match", str(flag)):
        return isinstance(value, list) and all(isinstance(pattern, str) for pattern in value)
    if flag == "model.network":
        return is_shipped(value)
    if flag == "model.network_args.weights":  # the name of one of torchvision's sets of weights
        return value is None or bool(re.fullmatch(r"\w+", str(value)))
    if flag == "trainer.callbacks":
        return isinstance(value, list) and all(_is_safe_callback(entry) for entry in value)
    return isinstance(flag, str) and bool(_FLAG.fullmatch(flag)) and _is_plain(value)


def _is_safe_callback(entry: Any) -> bool:
    return (
        isinstance(entry, dict)
        and entry.keys() <= {"class_path", "init_args"}
        and entry.get("class_path") in _SAFE_CALLBACKS
        and isinstance(arguments := entry.get("init_args", {}), dict)
        and all(_is_plain(value) for value in arguments.values())
    )


def _is_plain(value: Any) -> bool:
    """A number, or text that can be neither an import path, a class's name nor more YAML."""
    if isinstance(value, list):
        return all(_is_plain(element) for element in value)
    if isinstance(value, str):
        return bool(re.fullmatch(r"[a-z0-9_/,-]*", value))
    return value is None or isinstance(value, bool | int | float)
