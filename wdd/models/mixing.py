"""Weighted sums of a feature map's positions, the same for every image and channel."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F


class Mixer:
    """A constant sparse matrix. A call gives `matrix @ stack` for a CPU stack of (positions, channels).

    It runs as `embedding_bag`, torch's kernel for weighted sums of rows, which beats `bmm` on these shapes.
    """

    def __init__(self, matrix: Any) -> None:
        self.matrix = sparse.csr_array(matrix, dtype=np.float64, copy=True)
        # Zeros cost nothing, so restore those that rounding spoiled.
        self.matrix.data[np.abs(self.matrix.data) < 1e-12] = 0
        self.matrix.eliminate_zeros()

    def __call__(self, stack: Tensor) -> Tensor:
        return _Mix.apply(stack, self)

    @cached_property
    def transposed(self) -> "Mixer":
        return Mixer(self.matrix.T)


class _Mix(torch.autograd.Function):
    """The derivatives of a mix are mixes, which is quicker than `embedding_bag`'s own backward pass."""

    generate_vmap_rule = True

    @staticmethod
    def forward(stack: Tensor, mixer: Mixer) -> Tensor:
        # A smaller batch uses the start of a larger one's bags, so that few are kept however batches vary.
        sources, starts, factors = _bags(mixer, 1 << (len(stack) - 1).bit_length(), stack.dtype)
        terms, bags = len(stack) * mixer.matrix.nnz, len(stack) * mixer.matrix.shape[0]
        rows = stack.detach().contiguous().flatten(0, 1)
        sums = F.embedding_bag(
            sources[:terms],
            rows,
            starts[: bags + 1],
            mode="sum",
            per_sample_weights=factors[:terms],
            include_last_offset=True,
        )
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


@lru_cache(maxsize=96)  # A run has a few batch sizes, each with up to 30 of these.
def _bags(mixer: Mixer, blocks: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The columns, row starts and values of a sparse matrix with `mixer`'s repeated down its diagonal."""
    matrix, block = mixer.matrix, np.arange(blocks)[:, None]
    index_type = torch.int32 if blocks * max(matrix.nnz, matrix.shape[1]) < 2**31 else torch.int64
    sources = (matrix.indices + matrix.shape[1] * block).ravel()
    starts = np.append(0, matrix.indptr[1:] + matrix.nnz * block)
    factors = torch.from_numpy(matrix.data).to(dtype).repeat(blocks)
    return torch.from_numpy(sources).to(index_type), torch.from_numpy(starts).to(index_type), factors
