"""Convolutions of small maps, arranged so that no work goes into the padding.

A 3×3 kernel on a 1×1 map meets eight zeros and one value, and on a 2×2 map five zeros and four values. Stock
kernels multiply many of those zeros, and fill their vector registers along rows that are too short for it.
Maps here are (batch, height, width, channels), and kernels (outputs, 3, 3, inputs).
"""

from math import gcd

import torch
from torch import Tensor
from torch.nn import functional as F


def nhwc(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1)


def nchw(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 3, 1, 2)


def onednn_linear(rows: Tensor, matrix: Tensor, groups: int = 1) -> Tensor:
    """`F.linear`, or `groups` of them side by side, as a 1×1 convolution whose pixels are the rows.

    On x86 torch gives convolutions to oneDNN, which is fast on every make of CPU, and matrix products to MKL,
    which runs at half that speed on AMD's.
    """
    # oneDNN is quickest on few images, with rows of 32 pixels.
    images = gcd(len(rows), 2)
    grid = rows.reshape(images, -1, gcd(len(rows) // images, 32), rows.shape[1])
    # Dilation does nothing to a 1×1 kernel, but without it torch gives so few images to MKL on one thread.
    output = F.conv2d(nchw(grid), nchw(matrix[:, None, None]), dilation=2, groups=groups)
    return nhwc(output).reshape(len(rows), -1)


def dense_matrix(kernel: Tensor, height: int, width: int, stride: int) -> Tensor:
    """The matrix that takes a flattened map of up to 2×2 to its flattened convolution."""
    windows = [
        kernel[:, 1 - row : 1 - row + height, 1 - column : 1 - column + width]
        for row in range(0, height, stride)
        for column in range(0, width, stride)
    ]
    return torch.cat(windows).flatten(1)


def convolve_across_batch(maps: Tensor, kernel: Tensor, stride: int) -> Tensor:
    """Convolve with images as a third, innermost axis: oneDNN then skips the padding of the other two."""
    stacks = maps.unflatten(0, (-1, gcd(len(maps), 32))).movedim(1, 3).contiguous()
    output = F.conv3d(stacks.movedim(4, 1), nchw(kernel)[..., None], None, (stride, stride, 1), (1, 1, 0))
    return output.permute(0, 4, 2, 3, 1).contiguous().flatten(0, 1)
