"""What a graph assumes of a network: its layers, their settings and modes, and where its tensors are."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter, call, is_, itemgetter, methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The tables of hooks, tensors and layers that every module has.
_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}
_address = methodcaller("data_ptr")
_is_trained = attrgetter("requires_grad")


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    return [getattr(module, name) for name in _HOOKS]


def global_hooks() -> list[dict[int, Any]]:
    return [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]


def has_gradient_hooks(param: Tensor) -> bool:
    return bool(param._backward_hooks or param._post_accumulate_grad_hooks)


def _tables(network: nn.Module) -> list[dict[str, Any]]:
    """The dicts in which the network's modules keep their attributes, tensors and children."""
    return [
        table
        for module in network.modules()
        for table in (vars(module), module._parameters, module._buffers, module._modules)
    ]


class NetworkState:
    """A network as it is now. A callback may later freeze a layer, set a dropout rate or add a hook.

    `has_changed` runs at every step, so it never walks the network: it reads the modules' own dicts, which
    are gathered here once.
    """

    def __init__(self, network: nn.Module) -> None:
        modules, self._params = list(network.modules()), list(network.parameters())
        self._attributes = [vars(module) for module in modules]
        # With a second name, a getter gives a tuple even for a module that has nothing but `training`.
        self._getters = [itemgetter("training", *table.keys() - _TORCHS_OWN) for table in self._attributes]
        # Tensors and layers must stay the same objects, where a setting need only stay equal.
        holders = [table for table in _tables(network) if any(map(_is_part, table.values()))]
        self._views = [table.values() for table in holders]
        self._parts = list(chain.from_iterable(self._views))
        self._tensors = [part for part in self._parts if isinstance(part, Tensor)]
        self._hook_tables = [*global_hooks(), *(hooks for module in modules for hooks in hooks_of(module))]
        self._hooks_in_use = list(filter(None, self._hook_tables))
        self._settings, self._summary = self._read_settings(), self._summarise()
        self._hook_count, self._next_hook_id = self._count_hooks(), RemovableHandle.next_id

    def has_changed(self) -> bool:
        same_parts = all(map(is_, chain.from_iterable(self._views), self._parts))
        if not same_parts or self._summarise() != self._summary or self._read_settings() != self._settings:
            return True
        if self._next_hook_id == RemovableHandle.next_id:  # no hook has been added anywhere in the process
            return False
        self._next_hook_id = RemovableHandle.next_id
        return self._count_hooks() != self._hook_count

    def has_changed_beyond_numbers(self) -> bool:
        """Whether a tensor or layer was replaced or moved. A change to a plain number does not count."""
        before, now = chain(self._parts, *self._settings), chain(*self._views, *self._read_settings())
        pairs = zip(now, before, strict=True)
        replaced = (new is not old and not isinstance(new, int | float) for new, old in pairs)
        return self._summarise() != self._summary or any(replaced)

    def _read_settings(self) -> list[tuple[Any, ...]]:
        return list(map(call, self._getters, self._attributes))

    def _summarise(self) -> list[list[int]]:
        """Where each tensor is, which are trained, and how many attributes, parts and hooks there are."""
        sizes = map(len, chain(self._attributes, self._views, self._hooks_in_use))
        return [list(map(_address, self._tensors)), list(map(_is_trained, self._params)), list(sizes)]

    def _count_hooks(self) -> int:
        return sum(map(len, self._hook_tables)) + sum(map(has_gradient_hooks, self._params))


def _is_part(value: Any) -> bool:
    return isinstance(value, Tensor | nn.Module)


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
