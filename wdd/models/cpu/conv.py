"""A ResNet's convolutions, each choosing the quickest way to the same result by its input's shape."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wdd.models.cpu import toom_cook
from wdd.models.cpu.products import (
    convolve_across_batch,
    dense_matrix,
    is_cpu_batch,
    nchw,
    nhwc,
    onednn_dtype,
    onednn_linear,
)

# A smaller batch does not repay the cost of transforming the kernel.
MIN_BATCH = 64
# On larger maps the padding wastes little work, and the stock convolutions are as quick.
SMALL_SIDE = 8
# On larger maps the transformed copy takes much memory, and saves little time.
LARGE_SIDE = 64
# With fewer channels the transforms cost more than the products that they save.
MIN_CHANNELS = 64


class _ShortCutConv(nn.Conv2d):
    """Runs `_short_cut` on a CPU, and torch's convolution elsewhere or once its settings are edited."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102, TorchScript needs this test in an `if` of its own
            if is_cpu_batch(input, ndim=4) and is_plain(self):
                return self._short_cut(input)
        return self._conv_forward(input, self.weight, self.bias)

    def _short_cut(self, input: Tensor) -> Tensor:
        raise NotImplementedError


class Conv3x3(_ShortCutConv):
    """A padded 3×3 convolution with no bias."""

    def _short_cut(self, input: Tensor) -> Tensor:
        height, width = input.shape[2:]
        side, stride = max(height, width), self.stride[0]
        maps, kernel = nhwc(input), nhwc(self.weight)
        dtype = short_cut_dtype(input)
        # In bfloat16 Toom-Cook would double the rounding errors, for a small saving.
        if dtype == torch.float32 and stride == 1:
            if 1 < side <= toom_cook.MAX_SIDE:
                return nchw(toom_cook.convolve_whole(maps, kernel))
            if min(height, width) > toom_cook.MAX_SIDE and side <= LARGE_SIDE:
                return nchw(toom_cook.convolve_rows(maps, kernel))
        if side <= 2:
            linear = onednn_linear if dtype == torch.float32 else F.linear
            output = linear(maps.flatten(1), dense_matrix(kernel, height, width, stride))
            return _as_maps(output, input, self)
        if dtype == torch.bfloat16 and side <= SMALL_SIDE * stride:
            return nchw(convolve_across_batch(maps, kernel, stride, stack=64))
        if dtype == torch.float32 and side <= SMALL_SIDE and stride > 1:
            return nchw(convolve_across_batch(maps, kernel, stride, stack=32))
        return self._conv_forward(input, self.weight, None)


class Projection(_ShortCutConv):
    """A strided 1×1 convolution with no bias."""

    def _short_cut(self, input: Tensor) -> Tensor:
        # This gives the gradient the weight's own strides on the axes of length 1 too, as DDP expects.
        weight = self.weight.as_strided(self.weight.shape, self.weight.stride())
        if short_cut_dtype(input) and max(input.shape[2:]) <= SMALL_SIDE:
            pixels = nhwc(F.avg_pool2d(input, 1, self.stride)).flatten(0, 2)  # Slicing is slower backwards.
            return _as_maps(onednn_linear(pixels, weight.flatten(1)), input, self)
        return F.conv2d(input, weight, stride=self.stride)


def is_plain(conv: nn.Conv2d) -> bool:
    """Whether it has no bias, a stride of 1 or 2, and the zero padding that keeps a map's size."""
    padding = conv.kernel_size[0] // 2
    settings = (conv.padding, conv.dilation, conv.groups, conv.padding_mode)
    return (
        conv.bias is None
        and conv.stride in ((1, 1), (2, 2))
        and settings == ((padding, padding), (1, 1), 1, "zeros")
    )


def short_cut_dtype(input: Tensor) -> torch.dtype | None:
    """The type that oneDNN will multiply this batch in, if it is one that the short cuts are made for."""
    return onednn_dtype(input) if len(input) >= MIN_BATCH else None


def _as_maps(output: Tensor, input: Tensor, conv: nn.Conv2d) -> Tensor:
    """Shape the result of a matrix product as `conv`'s output."""
    height, width = ((length - 1) // conv.stride[0] + 1 for length in input.shape[2:])
    if height == width == 1:
        # A 1×1 map can have the strides of either memory format. Batch norm's backward pass is quick only
        # with these, which its gradient has too.
        return output[:, :, None, None]
    return nchw(output.view(input.shape[0], height, width, conv.out_channels))
