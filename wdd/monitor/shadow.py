"""A shadow is a twin of the optimizer that takes every step beside it, with its current settings.

It gets no gradient, so what its weight loses is the decay. That holds even where the decay changes with the
optimizer's own step count, or is partly undone later.
"""

import base64
import io
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from wdd.decay.rules import Step
from wdd.monitor.probe import none_if_it_raises, rounding_error, share_removed, small_weight
from wdd.optim.options import Group
from wdd.optim.twin import Settings, Twin, isolated, silenced, wrapped_by

_SMALLEST = 1e-30  # under this size a weight nears the end of float32, in which some optimizers compute


class Shadow:
    """Follows one group.

    Args:
        optimizer: The real optimizer.
        group: The group.
        pair: The optimizer needs gradients. Two twins then get the same ones, at θ and −θ as in the probe.
        saved: What `save` returned in an earlier run, to go on from.
    """

    def __init__(self, optimizer: Optimizer, group: Group, pair: bool, saved: str | None = None) -> None:
        self._start = small_weight(group)
        self._gradient = self._start.flatten().roll(1).view_as(self._start) * pair
        signs = (1, -1) if pair else (1,)
        self._twins = [Twin(optimizer, group, sign * self._start, lr=float(group["lr"])) for sign in signs]
        if saved is not None:
            stored = torch.load(io.BytesIO(base64.b64decode(saved)), weights_only=True)
            for twin, (weight, levels) in zip(self._twins, stored, strict=True):
                twin.weight = weight
                _restore(twin, levels)

    @none_if_it_raises
    def step(self, settings: Settings, lr: float, weight_decay: float) -> tuple[float, float] | None:
        """The share that this step removes, and its rounding error. None if the twins cannot go on."""
        is_pair = len(self._twins) == 2
        before = self._start if is_pair else self._twins[0].weight.detach().clone()
        size, ends = before.abs().max().item(), []
        for sign, twin in zip((1, -1), self._twins, strict=False):
            twin.weight.data.copy_(sign * before)
            twin.adopt(settings, lr=lr, weight_decay=weight_decay)
            with isolated():
                ends.append(twin.step(self._gradient))
        after = (ends[0] - ends[1]) / 2 if is_pair else ends[0]
        shrink = share_removed(before, after)
        if not (math.isfinite(shrink) and size > _SMALLEST):
            return None
        return shrink, rounding_error(before, ends[0]) / size

    def save(self) -> str | None:
        """The twins as text, which any checkpoint can hold. None if their state is more than plain data."""
        stored = [(twin.weight, [_stored(level) for level in _levels(twin)]) for twin in self._twins]
        if any(None in levels for _, levels in stored):
            return None
        # Saved together, so that the state's keys are still the weights themselves when they are loaded.
        torch.save(stored, buffer := io.BytesIO())
        return base64.b64encode(buffer.getvalue()).decode()


@none_if_it_raises
def first_shrink(optimizer: Optimizer, group: Group, pair: bool, step: Step) -> float | None:
    """The d of a fresh shadow's first step, at this lr and λ."""
    with silenced():
        reading = Shadow(optimizer, group, pair).step(Settings({}, {}), step.lr, step.weight_decay)
    return reading[0] if reading else None


def _levels(twin: Twin) -> Iterator[Optimizer]:
    """The twin's optimizer, and those that it wraps."""
    level: Optimizer | None = twin.optimizer
    while level is not None:
        yield level
        level = wrapped_by(level)


def _stored(optimizer: Optimizer) -> dict[str, Any] | None:
    values = {name: dict(value) if name == "state" else value for name, value in vars(optimizer).items()}
    if not (_is_storable(values.get("state")) and _is_storable(values.get("param_groups"))):
        return None
    return {name: value for name, value in values.items() if _is_storable(value)}


def _restore(twin: Twin, levels: list[dict[str, Any]]) -> None:
    for optimizer, attributes in zip(list(_levels(twin)), levels, strict=True):
        if "state" in attributes:  # a wrapper may share this dictionary with the optimizer inside it
            optimizer.state.clear()
            optimizer.state.update(attributes.pop("state"))
        vars(optimizer).update(attributes)


def _is_storable(value: Any) -> bool:
    """Whether `torch.load` reads it without running any code."""
    if type(value) is dict:
        return all(map(_is_storable, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_storable, value))
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, Tensor | torch.dtype)
