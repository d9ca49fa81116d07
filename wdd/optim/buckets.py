"""A group's parameters, sorted into lists that one kernel call can update."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor

States = dict[Tensor, dict[str, Any]]
# Parameters, their gradients, and each kind of their state, in the same order.
Columns = list[list[Tensor]]

_CACHED_ELEMENTS = 2**18  # for each thread


@dataclass
class Bucket:
    """Parameters of one group that have a gradient, and share a device, a type and the decay still owed.

    Attributes:
        owed: Decay from earlier steps that was too small to apply (see `shrink.settle`).
        anchors: The initial weights θ₀ that decay pulls toward. It is empty where decay pulls toward 0.
        share: The share of the weights that this step removes: a number, or a tensor on the device.
        l2: The λ that joins the gradient in this step.
        square_sums: Σv for each parameter after this step, if a rule has asked for mean(v̂).
    """

    owed: Any
    params: list[Tensor] = field(default_factory=list)
    grads: list[Tensor] = field(default_factory=list)
    states: list[dict[str, Any]] = field(default_factory=list)
    anchors: list[Tensor] = field(default_factory=list)
    share: Any = 0.0
    l2: float = 0.0
    square_sums: list[float] | None = None

    @property
    def shrinks(self) -> bool:
        return isinstance(self.share, Tensor) or self.share != 0

    def column(self, key: str) -> list[Tensor]:
        return local([state[key] for state in self.states])


def bucketed(params: list[Tensor], states: States) -> list[Bucket]:
    buckets: dict[tuple[Any, ...], Bucket] = {}
    for param in params:
        grad = param.grad
        if grad is None:
            continue
        state = states[param]
        owed = state.get("owed", 0.0)
        key = (param.device, param.dtype, type(param), owed)
        bucket = buckets.get(key) or buckets.setdefault(key, Bucket(owed))
        bucket.params.append(param)
        bucket.grads.append(grad)
        bucket.states.append(state)
    return list(buckets.values())


def local(tensors: list[Any]) -> list[Tensor]:
    """This rank's part of each tensor, where they are sharded (DTensors, as under FSDP2)."""
    return [tensor.to_local() for tensor in tensors] if is_sharded(tensors[0]) else tensors


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def as_real(tensors: list[Tensor]) -> list[Tensor]:
    return [torch.view_as_real(t.resolve_conj()) for t in tensors] if tensors[0].is_complex() else tensors


def cache_sized(columns: Columns, *, split: bool) -> Iterator[tuple[slice, Columns]]:
    """Aligned columns in pieces that a CPU's cache still holds when a second kernel reads them.

    Each piece comes with the positions of its parameters. A GPU gets a single piece. `split` also cuts up
    a large tensor, which pays where a temporary of its size would be made.
    """
    params, limit = columns[0], _CACHED_ELEMENTS * torch.get_num_threads()
    start = elements = 0
    for at, param in enumerate(params if params[0].is_cpu else []):
        size = param.numel()
        if at > start and elements + size > limit:
            yield slice(start, at), [column[start:at] for column in columns]
            start, elements = at, 0
        if split and size > limit and param.is_contiguous():
            for chunks in zip(*(column[at].view(-1).split(limit) for column in columns), strict=True):
                yield slice(at, at + 1), [[chunk] for chunk in chunks]
            start = at + 1
        else:
            elements += size
    if start < len(params):
        yield slice(start, None), [column[start:] for column in columns]


@contextmanager
def aligned(bucket: Bucket, keys: tuple[str, ...]) -> Iterator[Columns]:
    """Yield the parameters, gradients and the states under `keys`: dense, real and in matching layouts.

    torch's fused kernels walk raw memory, so every tensor must be laid out as its parameter is.
    """
    params, grads = list(bucket.params), list(bucket.grads)
    columns = [bucket.column(key) for key in keys]
    copies = []
    all_contiguous = all(map(Tensor.is_contiguous, chain(params, grads, *columns)))
    for index, param in enumerate([] if all_contiguous else params):
        strides, is_contiguous = param.stride(), param.is_contiguous()
        if not (is_contiguous or _is_dense(param)):
            params[index] = param.clone()
            copies.append((param, params[index]))
            strides = params[index].stride()
        if grads[index].stride() != strides:
            grads[index] = torch.empty_like(params[index]).copy_(grads[index])
        for key, column in zip(keys, columns, strict=False):
            if column[index].stride() != strides:
                column[index] = bucket.states[index][key] = torch.empty_like(params[index]).copy_(
                    column[index]
                )
        if not is_contiguous and param.is_cpu and param.ndim == 4:
            # The CPU kernel makes a needless copy unless it sees channels-last tensors in memory order.
            for column in (params, grads, *columns):
                column[index] = column[index].permute(0, 2, 3, 1)
    yield [as_real(column) for column in (params, grads, *columns)]
    for param, updated in copies:
        param.copy_(updated)


def _is_dense(tensor: Tensor) -> bool:
    if tensor.is_contiguous(memory_format=torch.channels_last):
        return True
    return torch.empty_like(tensor, device="meta").stride() == tensor.stride()
