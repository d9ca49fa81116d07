"""3×3 convolutions with fewer multiplications (Toom-Cook, also known as Winograd's method).

Along one axis a convolution is a product of two polynomials. Evaluating both at n + 2 points, multiplying the
values and interpolating takes n + 2 channel-mixing products in place of 3n. That leaves 9 of 36 products on a
2×2 map, 36 of 144 on a 4×4 map and, with only the width treated so, 240 of 576 on an 8×8 map. Wider maps
are cut into tiles of up to 8 columns.

Maps here are (batch, height, width, channels), and kernels (outputs, 3, 3, inputs).
"""

from functools import cache
from math import ceil, gcd
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from torch import Tensor
from torch.nn import functional as F

from wdd.models.cpu.mixing import Mixer
from wdd.models.cpu.products import nchw, nhwc, onednn_linear

# Rounding errors grow quickly with the length of an axis. These keep them to a few 1e-5 in float32.
MAX_SIDE = 4
_MAX_TILE = 8


class Transforms(NamedTuple):
    """The convolution of x with the kernel w is `output(kernel(w) * input(x))`."""

    input: Mixer
    kernel: Mixer
    output: Mixer


# With the padding known to be zero, the shortest axes need fewer than n + 2 products.
_SHORT_AXES = {
    1: ([[1]], [[0, 1, 0]], [[1]]),
    2: ([[1, 1], [0, 1], [1, 0]], [[0, 1, 0], [0, -1, 1], [1, -1, 0]], [[1, 1, 0], [1, 0, 1]]),
}


def convolve_whole(maps: Tensor, kernel: Tensor) -> Tensor:
    """Convolve maps of up to `MAX_SIDE` each way, transforming both axes."""
    batch, height, width, _ = maps.shape
    transforms = _map_transforms(height, width)
    values = transforms.input(maps.flatten(1, 2))
    weights = transforms.kernel.position_first(kernel.flatten(1, 2))
    points = len(weights)
    products = onednn_linear(values.flatten(1), weights.flatten(0, 1), groups=points)
    return transforms.output(products.view(batch, points, -1)).view(batch, height, width, -1)


def convolve_rows(maps: Tensor, kernel: Tensor) -> Tensor:
    """Convolve maps of any size: transform the rows, and convolve the columns as usual."""
    batch, height, width, channels = maps.shape
    transforms = _row_transforms(height, width)
    values = transforms.input(maps.flatten(1, 2))
    weights = transforms.kernel.position_first(kernel.flatten(0, 1))
    points = len(weights)
    # A tile's column is a row of this grid, and each point a group of channels. oneDNN likes small grids.
    grid = values.view(-1, gcd(batch, 64 if height <= 8 else 8), height, points * channels)
    products = F.conv2d(nchw(grid), nchw(weights.reshape(-1, 1, 3, channels)), padding=(0, 1), groups=points)
    return transforms.output(nhwc(products).reshape(batch, -1, len(kernel))).view(batch, height, width, -1)


def _tile_matrices(length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The three transforms that give `length` outputs from `length + 2` inputs."""
    # The points are tan(angle), in homogeneous form. Evenly spread angles round almost as little as the best.
    angles = np.linspace(0, np.pi, length + 2, endpoint=False)[:, None]

    def evaluation(terms: int) -> np.ndarray:
        powers = np.arange(terms)
        return np.sin(angles) ** powers * np.cos(angles) ** powers[::-1]

    # Networks correlate, which is the transpose of multiplying.
    return np.linalg.inv(evaluation(length + 2)).T, evaluation(3), evaluation(length).T


def _axis_matrices(length: int) -> tuple[Any, Any, Any]:
    if length in _SHORT_AXES:
        return _SHORT_AXES[length]
    input, kernel, output = _tile_matrices(length)
    return input[:, 1:-1], kernel, output  # the outer two inputs are padding


@cache
def _map_transforms(height: int, width: int) -> Transforms:
    pairs = zip(_axis_matrices(height), _axis_matrices(width), strict=True)
    return Transforms(*(Mixer(np.kron(down, across)) for down, across in pairs))


@cache
def _row_transforms(height: int, width: int) -> Transforms:
    """From a map's positions to (tile, row, point), and back."""
    length = ceil(width / ceil(width / _MAX_TILE))
    input, kernel, output = _tile_matrices(length)
    each_row, starts = np.eye(height), range(0, width, length)
    # These shifted identities pick a tile's columns, and drop those that are off the map.
    inputs = [sparse.kron(each_row, input @ np.eye(length + 2, width, start - 1)) for start in starts]
    outputs = [sparse.kron(each_row, np.eye(width, length, -start) @ output) for start in starts]
    return Transforms(Mixer(sparse.vstack(inputs)), Mixer(kernel), Mixer(sparse.hstack(outputs)))
