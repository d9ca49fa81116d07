"""Adam with any decay rule."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from wdd.decay.rules import Rule
from wdd.errors import require
from wdd.optim.base import Bucket, DecayOptimizer, Group, fold_or_apply, require_range
from wdd.optim.layouts import aligned
from wdd.optim.second_moment import keep_square_sums, next_second_moment


class Adam(DecayOptimizer):
    """Adam: θ ← θ − d·θ − lr·m̂/(√v̂ + ε).

    With `decay="decoupled"` it is `torch.optim.AdamW`, and with `decay="l2"` it is `torch.optim.Adam`.
    Composer's and Loshchilov and Hutter's λ is that of `independent`, which is lr times torch's.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.grad = torch.zeros(1)
    >>> Adam([weight], lr=1e-3, weight_decay=0.25, decay="absolute").step()
    >>> weight.item()
    0.75

    Args:
        params: Parameters, or groups of them.
        lr: The peak learning rate, α.
        betas: The decay rates of the first and second moments.
        eps: ε.
        weight_decay: λ.
        decay: l2, decoupled, fixed, absolute, independent, corrected, scheduled, or a `wdd.Rule`.
        amsgrad: Use the largest second moment so far.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decay: str | Rule = "decoupled",
        amsgrad: bool = False,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, decay=decay, amsgrad=amsgrad)  # noqa: C408
        super().__init__(params, defaults)

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        require_range("eps", group["eps"])
        require(len(group["betas"]) == 2, f"betas must be two numbers, not {group['betas']!r}")
        for beta in group["betas"]:
            require_range("betas", beta, below=1)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for param, state in self.state.items():
            if "step" in state:  # torch leaves it where it was saved; the kernel wants it by the parameter
                state["step"] = state["step"].to(param.device, torch.float32)

    def _prepare(self, group: Group, bucket: Bucket) -> None:
        for param, state in zip(bucket.params, bucket.states, strict=True):
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
                state.update({key: torch.zeros_like(param) for key in _moment_keys(group)})

    def _next_second_moment(self, buckets: list[list[Bucket]]) -> Any:
        return next_second_moment(self.param_groups, buckets)

    def _update(self, group: Group, bucket: Bucket, lr: float, shrink: Any, l2: float) -> None:
        factor = fold_or_apply(bucket, shrink, lr)
        keep_square_sums(bucket)
        steps = bucket.column("step")
        torch._foreach_add_(steps, 1)
        kernel = torch._fused_adam_ if l2 else torch._fused_adamw_
        with aligned(bucket, _moment_keys(group)) as (params, grads, means, squares, *largest):
            kernel(
                params,
                grads,
                means,
                squares,
                largest[0] if largest else [],
                steps,
                lr=lr,
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                weight_decay=factor or l2,
                eps=group["eps"],
                amsgrad=group["amsgrad"],
                maximize=False,
            )


def _moment_keys(group: Group) -> tuple[str, ...]:
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if group["amsgrad"] else ("exp_avg", "exp_avg_sq")
