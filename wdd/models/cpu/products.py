"""Products on oneDNN, and convolutions of small maps that are arranged so that no work goes into the padding.

A 3×3 kernel on a 1×1 map meets eight zeros and one value, and on a 2×2 map five zeros and four values. Stock
kernels multiply many of those zeros, and fill their vector registers along rows that are too short for it.
Maps here are (batch, height, width, channels), and kernels (outputs, 3, 3, inputs).
"""

from math import gcd

import torch
from torch import Tensor
from torch.backends import cpu, mkldnn
from torch.nn import functional as F

_X86_ONEDNN = mkldnn.is_available() and cpu.get_cpu_capability().startswith("AVX")
_NATIVE_BFLOAT16 = _X86_ONEDNN and torch.cpu._is_avx512_bf16_supported()


def is_cpu_batch(input: Tensor, ndim: int) -> bool:
    """Whether it is a dense CPU tensor. False while tracing, which would fix one kernel for all shapes."""
    is_dense = isinstance(input, Tensor) and input.layout == torch.strided and not input.is_nested
    return is_dense and input.is_cpu and not torch.jit.is_tracing() and input.ndim == ndim


def onednn_dtype(input: Tensor) -> torch.dtype | None:
    """float32 or bfloat16, if oneDNN will multiply this CPU tensor natively in that type, uncompiled."""
    if torch.compiler.is_compiling() or not (_X86_ONEDNN and mkldnn.enabled):
        return None
    if torch.is_autocast_enabled("cpu") and input.dtype != torch.float64:
        return (
            torch.bfloat16 if _NATIVE_BFLOAT16 and torch.get_autocast_dtype("cpu") == torch.bfloat16 else None
        )
    is_exact = mkldnn.conv.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    return torch.float32 if input.dtype == torch.float32 and is_exact else None


def nhwc(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1)


def nchw(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 3, 1, 2)


def onednn_linear(rows: Tensor, matrix: Tensor, bias: Tensor | None = None, groups: int = 1) -> Tensor:
    """`F.linear`, or `groups` of them side by side, as a 1×1 convolution whose pixels are the rows.

    On x86 torch gives convolutions to oneDNN, which is fast on every make of CPU, and matrix products to MKL,
    which runs at half that speed on AMD's.
    """
    # oneDNN is quickest on few images, with rows of 32 pixels.
    images = gcd(len(rows), 2)
    grid = rows.reshape(images, -1, gcd(len(rows) // images, 32), rows.shape[1])
    # Dilation does nothing to a 1×1 kernel, but without it torch gives so few images to MKL on one thread.
    output = F.conv2d(nchw(grid), nchw(matrix[:, None, None]), bias, dilation=2, groups=groups)
    return nhwc(output).reshape(len(rows), -1)


def dense_matrix(kernel: Tensor, height: int, width: int, stride: int) -> Tensor:
    """The matrix that takes a flattened map of up to 2×2 to its flattened convolution."""
    windows = [
        kernel[:, 1 - row : 1 - row + height, 1 - column : 1 - column + width]
        for row in range(0, height, stride)
        for column in range(0, width, stride)
    ]
    return torch.cat(windows).flatten(1)


def convolve_across_batch(maps: Tensor, kernel: Tensor, stride: int, stack: int) -> Tensor:
    """Convolve in 3-D, with up to `stack` images as the last axis, so that oneDNN skips the padding."""
    stacks = maps.unflatten(0, (-1, gcd(len(maps), stack))).movedim(1, 3).contiguous()
    output = F.conv3d(stacks.movedim(4, 1), nchw(kernel)[..., None], None, (stride, stride, 1), (1, 1, 0))
    return output.permute(0, 4, 2, 3, 1).contiguous().flatten(0, 1)
