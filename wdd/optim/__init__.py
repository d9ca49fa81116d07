"""Optimizers that apply the decay asked for, and the means to find out what other optimizers apply."""

from wdd.optim.adam import Adam
from wdd.optim.groups import decay_groups
from wdd.optim.sgd import SGD

__all__ = ["SGD", "Adam", "decay_groups"]
