"""Weighted sums of a feature map's positions, the same for every image and channel."""

import inspect
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

_SUM = 0  # a mode of `embedding_bag`


class Mixer:
    """A constant sparse matrix. A call gives `matrix @ stack` for a CPU stack of (positions, channels).

    It runs as `embedding_bag`, torch's kernel for weighted sums of rows, which beats `bmm` on these shapes.
    """

    def __init__(self, matrix: Any) -> None:
        self.matrix = sparse.csr_array(matrix, dtype=np.float64, copy=True)
        # Entries that are 0 but for rounding become 0, which takes no work.
        self.matrix.data[np.abs(self.matrix.data) < 1e-12] = 0
        self.matrix.eliminate_zeros()

    def __call__(self, stack: Tensor) -> Tensor:
        return _Mix.apply(stack, self)

    def position_first(self, stack: Tensor) -> Tensor:
        """The same result with its first two axes swapped, and no copy to swap them."""
        rows = stack.reshape(1, -1, stack.shape[2])
        return _swapping(self, len(stack))(rows).view(-1, len(stack), stack.shape[2])

    @cached_property
    def transposed(self) -> "Mixer":
        return Mixer(self.matrix.T)


@cache
def _swapping(mixer: Mixer, blocks: int) -> Mixer:
    return Mixer(
        sparse.vstack([sparse.kron(sparse.eye(blocks), row[None]) for row in mixer.matrix.toarray()])
    )


class _Mix(torch.autograd.Function):
    """The derivatives of a mix are mixes, which is quicker than `embedding_bag`'s own backward pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(stack: Tensor, mixer: Mixer) -> Tensor:
        sources, starts, factors = _bags(mixer, len(stack), stack.dtype)
        rows = stack.detach().contiguous().flatten(0, 1)
        sums, *_ = torch.embedding_bag(rows, sources, starts, False, _SUM, False, factors, True)
        # Autograd forbids a custom function's result to be changed in place if it is a view.
        return sums.view(len(stack), mixer.matrix.shape[0], -1).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Mixer], output: Tensor) -> None:
        ctx.mixer = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.mixer.transposed(gradient), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return ctx.mixer(tangent)


# `apply` would work this out at each call, which takes 1% of a training step.
_Mix.forward.__signature__ = inspect.signature(_Mix.forward)  # type: ignore[attr-defined]


@lru_cache(maxsize=128)  # A run has a few batch sizes, each with up to 30 of these.
def _bags(mixer: Mixer, blocks: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The columns, row starts and values of a sparse matrix with `mixer`'s repeated down its diagonal."""
    matrix, block = mixer.matrix, np.arange(blocks)[:, None]
    # Slice those of the next power of two, so that batches of many sizes share one copy.
    if blocks != (rounded := 1 << (blocks - 1).bit_length()):
        columns, starts, values = _bags(mixer, rounded, dtype)
        terms = blocks * matrix.nnz
        return columns[:terms], starts[: blocks * matrix.shape[0] + 1], values[:terms]
    index_type = torch.int32 if blocks * max(matrix.nnz, matrix.shape[1]) < 2**31 else torch.int64
    return (
        torch.from_numpy(matrix.indices + matrix.shape[1] * block).flatten().to(index_type),
        torch.from_numpy(np.append(0, matrix.indptr[1:] + matrix.nnz * block)).to(index_type),
        torch.from_numpy(matrix.data).to(dtype).repeat(blocks),
    )
