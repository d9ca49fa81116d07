"""torch's fused kernels walk raw memory, so every tensor must be laid out as its parameter is."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor

from wdd.optim.base import Bucket


@contextmanager
def aligned(bucket: Bucket, keys: tuple[str, ...]) -> Iterator[list[list[Tensor]]]:
    """Yield the parameters, gradients and the states under `keys`: dense, real and in matching layouts."""
    params, grads = list(bucket.params), list(bucket.grads)
    columns = [bucket.column(key) for key in keys]
    copies = []
    all_contiguous = all(map(Tensor.is_contiguous, chain(params, grads, *columns)))
    for index, param in enumerate([] if all_contiguous else params):
        strides, is_contiguous = param.stride(), param.is_contiguous()
        if not (is_contiguous or _is_dense(param)):
            params[index] = param.clone()
            copies.append((param, params[index]))
            strides = params[index].stride()
        if grads[index].stride() != strides:
            grads[index] = torch.empty_like(params[index]).copy_(grads[index])
        for key, column in zip(keys, columns, strict=False):
            if column[index].stride() != strides:
                column[index] = bucket.states[index][key] = torch.empty_like(params[index]).copy_(
                    column[index]
                )
        if not is_contiguous and param.is_cpu and param.ndim == 4:
            # The CPU kernel makes a needless copy unless it sees channels-last tensors in memory order.
            for column in (params, grads, *columns):
                column[index] = column[index].permute(0, 2, 3, 1)
    tensors = [params, grads, *columns]
    if params[0].is_complex():
        tensors = [[torch.view_as_real(tensor.resolve_conj()) for tensor in column] for column in tensors]
    yield tensors
    for param, updated in copies:
        param.copy_(updated)


def _is_dense(tensor: Tensor) -> bool:
    if tensor.is_contiguous(memory_format=torch.channels_last):
        return True
    return torch.empty_like(tensor, device="meta").stride() == tensor.stride()
