"""Which of a checkpoint's settings may be taken on trust. A config can name any code; these cannot."""

import re
from typing import Any

import torch
import torchvision

from wdd.config.arguments import SECTIONS, TEXT_FLAGS
from wdd.decay.rules import RULES

_SAFE_CALLBACKS = (
    "wdd.callbacks.NormMonitor",
    "wdd.callbacks.WeightDecayMonitor",
    "lightning.pytorch.callbacks.EarlyStopping",
    "lightning.pytorch.callbacks.LearningRateMonitor",
)
_FLAG = re.compile(
    rf"seed_everything|checkpoint_seconds|({'|'.join(SECTIONS)}|model\.network_args|optimizer\.decay)"
    r"\.(?!help$|class_path$|init_args$|dict_kwargs$)\w+"
)


def is_inert(flag: Any, value: Any) -> bool:
    """Whether this setting imports nothing but wdd, torch's optimizers and torchvision's classifiers."""
    if flag in TEXT_FLAGS:
        return flag in ("name", "data.source", "data.cache_dir") and isinstance(value, str)
    if flag == "optimizer":
        return value in ["wdd.Adam", "wdd.SGD", *(f"torch.optim.{name}" for name in torch.optim.__all__)]
    if flag == "optimizer.decay":
        return value in [*RULES, "wdd.PowerRule"]
    if flag == "model.network":
        classifiers = torchvision.models.list_models(torchvision.models)
        return value in ["wdd.resnet18", *(f"torchvision.models.{name}" for name in classifiers)]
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
