"""3×3 convolutions of small maps with fewer multiplications (Toom-Cook, also known as Winograd's method).

Along one axis a convolution is a product of two polynomials. Evaluating both at n + 2 points, multiplying the
values and interpolating takes n + 2 channel-mixing products in place of 3n. That leaves 9 of 36 products on a
2×2 map, 36 of 144 on a 4×4 map and, with only the width treated so, 240 of 576 on an 8×8 map.

Maps here are (batch, height, width, channels), and kernels (outputs, 3, 3, inputs).
"""

from functools import cache
from math import gcd
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from wdd.models.mixing import Mixer
from wdd.models.products import nchw, nhwc, onednn_linear

# Rounding errors grow quickly with the length of an axis. These keep them to about 1e-5 in float32.
MAX_SIDE = 4
MAX_WIDTH = 8


class Transforms(NamedTuple):
    """The convolution of x with the kernel w is `output(kernel(w) * input(x))`."""

    input: Mixer
    kernel: Mixer
    output: Mixer


# With the padding known to be zero, the shortest axes need fewer than n + 2 products.
_SHORT_AXES = {
    1: Transforms(input=Mixer([[1]]), kernel=Mixer([[0, 1, 0]]), output=Mixer([[1]])),
    2: Transforms(
        input=Mixer([[1, 1], [0, 1], [1, 0]]),
        kernel=Mixer([[0, 1, 0], [0, -1, 1], [1, -1, 0]]),
        output=Mixer([[1, 1, 0], [1, 0, 1]]),
    ),
}


def convolve_whole(maps: Tensor, kernel: Tensor) -> Tensor:
    """Convolve maps of up to `MAX_SIDE` each way, transforming both axes."""
    batch, height, width, _ = maps.shape
    transforms = _map_transforms(height, width)
    points = len(transforms.kernel.matrix)
    values = transforms.input(maps.flatten(1, 2))
    weights = transforms.kernel(kernel.flatten(1, 2)).transpose(0, 1)
    products = onednn_linear(values.flatten(1), weights.flatten(0, 1), groups=points)
    return transforms.output(products.view(batch, points, -1)).view(batch, height, width, -1)


def convolve_rows(maps: Tensor, kernel: Tensor) -> Tensor:
    """Convolve maps up to `MAX_WIDTH` wide: transform the rows, and convolve the columns as usual."""
    batch, height, width, channels = maps.shape
    transforms = _axis_transforms(width)
    points = len(transforms.kernel.matrix)
    values = transforms.input(maps.flatten(0, 1))
    weights = transforms.kernel(kernel.flatten(0, 1)).transpose(0, 1)
    # An image's column is a row of this grid, and each point a group of channels.
    grid = values.view(gcd(batch, 8), -1, height, points * channels)
    products = F.conv2d(nchw(grid), nchw(weights.reshape(-1, 1, 3, channels)), padding=(0, 1), groups=points)
    return transforms.output(nhwc(products).reshape(batch * height, points, -1)).view(
        batch, height, width, -1
    )


@cache
def _axis_transforms(length: int) -> Transforms:
    if length in _SHORT_AXES:
        return _SHORT_AXES[length]
    # The points are tan(angle), in homogeneous form. Evenly spread angles round almost as little as the best.
    angles = np.linspace(0, np.pi, length + 2, endpoint=False)[:, None]

    def evaluation(terms: int) -> np.ndarray:
        powers = np.arange(terms)
        return np.sin(angles) ** powers * np.cos(angles) ** powers[::-1]

    # Networks correlate, which is the transpose of multiplying. The outer two inputs are padding.
    interpolation = np.linalg.inv(evaluation(length + 2))
    return Transforms(Mixer(interpolation.T[:, 1:-1]), Mixer(evaluation(3)), Mixer(evaluation(length).T))


@cache
def _map_transforms(height: int, width: int) -> Transforms:
    pairs = zip(_axis_transforms(height), _axis_transforms(width), strict=True)
    return Transforms(*(Mixer(np.kron(down.matrix, across.matrix)) for down, across in pairs))
