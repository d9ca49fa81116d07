"""The mean of Adam's bias-corrected second moment v̂, which the `scheduled` rule divides by.

The rule needs it as it will be after the step has updated v. One fused kernel updates v and the weights
together, so the mean is worked out ahead, from v and the gradients.
"""

import math
from typing import Any

import torch
from torch import Tensor

from wdd.decay.rules import as_rule
from wdd.optim.buckets import Bucket, as_real
from wdd.optim.norms import sums, sums_of_squares
from wdd.optim.options import Group
from wdd.optim.shrink import with_l2


def next_second_moment(groups: list[Group], buckets: list[list[Bucket]]) -> Any:
    """The mean over every element that has a gradient. On CUDA it is a tensor, so that nothing waits."""
    totals = [_total(group, bucket) for group, its in zip(groups, buckets, strict=True) for bucket in its]
    elements = sum(param.numel() for its in buckets for bucket in its for param in bucket.params)
    if totals[0].is_cuda:
        return torch.stack([total.to(totals[0].device, torch.float64) for total in totals]).sum() / elements
    return sum(total.item() for total in totals) / elements


def keep_square_sums(bucket: Bucket) -> None:
    """Store each parameter's new Σv for the next step. If this step did not work it out, drop the old one."""
    if bucket.square_sums:
        for state, total in zip(bucket.states, bucket.square_sums, strict=True):
            state["square_sum"] = total
    else:
        for state in bucket.states:
            state.pop("square_sum", None)


def _total(group: Group, bucket: Bucket) -> Tensor:
    beta = float(group["betas"][1])
    grads = bucket.grads
    if as_rule(group["decay"]).in_gradient:
        grads = with_l2(bucket, float(group["weight_decay"]))
    grads, squares = as_real(grads), as_real(bucket.column("exp_avg_sq"))
    if group["amsgrad"]:
        updated = torch._foreach_mul(squares, beta)
        torch._foreach_addcmul_(updated, grads, grads, value=1 - beta)
        torch._foreach_maximum_(updated, as_real(bucket.column("max_exp_avg_sq")))
        totals = sums(list(updated))
    elif squares[0].is_cpu:
        # Σv follows the same recurrence as v, so carrying it saves a pass over v.
        known: list[Any] = [state.get("square_sum") for state in bucket.states]
        before = sums(squares).tolist() if None in known else known
        pairs = zip(before, sums_of_squares(grads).tolist(), strict=True)
        bucket.square_sums = [beta * old + (1 - beta) * new for old, new in pairs]
        totals = torch.tensor(bucket.square_sums, dtype=torch.float64)
    else:
        totals = torch.lerp(sums(squares), sums_of_squares(grads), 1 - beta)
    # 1 − β^t, without the cancellation that float32 would suffer at small t.
    log_beta = math.log(beta) if beta else -math.inf
    corrections = torch.expm1((torch.stack(bucket.column("step")).to(totals.dtype) + 1) * log_beta)
    return -(totals / corrections).sum()
