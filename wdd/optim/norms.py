"""Sums over many tensors at once, accurate and quick on every device, with no wait for the device."""

import torch
from torch import Tensor


def sums_of_squares(tensors: list[Tensor]) -> Tensor:
    """‖t‖² for each of some dense real tensors of one device and type."""
    if not tensors[0].is_cpu:
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=_wide(tensors[0]))).square()
    # The CPU's norm kernel adds in one long chain, which is slow and loses digits; dot does neither.
    flats = (_flat(tensor) for tensor in tensors)
    return torch.stack([torch.dot(flat, flat) for flat in flats])


def sums(tensors: list[Tensor]) -> Tensor:
    """The sum of each of some non-negative tensors of one device and type."""
    dtype = _wide(tensors[0])
    if not tensors[0].is_cpu:
        return torch.stack(torch._foreach_norm(tensors, 1, dtype=dtype))
    return torch.stack([tensor.sum(dtype=dtype) for tensor in tensors])


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _flat(tensor: Tensor) -> Tensor:
    if tensor.itemsize < 4:
        tensor = tensor.float()
    if tensor.ndim == 1:
        return tensor
    if tensor.is_contiguous(memory_format=torch.channels_last):
        tensor = tensor.permute(0, 2, 3, 1)
    return tensor.reshape(-1)
