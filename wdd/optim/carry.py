"""Decay too small for the weights' type is carried, as one number, until it is large enough to apply."""

from functools import cache
from typing import Any

import torch


@cache
def resolution(dtype: torch.dtype) -> tuple[float, float]:
    """The spacing of the factors just under 1, and the smallest shrink worth applying.

    A shrink of n·eps moves a weight by n to 2n units in the last place, so rounding distorts it by at most
    1/2n. The 16-bit types settle for a smaller n, because 64·eps would be a large part of the weight.
    """
    limits = torch.finfo(dtype)
    return limits.eps / 2, limits.eps * (64 if limits.bits > 16 else 4)


def settle(owed: Any, shrink: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """Add this step's `shrink` to the debt `owed`. Returns what to apply now, and the new debt.

    Half a smallest shrink is paid early, so the debt swings about 0. There are no branches, so that the
    arguments can be floats or device tensors.

    >>> settle(0.0, 1e-8, torch.float32)
    (0.0, 1e-08)
    """
    spacing, smallest = resolution(dtype)
    due = owed + shrink - owed * shrink
    representable = (due + spacing / 2) // spacing * spacing
    representable = representable - (representable >= 1) * spacing
    paid = (due >= smallest) * representable + ((due >= smallest / 2) & (due < smallest)) * smallest
    return paid, (due - paid) / (1 - paid)
