"""Monitors for any LightningModule, optimizer and logger."""

from wdd.callbacks.decay import WeightDecayMonitor
from wdd.callbacks.norms import NormMonitor

__all__ = ["NormMonitor", "WeightDecayMonitor"]
