"""Image data sets: decoded once, cached, and batched on the device."""

from wdd.data.batches import Batch, EvalBatches, TrainBatches, steps_per_epoch
from wdd.data.load import ImageData, load_data
from wdd.data.settings import DataSettings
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
