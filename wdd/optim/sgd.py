"""SGD with any decay rule."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from wdd.decay.rules import Rule, as_rule
from wdd.errors import require
from wdd.optim.base import Bucket, DecayOptimizer, Group, require_range
from wdd.optim.layouts import aligned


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
        momentum = float(group["momentum"])
        if shrink:
            torch._foreach_mul_(bucket.params, 1 - shrink)
        with aligned(bucket, ("momentum_buffer",) if momentum else ()) as (params, grads, *buffers):
            torch._fused_sgd_(
                params,
                grads,
                buffers[0] if buffers else [],
                weight_decay=l2,
                momentum=momentum,
                lr=lr,
                dampening=0.0,
                nesterov=group["nesterov"],
                maximize=False,
                is_first_step=False,
            )
