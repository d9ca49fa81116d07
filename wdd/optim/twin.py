"""A twin: a throwaway copy of an optimizer, around one small weight on the CPU.

Stepping it shows how an unknown optimizer behaves, without touching the real one or its weights.
"""

import inspect
import io
import random
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout
from enum import Enum
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from wdd.decay.rules import Rule
from wdd.optim.options import Group

# These choose a kernel or a sign, never the decay, and some need a GPU.
_SWITCHED_OFF = ("capturable", "differentiable", "foreach", "fused", "maximize", "triton")
_GLOBAL_HOOKS = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
_NOT_SETTINGS = ("params", "param_groups", "defaults", "state", "grad_scale", "found_inf")


class Settings(NamedTuple):
    """The public numbers, flags and strings of one group and of its optimizer, at one moment."""

    group: dict[str, Any]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, optimizer: Optimizer, group: Group, kinds: tuple[type, ...]) -> "Settings":
        """The values whose type is one of `kinds`."""
        return cls(
            *(
                {
                    k: v
                    for k, v in values.items()
                    if type(v) in kinds and k[0] != "_" and k not in _SWITCHED_OFF
                }
                for values in (group, vars(optimizer))
            )
        )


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
        # An integer that is not among the defaults is a step counter, which must start afresh with the state.
        settings = {k: v for k, v in _copied(group).items() if k in optimizer.defaults or type(v) is not int}
        settings.pop("param_names", None)
        self.optimizer = _build(optimizer, settings | {"params": [self.weight]})
        self.group.update(settings | changes)
        self._initial = self.settings()
        self._takes_closure = bool(inspect.signature(self.optimizer.step).parameters)

    @property
    def group(self) -> Group:
        return self.optimizer.param_groups[0]

    def step(self, gradient: Tensor) -> Tensor:
        """Take one step, and return the new weight."""

        def backward() -> Any:
            self.weight.grad = gradient.to_sparse() if self._sparse else gradient.clone()
            return torch.ones(())

        backward()
        self.optimizer.step(**{"closure": backward} if self._takes_closure else {})
        return self.weight.detach().clone()

    def settings(self) -> Settings:
        return Settings.of(self.optimizer, self.group, (float,))

    def adopt(self, settings: Settings, **changes: float) -> None:
        self.group.update(settings.group | changes)
        vars(self.optimizer).update(settings.attributes)

    @property
    def rewritten(self) -> set[str]:
        """The settings that stepping has changed, as it does where an optimizer finds its own step size."""
        pairs = zip(self.settings(), self._initial, strict=True)
        return {name for now, initial in pairs for name, _ in now.items() - initial.items()}


class _NoCommunication(TorchDispatchMode):
    """A twin's all-reduce would meet another rank's real one, or wait for ever."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("a copy of an optimizer cannot communicate with other ranks")
        return func(*args, **kwargs or {})


@contextmanager
def isolated() -> Iterator[None]:
    """Keep a twin from the run's random numbers, device, autocast, hooks, compiled code and other ranks."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    torchs = vars(sys.modules[Optimizer.__module__])
    hooks = {name: torchs[name] for name in _GLOBAL_HOOKS}
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        # Replaced and not cleared, since the real step may be iterating over them.
        torchs.update({name: {} for name in hooks})
        with (
            # A device context slows every operation within it.
            nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
            torch.autocast("cpu", enabled=False),
            # Compiling for a twin's shapes would change the kernels that the real weights get.
            torch.compiler.set_stance("force_eager"),
            _NoCommunication() if has_ranks else nullcontext(),
        ):
            yield
    finally:
        torchs.update(hooks)
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


@contextmanager
def silenced() -> Iterator[None]:
    """Like `isolated`, and hide what twins print or warn of.

    Do not use it at every step: each use makes Python forget which warnings it has already shown.
    """
    with isolated(), redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        yield


def is_plain(value: Any) -> bool:
    """Whether a value cannot change, so that a twin may share it with the original."""
    return value is None or isinstance(value, Real | str | Enum | torch.dtype | Rule)


def wrapped_by(optimizer: Optimizer) -> Optimizer | None:
    """The optimizer inside one such as Lookahead."""
    return next((value for value in vars(optimizer).values() if isinstance(value, Optimizer)), None)


def _build(optimizer: Optimizer, group: Group) -> Optimizer:
    """Another optimizer of this class over `group`, with arguments read from the original."""
    kind, inner = type(optimizer), wrapped_by(optimizer)
    defaults = _copied(optimizer.defaults)
    plain, given = _copied(vars(optimizer)) | defaults, vars(optimizer) | optimizer.defaults
    arguments = list(inspect.signature(kind).parameters.values())[1:]
    wanted = [each.name for each in arguments if given.get(each.name, each.default) is not each.default]
    # Lookahead takes the optimizer that it wraps. SAM takes the parameters, and that optimizer's class.
    classes: dict[str, Any] = {
        name: type(inner) for name in wanted if inner is not None and given[name] is inner
    }
    try:
        first: Any = [dict(group)] if inner is None or classes else _build(inner, group)
        # An argument that cannot be shared raises KeyError. Leaving it out might change the decay.
        twin = kind(first, **{name: (plain | classes)[name] for name in wanted})
    except Exception:  # a constructor of the user's own, which takes a model or a config
        twin = kind.__new__(kind)
        # `Optimizer.__init__` on the twin itself would add hooks to its class, which the original may lack.
        vars(twin).update(vars(Optimizer([dict(group)], defaults)))
    for original, copy in ((optimizer, twin), (inner, wrapped_by(twin))):
        if original is not None and copy is not None:
            _copy_attributes(original, copy)
    return twin


def _copy_attributes(original: Optimizer, twin: Optimizer) -> None:
    twin.defaults.update(_copied(original.defaults))
    for name, value in _copied(vars(original)).items():
        is_progress = name.startswith("_") or type(value) is int
        if name not in vars(twin) or not is_progress:
            vars(twin)[name] = value


def _copied(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings among `values` that a twin can have, copied so that it cannot change the original's."""
    copies: dict[str, Any] = {}
    for name, value in values.items():
        if name in _SWITCHED_OFF:
            copies[name] = False
        elif name in _NOT_SETTINGS:
            continue
        elif isinstance(value, Tensor) and value.ndim == 0:  # a tensor of integers is a step counter
            copies[name] = value.item() if value.is_floating_point() else torch.zeros((), dtype=value.dtype)
        elif isinstance(value, list | tuple) and all(map(is_plain, value)):
            copies[name] = value[:]
        elif type(value) is dict and all(type(key) is str and is_plain(each) for key, each in value.items()):
            copies[name] = dict(value)
        elif is_plain(value):
            copies[name] = value
    return copies
