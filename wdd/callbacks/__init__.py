"""The monitor as callbacks, for Lightning and for Hugging Face's Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wdd.callbacks.huggingface import HuggingFaceMonitor as HuggingFaceMonitor
    from wdd.callbacks.lightning import NormMonitor, WeightDecayMonitor

# Each loads on first use, so that nobody needs the other trainer. `import *` gives Lightning's two.
__all__ = ["NormMonitor", "WeightDecayMonitor"]
_HOMES = {"NormMonitor": "lightning", "WeightDecayMonitor": "lightning", "HuggingFaceMonitor": "huggingface"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"wdd.callbacks.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'wdd.callbacks' has no attribute {name!r}")
