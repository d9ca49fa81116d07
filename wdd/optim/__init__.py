"""Optimizers that apply the decay asked for. `shrink.py` is where the weights are decayed."""

from wdd.optim.adam import Adam
from wdd.optim.combined import Combined
from wdd.optim.decayed import Decayed
from wdd.optim.groups import decay_groups
from wdd.optim.sgd import SGD

__all__ = ["SGD", "Adam", "Combined", "Decayed", "decay_groups"]
