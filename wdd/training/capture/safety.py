"""Which networks may be captured.

A graph repeats the kernels of one call and none of its Python. No trial can show that a network's Python will
do the same at every later call, so by default only code that is known to is captured.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.optim import Optimizer

from wdd.training.capture.network_state import global_hooks, has_gradient_hooks, hooks_of

_KNOWN_CODE = (
    *("torch.nn.", "torch._C.", "torch.optim.", "torchvision.models.", "torchvision.ops."),
    *("lightning.", "wdd."),
)
_REMEDY = "; --model.cuda_graph true captures it all the same"


def obstacle(network: nn.Module, *, asked: bool) -> str | None:
    """Why the network is not to be captured, if so. `asked` is `--model.cuda_graph true`."""
    if any(isinstance(module, nn.SyncBatchNorm) for module in network.modules()):
        return "SyncBatchNorm talks to the other ranks inside the step"
    if any(map(has_gradient_hooks, network.parameters())):
        return "a parameter has gradient hooks"
    if asked:
        return None
    if any(global_hooks()) or any(hooks for module in network.modules() for hooks in hooks_of(module)):
        return f"the network has hooks, which a graph would not call{_REMEDY}"
    return doubt_about(part for module in network.modules() for part in code_in(module))


def doubt_about(parts: Iterable[Any]) -> str | None:
    """A message that names the first object or function whose code is not known, if there is one."""
    for part in parts:
        if not is_known(part):
            name = getattr(part, "__name__", type(part).__name__)
            return f"{name} might act differently from call to call{_REMEDY}"
    return None


def is_known(part: Any) -> bool:
    if isinstance(part, nn.Module):  # weight norm gives a layer a subclass of torch's making
        part = type_before_parametrizations(part)
    return (getattr(part, "__module__", None) or "").startswith(_KNOWN_CODE)


def code_in(owner: Any) -> Iterator[Any]:
    """An object, the functions among its attributes, and the optimizers that it wraps."""
    yield owner
    for attribute in vars(owner).values():
        for value in attribute if isinstance(attribute, list | tuple) else [attribute]:
            if isinstance(value, Optimizer):
                yield from code_in(value)
            elif callable(value):
                yield value.func if isinstance(value, partial) else value
