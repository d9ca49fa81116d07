"""Adam with any decay rule."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from wdd.decay.rules import Rule, as_rule
from wdd.errors import require
from wdd.optim.base import called_from
from wdd.optim.buckets import Bucket, Columns, is_sharded
from wdd.optim.fused import Extras, FusedOptimizer
from wdd.optim.options import Group, decay_options, require_range
from wdd.optim.second_moment import keep_square_sums, next_second_moment
from wdd.optim.state_hooks import with_load_hooks


class Adam(FusedOptimizer):
    """Adam: θ ← θ − d·θ − lr·m̂/(√v̂ + ε).

    With `decay="decoupled"` it is `torch.optim.AdamW`, and with `decay="l2"` it is `torch.optim.Adam`.
    d is the share of each weight that a step removes, and the rule that `decay` names gives it.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.grad = torch.zeros(1)
    >>> Adam([weight], lr=1e-3, weight_decay=0.25, decay="absolute").step()
    >>> weight.item()
    0.75

    Args:
        params: Parameters, or groups of them.
        lr: The learning rate.
        betas: The decay rates of the first and second moments.
        eps: ε, which is added to the denominator.
        weight_decay: λ, the strength of the decay.
        amsgrad: Use the largest second moment so far.
        decay: l2, decoupled, fixed, absolute, independent, corrected, scheduled, or a `wdd.Rule`.
        peak_lr: α, the highest lr of the run. By default it is what a scheduler records, or else `lr`.
        total_steps: The length of the run, for a rule that reads `Step.progress`.
        cautious_decay: Decay a weight only at steps where the update also moves it toward zero, or init.
        decay_toward: Where decay pulls the weights: zero, or init for their values at the first step.
        maximize: Go up the gradient.
        fused: Taken as AdamW takes it, with no effect: the kernels are always fused.
        foreach: Taken as AdamW takes it, with no effect.
        capturable: Taken as AdamW takes it, with no effect.
        differentiable: Must be false.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        decay: str | Rule = "decoupled",
        peak_lr: float | None = None,
        total_steps: int | None = None,
        cautious_decay: bool = False,
        decay_toward: Literal["zero", "init"] = "zero",
        maximize: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults: Group = {"lr": lr, "betas": betas, "eps": eps, "amsgrad": amsgrad, "maximize": maximize}
        defaults |= decay_options(weight_decay, decay, peak_lr, total_steps, cautious_decay, decay_toward)
        super().__init__(params, defaults, differentiable)

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        require_range("eps", group["eps"])
        require(len(group["betas"]) == 2, f"betas must be two numbers, not {group['betas']!r}")
        for beta in group["betas"]:
            require_range("betas", beta, below=1)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        rule = as_rule(param_group["decay"])
        require(
            not (rule.needs_second_moment and _holds_a_shard(param_group["params"])),
            f"decay {rule.name} needs the mean of v over all the weights, and under ZeRO or FSDP each rank "
            "has only a part: use DDP, or another rule",
        )

    @with_load_hooks
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for param, state in self.state.items():
            if "step" in state:  # torch leaves it where it was saved; the kernel wants it by the parameter
                state["step"] = state["step"].to(param.device, torch.float32)

    def _create_state(self, group: Group, bucket: Bucket) -> None:
        super()._create_state(group, bucket)
        for param, state in zip(bucket.params, bucket.states, strict=True):
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)

    def _next_second_moment(self, buckets: list[list[Bucket]]) -> Any:
        needed = any(as_rule(group["decay"]).needs_second_moment for group in self.param_groups)
        return next_second_moment(self.param_groups, buckets) if needed and any(buckets) else None

    def _decay_and_update(self, group: Group, bucket: Bucket, overflow: Tensor | None) -> None:
        keep_square_sums(bucket)
        steps = bucket.column("step")
        torch._foreach_add_(steps, 1)
        super()._decay_and_update(group, bucket, overflow)
        if overflow is not None:
            torch._foreach_sub_(steps, [overflow] * len(steps))

    def _state_keys(self, group: Group) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg", "exp_avg_sq")

    def _directions(self, group: Group, columns: Columns) -> list[Tensor]:
        _, grads, means, *_ = columns
        return list(torch._foreach_lerp(means, grads, 1 - float(group["betas"][0])))

    def _update(self, group: Group, columns: Columns, states: list[dict[str, Any]], extras: Extras) -> None:
        params, grads, means, squares, *largest = columns
        kernel = torch._fused_adam_ if extras.l2 else torch._fused_adamw_
        kernel(
            params,
            grads,
            means,
            squares,
            largest[0] if largest else [],
            [state["step"] for state in states],
            lr=float(group["lr"]),
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            weight_decay=extras.weight_decay or extras.l2,
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=False,
            found_inf=extras.overflow,
        )


def _holds_a_shard(params: list[Tensor]) -> bool:
    under_fsdp = any(is_sharded(param) or hasattr(param, "_fsdp_flattened") for param in params)
    return under_fsdp or called_from("torch.distributed.optim.zero_redundancy_optimizer")
