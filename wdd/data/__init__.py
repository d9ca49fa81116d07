"""Image data sets: decoded once, cached, and batched on the device."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wdd.data.settings import DataSettings, steps_per_epoch

if TYPE_CHECKING:
    from wdd.data.batches import Batch, EvalBatches, TrainBatches
    from wdd.data.load import ImageData, load_data
    from wdd.data.split import Split

__all__ = [
    "Batch",
    "DataSettings",
    "EvalBatches",
    "ImageData",
    "Split",
    "TrainBatches",
    "load_data",
    "steps_per_epoch",
]

# These load on first use, so that the settings need no torch.
_HOMES = {
    "Batch": "batches",
    "EvalBatches": "batches",
    "TrainBatches": "batches",
    "ImageData": "load",
    "load_data": "load",
    "Split": "split",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
