"""See what weight decay really does in a training run."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wdd import callbacks, report
    from wdd.data.tensors import TensorData
    from wdd.decay.convert import convert_weight_decay
    from wdd.decay.rules import PowerRule, Rule, Step
    from wdd.decay.schedules import DecaySchedule, Schedule
    from wdd.models.gpt import gpt
    from wdd.models.resnet import resnet18
    from wdd.monitor.audit import audit
    from wdd.monitor.watch import watch
    from wdd.optim import SGD, Adam, Combined, Decayed, decay_groups
    from wdd.runs.tables import load_runs
    from wdd.tasks.images import Classifier, ImageDataModule
    from wdd.tasks.task import Task
    from wdd.tasks.text import LanguageModel
    from wdd.training.fit import fit

__version__ = "0.2.0.dev0"
__all__ = [
    "SGD",
    "Adam",
    "Classifier",
    "Combined",
    "DecaySchedule",
    "Decayed",
    "ImageDataModule",
    "LanguageModel",
    "PowerRule",
    "Rule",
    "Schedule",
    "Step",
    "Task",
    "TensorData",
    "audit",
    "callbacks",
    "convert_weight_decay",
    "decay_groups",
    "fit",
    "gpt",
    "load_runs",
    "report",
    "resnet18",
    "watch",
]

# Names load on first use, so that `wdd explain` and `wdd --help` never import torch.
_HOMES = {
    "Adam": "optim",
    "SGD": "optim",
    "Decayed": "optim",
    "Combined": "optim",
    "decay_groups": "optim",
    "watch": "monitor.watch",
    "audit": "monitor.audit",
    "PowerRule": "decay.rules",
    "Rule": "decay.rules",
    "Step": "decay.rules",
    "Schedule": "decay.schedules",
    "DecaySchedule": "decay.schedules",
    "convert_weight_decay": "decay.convert",
    "load_runs": "runs.tables",
    "resnet18": "models.resnet",
    "Task": "tasks.task",
    "Classifier": "tasks.images",
    "ImageDataModule": "tasks.images",
    "LanguageModel": "tasks.text",
    "fit": "training.fit",
    "gpt": "models.gpt",
    "TensorData": "data.tensors",
}


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "report"):
        return import_module(f"wdd.{name}")
    if name in _HOMES:
        return getattr(import_module(f"wdd.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'wdd' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
