"""A small, evenly spread part of a group's weights, which is cheap to copy."""

import heapq
import math

from torch import Tensor

from wdd.monitor.shards import local_offset, local_part
from wdd.optim.options import Group


class Sample:
    """Every nth row and column of a group's largest trained tensors, however they are sharded.

    Args:
        group: The parameter group.
        tensors: The most tensors to take from.
        elements: About the most elements to take.
    """

    def __init__(self, group: Group, tensors: int, elements: int) -> None:
        self.params = largest_trained(group, tensors)
        thinning = max(1, sum(param.numel() for param in self.params) / elements)
        self._indices = [_lattice(param, thinning) for param in self.params]

    def views(self) -> list[Tensor]:
        """The sampled elements that this rank holds of each tensor."""
        pairs = zip(self.params, self._indices, strict=True)
        return [local_part(param).detach()[index] for param, index in pairs]


def largest_trained(group: Group, count: int) -> list[Tensor]:
    trained = (param for param in dict.fromkeys(group["params"]) if param.requires_grad)
    return heapq.nlargest(count, trained, key=Tensor.numel)


def _lattice(param: Tensor, thinning: float) -> tuple[slice, ...]:
    """The index into this rank's part that takes about one in `thinning` elements of the whole tensor."""
    if param.ndim < 2:
        strides = [math.ceil(thinning)] * param.ndim
    else:
        rows = max(
            1, min(param.shape[0], math.ceil(max(math.sqrt(thinning), thinning / max(1, param.shape[1]))))
        )
        strides = [rows, math.ceil(thinning / rows)]
    offsets = local_offset(param)
    return tuple(
        slice(-offset % stride, None, stride) for offset, stride in zip(offsets, strides, strict=False)
    )
