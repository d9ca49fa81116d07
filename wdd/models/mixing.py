"""Weighted sums of a feature map's positions, the same for every image and channel."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional as F


class Mixer:
    """A small constant matrix. A call gives `matrix @ stack` for a CPU stack of (positions, channels).

    It runs as `embedding_bag`, torch's kernel for weighted sums of rows, which beats `bmm` on these shapes.
    """

    def __init__(self, matrix: ArrayLike) -> None:
        # Zeros cost nothing, so restore those that rounding spoiled.
        self.matrix = np.where(np.abs(matrix) < 1e-12, 0.0, matrix)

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
        sources, starts, factors = _bags(mixer, len(stack), stack.dtype)
        rows = stack.detach().contiguous().flatten(0, 1)
        sums = F.embedding_bag(
            sources, rows, starts, mode="sum", per_sample_weights=factors, include_last_offset=True
        )
        # Autograd forbids a custom function's result to be changed in place if it is a view.
        return sums.view(len(stack), len(mixer.matrix), -1).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Mixer], output: Tensor) -> None:
        ctx.mixer = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.mixer.transposed(gradient), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return ctx.mixer(tangent)


@lru_cache(maxsize=96)  # A run has a few batch sizes, each with up to 20 of these.
def _bags(mixer: Mixer, blocks: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The columns, row starts and values of a sparse matrix with `mixer`'s repeated down its diagonal."""
    rows, columns = mixer.matrix.nonzero()
    sources = columns + mixer.matrix.shape[1] * np.arange(blocks)[:, None]
    starts = np.append(0, np.tile(np.count_nonzero(mixer.matrix, axis=1), blocks).cumsum())
    factors = torch.from_numpy(np.tile(mixer.matrix[rows, columns], blocks)).to(dtype)
    return torch.from_numpy(sources.ravel()).int(), torch.from_numpy(starts).int(), factors
