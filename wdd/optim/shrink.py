"""Applying decay, for every rule and optimizer: θ ← θ − d·m·(θ − θ₀).

A rule gives d, the share of the weights to remove. `settle` holds back a d that is too small for the weights'
type, `centred` makes decay pull toward the initial weights θ₀, and `shrink` multiplies the weights, with the
mask m of cautious decay.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from wdd.optim.buckets import Bucket, as_real


def shrink(weights: list[Tensor], share: Any, directions: list[Tensor] | None = None) -> None:
    """θ ← θ − share·m·θ. `share` is a number, or a tensor on the device.

    m is 1, unless `directions` gives tensors with the signs of the update u. Then m is 1 where u·θ ≥ 0 and
    0 elsewhere, and those tensors are overwritten.
    """
    if directions is None:
        # torch's quick path, on a CPU and on CUDA, needs the factor as a tensor of the weights' type.
        torch._foreach_mul_(weights, torch.as_tensor(1 - share, dtype=weights[0].dtype))
        return
    weights, masks = as_real(weights), as_real(directions)
    if weights[0].dtype == torch.float16:  # the product of two small values would round to 0
        torch._foreach_sign_(masks)
    torch._foreach_mul_(masks, weights)
    _mark_non_negative(masks)
    if isinstance(share, Tensor):
        torch._foreach_mul_(masks, share.to(masks[0].dtype))
        share = 1.0
    torch._foreach_addcmul_(weights, masks, weights, value=-share)


def _mark_non_negative(tensors: list[Tensor]) -> None:
    if tensors[0].is_cpu:
        for tensor in tensors:
            tensor.ge_(0)
    else:  # torch compares one tensor for each kernel launch, but does these for a whole list
        torch._foreach_sign_(tensors)
        torch._foreach_add_(tensors, 1)
        torch._foreach_clamp_max_(tensors, 1)


def as_weight_decay(share: Any, lr: float) -> float | None:
    """The `weight_decay` at which AdamW's own kernel removes `share`, which saves a pass over the weights.

    The kernel removes lr·weight_decay, so there is none at lr = 0, or for a share that is on the device.
    """
    if isinstance(share, Tensor) or (share and lr < 1e-20):
        return None
    return share / lr if share else 0.0


@contextmanager
def centred(bucket: Bucket) -> Iterator[None]:
    """Inside this block the weights hold θ − θ₀, so that ordinary decay pulls them toward θ₀.

    Near θ₀, a shrink of θ − θ₀ is far below θ's last digit. So what rounding drops when θ₀ is added back is
    kept in the state, as `lost`, and is put back the next time (Kahan summation).
    """
    if not (bucket.anchors and (bucket.shrinks or bucket.l2)):
        yield
        return
    weights, anchors, lost = bucket.params, bucket.anchors, bucket.column("lost")
    torch._foreach_sub_(weights, anchors)
    torch._foreach_add_(weights, lost)
    try:
        yield
    finally:
        torch._foreach_copy_(lost, weights)
        torch._foreach_add_(weights, anchors)
        torch._foreach_sub_(lost, torch._foreach_sub(weights, anchors))


def with_l2(bucket: Bucket, weight_decay: float) -> list[Tensor]:
    """New tensors of g + λ·(θ − θ₀)."""
    offsets = torch._foreach_sub(bucket.params, bucket.anchors) if bucket.anchors else bucket.params
    grads = [grad.to_dense() for grad in bucket.grads]
    return list(torch._foreach_add(grads, offsets, alpha=weight_decay))


def settle(owed: Any, share: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """Add this step's d, `share`, to the decay still `owed`. Returns what to apply now, and what is left.

    A d too small for `dtype` is saved up. The smallest shrink that rounds well is applied once half of it is
    due, which leaves a negative amount owed, so the error swings about zero.

    There are no branches, so that the arguments can be floats or device tensors.

    >>> settle(0.0, 1e-8, torch.float32)
    (0.0, 1e-08)
    """
    spacing, smallest = resolution(dtype)
    due = owed + share - owed * share
    representable = (due + spacing / 2) // spacing * spacing
    representable = representable - (representable >= 1) * spacing
    paid = (due >= smallest) * representable + ((due >= smallest / 2) & (due < smallest)) * smallest
    return paid, (due - paid) / (1 - paid)


@cache
def resolution(dtype: torch.dtype) -> tuple[float, float]:
    """The spacing of the factors just under 1, and the smallest shrink worth applying.

    A shrink of n·eps moves a weight by n to 2n units in the last place, so rounding distorts it by at most
    1/2n. The 16-bit types use a smaller n, because 64·eps would be a large part of the weight.
    """
    limits = torch.finfo(dtype)
    return limits.eps / 2, limits.eps * (64 if limits.bits > 16 else 4)
