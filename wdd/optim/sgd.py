"""SGD with any decay rule."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from wdd.decay.rules import Rule, as_rule
from wdd.errors import require
from wdd.optim.base import Bucket, DecayOptimizer, Group, fold_or_apply, require_range
from wdd.optim.layouts import aligned

_CACHED_ELEMENTS = 2**19
_SMALL_ELEMENTS = 2**14


class SGD(DecayOptimizer):
    """SGD with momentum: b ← μ·b + g, then θ ← θ − d·θ − lr·b.

    With `decay="l2"` it is `torch.optim.SGD`. Momentum then amplifies λ by 1/(1 − μ), so the other rules
    need a λ that much larger for the same steady shrink.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.grad = torch.zeros(1)
    >>> SGD([weight], lr=0.5, weight_decay=0.5, decay="decoupled").step()
    >>> weight.item()
    0.75

    Args:
        params: Parameters, or groups of them.
        lr: The peak learning rate, α.
        momentum: μ.
        weight_decay: λ.
        decay: l2, decoupled, fixed, absolute, independent, corrected, or a `wdd.Rule`.
        nesterov: Use Nesterov momentum.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        decay: str | Rule = "l2",
        nesterov: bool = False,
    ) -> None:
        defaults = dict(lr=lr, momentum=momentum, weight_decay=weight_decay, decay=decay, nesterov=nesterov)  # noqa: C408
        super().__init__(params, defaults)

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        require_range("momentum", group["momentum"], below=1)
        require(group["momentum"] or not group["nesterov"], "nesterov needs a momentum above 0")
        rule = as_rule(group["decay"])
        require(not rule.needs_second_moment, f"decay {rule.name} needs Adam's second moment: use wdd.Adam")

    def _prepare(self, group: Group, bucket: Bucket) -> None:
        for param, state in zip(bucket.params, bucket.states, strict=True):
            if group["momentum"] and state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(param)

    def _update(self, group: Group, bucket: Bucket, lr: float, shrink: Any, l2: float) -> None:
        momentum, nesterov = float(group["momentum"]), group["nesterov"]
        shrinks_first = nesterov or (shrink and momentum and _is_small(bucket))
        factor = fold_or_apply(bucket, shrink, 0.0 if shrinks_first else lr)
        with aligned(bucket, ("momentum_buffer",) if momentum else ()) as (params, grads, *state):
            buffers = state[0] if state else []
            if not (factor and momentum):
                _descend(params, grads, lr, factor or l2, buffers, momentum, nesterov)
                return
            # The kernel would put the decay into the momentum. So it makes b ← μ·b + g first, and then
            # θ ← θ − lr·(b + factor·θ), which writes no more memory than one call does.
            for run in _cache_sized(params):
                _descend(buffers[run], grads[run], -1.0, momentum - 1)
                _descend(params[run], buffers[run], lr, factor)


def _is_small(bucket: Bucket) -> bool:
    """A fused call wakes the CPU's threads for each tensor, which costs more than shrinking a small one."""
    params = bucket.params
    return params[0].is_cpu and sum(map(Tensor.numel, params)) < _SMALL_ELEMENTS * len(params)


def _descend(
    params: list[Tensor],
    grads: list[Tensor],
    lr: float,
    l2: float,
    buffers: list[Tensor] | None = None,
    momentum: float = 0.0,
    nesterov: bool = False,
) -> None:
    if params[0].is_cpu and params[0].itemsize < 4:
        # In torch 2.9 the CPU kernel silently gets 16-bit tensors wrong, so it is given float32 copies.
        for at, param in enumerate(params):
            narrow = [param, *(buffers or [])[at : at + 1]]
            wide = [tensor.float() for tensor in narrow]
            _descend(wide[:1], [grads[at].float()], lr, l2, wide[1:], momentum, nesterov)
            torch._foreach_copy_(narrow, wide)
        return
    torch._fused_sgd_(
        params,
        grads,
        buffers or [],
        weight_decay=l2,
        momentum=momentum,
        lr=lr,
        dampening=0.0,
        nesterov=nesterov,
        maximize=False,
        is_first_step=False,
    )


def _cache_sized(tensors: list[Tensor]) -> Iterator[slice]:
    """Runs of tensors that a CPU's cache still holds when a second kernel reads them."""
    start = elements = 0
    for stop, tensor in enumerate(tensors if tensors[0].is_cpu else [], start=1):
        elements += tensor.numel()
        if elements >= _CACHED_ELEMENTS and stop < len(tensors):
            yield slice(start, stop)
            start, elements = stop, 0
    yield slice(start, None)
