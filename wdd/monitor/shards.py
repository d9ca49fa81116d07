"""DTensors, as FSDP2 and tensor parallelism make them: this rank's part, and sums over all parts.

A plain tensor is its own part. `torch.distributed.tensor` is slow to import, so it is imported where used.
"""

from typing import Any

from torch import Tensor

Layout = tuple[Any, tuple[Any, ...]] | None  # a device mesh with a placement for each of its dimensions


def layout_of(tensor: Any) -> Layout:
    return (tensor.device_mesh, tensor.placements) if hasattr(tensor, "placements") else None


def local_part(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if layout_of(tensor) else tensor


def laid_out_like(weight: Tensor, other: Any) -> Tensor:
    """The part of `other` that belongs to this rank's part of `weight`. A gradient may be a partial sum."""
    layout = layout_of(weight)
    return local_part(other.redistribute(*layout) if layout and layout != layout_of(other) else other)


def local_offset(tensor: Tensor) -> tuple[int, ...]:
    """The index, in the whole tensor, at which this rank's part begins."""
    if not (layout := layout_of(tensor)):
        return (0,) * tensor.ndim
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset  # nothing public has it

    return tuple(compute_local_shape_and_global_offset(tensor.shape, *layout)[1])


def sum_over_ranks(sums: Tensor, layout: Any) -> Tensor:
    """Add up each rank's sums over its parts. Parts that are replicas of each other count once."""
    from torch.distributed.tensor import DTensor, Partial

    mesh, placements = layout
    partial = [each if each.is_replicate() else Partial() for each in placements]
    return DTensor.from_local(sums, mesh, partial).full_tensor().to(sums.device)
