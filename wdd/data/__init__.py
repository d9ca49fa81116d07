"""What a run trains on: images, a text, or tensors of your own. `base.Data` is all that training sees."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from wdd.data.settings import ImageSettings, TextSettings, steps_per_epoch

if TYPE_CHECKING:
    from wdd.data.base import Batch, Data, Place
    from wdd.data.images.batches import EvalBatches, TrainBatches
    from wdd.data.images.load import load_images
    from wdd.data.tensors import TensorData
    from wdd.data.text import TextData, load_text

__all__ = [
    "Batch",
    "Data",
    "DataSettings",
    "EvalBatches",
    "ImageSettings",
    "Place",
    "TensorData",
    "TextData",
    "TextSettings",
    "TrainBatches",
    "load_data",
    "load_images",
    "load_text",
    "steps_per_epoch",
]

# The `--data.*` flags of the default task.
DataSettings = ImageSettings

# These load on first use, so that the settings need no torch.
_HOMES = {
    "base": ("Batch", "Data", "Place"),
    "images.batches": ("EvalBatches", "TrainBatches"),
    "images.load": ("load_images",),
    "tensors": ("TensorData",),
    "text": ("TextData", "load_text"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def load_data(settings: ImageSettings | TextSettings, facts: Mapping[str, Any] | None = None) -> "Data":
    """`load_images` or `load_text`, whichever the settings are for."""
    return __getattr__("load_text" if isinstance(settings, TextSettings) else "load_images")(settings, facts)
