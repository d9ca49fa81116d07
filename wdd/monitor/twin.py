"""A throwaway copy of an optimizer, around one small weight. Only plain values cross over to it."""

import inspect
import io
import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from wdd.optim.base import Group

# These choose a kernel or a sign, never the decay, and some need a GPU.
_SWITCHED_OFF = ("capturable", "differentiable", "foreach", "fused", "maximize")


class Twin:
    """An optimizer of the same class and settings as one group, with fresh state.

    Args:
        optimizer: The original, which is only read.
        group: One of its parameter groups.
        start: The twin's weight.
        changes: Group settings to replace, such as lr.
    """

    def __init__(self, optimizer: Optimizer, group: Group, start: Tensor, **changes: float) -> None:
        self.weight = torch.nn.Parameter(start.clone())
        self._sparse = any(param.grad is not None and param.grad.is_sparse for param in group["params"])
        # An integer that no default announces is a step counter, which must start afresh with the state.
        settings = {k: v for k, v in _copied(group).items() if k in optimizer.defaults or type(v) is not int}
        settings.pop("param_names", None)
        self._optimizer = _build(optimizer, settings | {"params": [self.weight]})
        self._optimizer.param_groups[0].update(settings | changes)
        self._floats = self._current_floats()

    def step(self, gradient: Tensor) -> Tensor:
        """Take one step, and return the new weight."""
        self.weight.grad = gradient.to_sparse() if self._sparse else gradient.clone()
        self._optimizer.step(closure=lambda: torch.ones(()))  # type: ignore[arg-type, return-value]
        return self.weight.detach().clone()

    @property
    def rewritten(self) -> set[str]:
        """The settings that stepping has changed, as it does where an optimizer finds its own step size."""
        return {name for name, _ in self._current_floats() - self._floats}

    def _current_floats(self) -> set[tuple[str, float]]:
        items = [*vars(self._optimizer).items(), *self._optimizer.param_groups[0].items()]
        return {(name, value) for name, value in items if isinstance(value, float)}


@contextmanager
def isolated() -> Iterator[None]:
    """Keep what a twin draws, prints and warns of away from the run."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with (
            torch.random.fork_rng(devices=[]),
            # A device context slows every operation within it.
            nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _build(optimizer: Optimizer, group: Group) -> Optimizer:
    kind = type(optimizer)
    attributes, defaults = _copied(vars(optimizer)), _copied(optimizer.defaults)
    plain = attributes | defaults
    wanted = list(inspect.signature(kind).parameters)[1:]
    given = vars(optimizer).keys() | optimizer.defaults.keys()
    try:
        # An argument that is not plain raises KeyError: its default might mean another decay.
        twin = kind([dict(group)], **{name: plain[name] for name in wanted if name in given})
    except Exception:  # a constructor of the user's own, which takes a model or a config
        twin = kind.__new__(kind)
        Optimizer.__init__(twin, [dict(group)], defaults)
    twin.defaults.update(defaults)
    for name, value in attributes.items():
        is_progress = name.startswith("_") or type(value) is int
        if name not in vars(twin) or not is_progress:
            vars(twin)[name] = value
    return twin


def _copied(values: Mapping[str, Any]) -> dict[str, Any]:
    copies: dict[str, Any] = {}
    for name, value in values.items():
        if name in _SWITCHED_OFF:
            copies[name] = False
        elif name in ("params", "param_groups"):
            continue
        elif isinstance(value, Tensor) and value.ndim == 0:
            copies[name] = value.item()
        elif isinstance(value, list | tuple) and all(map(_is_plain, value)):
            copies[name] = value[:]
        elif _is_plain(value):
            copies[name] = value
    return copies


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, Real | str | Enum | torch.dtype)
