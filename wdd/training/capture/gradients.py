"""The fixed memory that every graph writes its gradients to. It is flat, so one all-reduce sums it."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from wdd.errors import require

# Fused optimizers use wide loads only on tensors that start at a multiple of this many values.
_ALIGNMENT = 8


class GradientMemory:
    """A view for each parameter, in the parameter's own layout, as fused optimizers require.

    Attributes:
        blocks: The memory itself: one flat tensor for each dtype.
    """

    def __init__(self, params: Iterable[Tensor]) -> None:
        by_dtype = defaultdict(list)
        for param in params:
            by_dtype[param.dtype].append(param)
        self.blocks: list[Tensor] = []
        self.views: dict[Tensor, Tensor] = {}
        for alike in by_dtype.values():
            *starts, size = accumulate((p.numel() + -p.numel() % _ALIGNMENT for p in alike), initial=0)
            self.blocks.append(alike[0].new_zeros(size))
            for param, start in zip(alike, starts, strict=True):
                strides = torch.empty_like(param, device="meta").stride()
                self.views[param] = self.blocks[-1].as_strided(param.shape, strides, start)

    def clear(self) -> None:
        for block in self.blocks:
            block.zero_()

    def take_in_eager_gradients(self) -> None:
        for param, view in self.views.items():
            # Another rank may have one, and the ranks' weights would drift apart. torch's DDP refuses too.
            require(
                param.grad is not None or not param.requires_grad,
                "a parameter has no gradient on this rank: give --trainer.strategy "
                "ddp_find_unused_parameters_true",
            )
            if param.grad is not None and param.grad is not view:
                param.grad = view.copy_(param.grad)

    def sum_over_ranks(self) -> None:
        for block in self.blocks:
            dist.all_reduce(block)
