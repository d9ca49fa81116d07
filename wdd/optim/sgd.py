"""SGD with any decay rule."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from wdd.decay.rules import Rule
from wdd.errors import require
from wdd.optim.buckets import Bucket, Columns, cache_sized
from wdd.optim.fused import Extras, FusedOptimizer
from wdd.optim.options import Group, decay_options, require_no_second_moment, require_range

_SMALL_ELEMENTS = 2**14


class SGD(FusedOptimizer):
    """SGD with momentum: b ← μ·b + g, then θ ← θ − d·θ − lr·b.

    d is the share of each weight that a step removes, and the rule that `decay` names gives it.
    With `decay="l2"` it is `torch.optim.SGD`. Momentum then amplifies λ by 1/(1 − μ), so the other rules
    need a λ that much larger for the same steady shrink.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.grad = torch.zeros(1)
    >>> SGD([weight], lr=0.5, weight_decay=0.5, decay="decoupled").step()
    >>> weight.item()
    0.75

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        momentum: μ, the share of b that a step keeps.
        weight_decay: λ, the strength of the decay.
        nesterov: Use Nesterov momentum.
        decay: l2, decoupled, fixed, absolute, independent, corrected, or a `wdd.Rule`.
        peak_lr: α, the highest lr of the run. By default it is what a scheduler records, or else `lr`.
        total_steps: The length of the run, for a rule that reads `Step.progress`.
        cautious_decay: Decay a weight only at steps where the update also moves it toward zero, or init.
        decay_toward: Where decay pulls the weights: zero, or init for their values at the first step.
        maximize: Go up the gradient.
        fused: Taken as torch's SGD takes it, with no effect: the kernels are always fused.
        foreach: Taken as torch's SGD takes it, with no effect.
        differentiable: Must be false.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        decay: str | Rule = "l2",
        peak_lr: float | None = None,
        total_steps: int | None = None,
        cautious_decay: bool = False,
        decay_toward: Literal["zero", "init"] = "zero",
        maximize: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
        differentiable: bool = False,
    ) -> None:
        defaults: Group = {"lr": lr, "momentum": momentum, "nesterov": nesterov, "maximize": maximize}
        defaults |= decay_options(weight_decay, decay, peak_lr, total_steps, cautious_decay, decay_toward)
        super().__init__(params, defaults, differentiable)

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        require_range("momentum", group["momentum"], below=1)
        require(group["momentum"] or not group["nesterov"], "nesterov needs a momentum above 0")
        require(not group.get("dampening"), "dampening needs torch's SGD: put wdd.Decayed around it")
        require_no_second_moment(group)

    def _state_keys(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def _directions(self, group: Group, columns: Columns) -> list[Tensor]:
        grads, momentum = columns[1], float(group["momentum"])
        if not momentum:
            return [grad.clone() for grad in grads]
        buffers = torch._foreach_add(grads, columns[2], alpha=momentum)
        return list(torch._foreach_add(grads, buffers, alpha=momentum) if group["nesterov"] else buffers)

    def _kernel_decays(self, group: Group, bucket: Bucket) -> bool:
        return not (group["nesterov"] or (group["momentum"] and _is_small(bucket)))

    def _update(self, group: Group, columns: Columns, states: list[dict[str, Any]], extras: Extras) -> None:
        lr, momentum, nesterov = float(group["lr"]), float(group["momentum"]), group["nesterov"]
        descend = partial(_descend, overflow=extras.overflow)
        if not (extras.weight_decay and momentum):
            buffers = columns[2] if momentum else []
            descend(columns[0], columns[1], lr, extras.weight_decay or extras.l2, buffers, momentum, nesterov)
            return
        # Given a momentum, the kernel would put the decay into it. So it is called twice without one: for
        # b ← μ·b + g, and then for θ ← θ − lr·(b + weight_decay·θ). That writes no more memory than one call.
        for _, (params, grads, buffers) in cache_sized(columns, split=False):
            descend(buffers, grads, -1.0, momentum - 1)
            descend(params, buffers, lr, extras.weight_decay)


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
    overflow: Tensor | None = None,
) -> None:
    if params[0].is_cpu and params[0].itemsize < 4:
        # In torch 2.9 the CPU kernel silently gets 16-bit tensors wrong, so it is given float32 copies.
        for at, param in enumerate(params):
            narrow = [param, *(buffers or [])[at : at + 1]]
            wide = [tensor.float() for tensor in narrow]
            _descend(wide[:1], [grads[at].float()], lr, l2, wide[1:], momentum, nesterov, overflow)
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
        found_inf=overflow,
    )
