"""What a graph assumes of a network: its layers, their settings and modes, and where its tensors are."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter, is_, methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_address = methodcaller("data_ptr")
_gradient_settings = attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    return [getattr(module, name) for name in _HOOKS]


def global_hooks() -> list[dict[int, Any]]:
    return [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]


def _tables(network: nn.Module) -> list[dict[str, Any]]:
    """The dicts in which the network's modules keep their attributes, tensors and children."""
    return [
        table
        for module in network.modules()
        for table in (vars(module), module._parameters, module._buffers, module._modules)
    ]


class NetworkState:
    """A network as it is now. A callback may later freeze a layer, set a dropout rate or add a hook."""

    def __init__(self, network: nn.Module) -> None:
        # `has_changed` runs at every step, so it reads live views and never walks the network.
        self._views = [table.values() for table in _tables(network) if table]
        self._hooks = [*global_hooks(), *(hooks for each in network.modules() for hooks in hooks_of(each))]
        self._params = list(network.parameters())
        self._values = list(chain.from_iterable(self._views))
        self._tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._summary = self._summarise()

    def _summarise(self) -> tuple[Any, ...]:
        addresses, settings = map(_address, self._tensors), map(_gradient_settings, self._params)
        return list(addresses), list(settings), sum(map(len, self._hooks))

    def has_changed(self) -> bool:
        same_values = all(map(is_, chain.from_iterable(self._views), self._values))
        return not same_values or self._summarise() != self._summary

    def has_changed_beyond_numbers(self) -> bool:
        """A graph can hold a counter still, but not a tensor that is replaced or moved."""
        now = list(chain.from_iterable(self._views))
        if len(now) != len(self._values) or self._summarise() != self._summary:
            return True
        pairs = zip(now, self._values, strict=True)
        return any(new is not old and not isinstance(new, int | float) for new, old in pairs)


class Rewind:
    """Calling it sets `tensors` and every random generator back to what they were at its making."""

    def __init__(self, tensors: list[Tensor], device: torch.device) -> None:
        self._saved = [(tensor, tensor.clone()) for tensor in tensors]
        self._device, self._on_device = device, torch.cuda.get_rng_state(device)
        self._torch, self._numpy, self._python = (
            torch.get_rng_state(),
            np.random.get_state(),
            random.getstate(),
        )

    def __call__(self) -> None:
        for tensor, value in self._saved:
            tensor.copy_(value)  # in place, since graphs hold addresses
        torch.cuda.set_rng_state(self._on_device, self._device)
        torch.set_rng_state(self._torch)
        np.random.set_state(self._numpy)
        random.setstate(self._python)


@contextmanager
def with_stand_in_parameters(network: nn.Module) -> Iterator[None]:
    """Give the network new parameters on the same memory, and afterwards put back all its attributes.

    Autograd ties a parameter to the stream on which it was first used, for as long as anything, such as DDP,
    holds its node. A capture fails if its backward pass touches another stream.
    """
    saved = [(table, table.copy()) for table in _tables(network)]
    stand_ins = {param: nn.Parameter(param.detach(), param.requires_grad) for param in network.parameters()}
    for module in network.modules():
        module._parameters.update({name: stand_ins.get(old) for name, old in module._parameters.items()})  # type: ignore[arg-type]
    try:
        yield
    finally:
        for table, contents in saved:
            table.clear()
            table.update(contents)
