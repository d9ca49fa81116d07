"""A ResNet's convolutions, each choosing the quickest way to the same result by its input's shape."""

import torch
from torch import Tensor, nn
from torch.backends import cpu, mkldnn
from torch.nn import functional as F

from wdd.models.cpu import toom_cook
from wdd.models.cpu.products import convolve_across_batch, dense_matrix, nchw, nhwc, onednn_linear

# A smaller batch does not repay the cost of transforming the kernel.
MIN_BATCH = 64
# On larger maps the stock strided convolutions are as quick.
SMALL_SIDE = 8
# On larger maps the transformed copy takes much memory, and saves little time.
LARGE_SIDE = 64
# With fewer channels the transforms cost more than the products that they save.
MIN_CHANNELS = 64

_X86_ONEDNN = mkldnn.is_available() and cpu.get_cpu_capability().startswith("AVX")


class _ShortCutConv(nn.Conv2d):
    """Runs `_short_cut` on a CPU, and torch's convolution elsewhere or once its settings are edited."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102, TorchScript skips only a branch on this alone
            if is_cpu_batch(input) and is_plain(self):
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
        onednn = suits_onednn(input)
        if onednn and stride == 1 and 1 < side <= toom_cook.MAX_SIDE:
            return nchw(toom_cook.convolve_whole(maps, kernel))
        if onednn and stride == 1 and min(height, width) > toom_cook.MAX_SIDE and side <= LARGE_SIDE:
            return nchw(toom_cook.convolve_rows(maps, kernel))
        if side <= 2:
            linear = onednn_linear if onednn else F.linear
            output = linear(maps.flatten(1), dense_matrix(kernel, height, width, stride))
            return _as_maps(output, input, self)
        if onednn and stride > 1 and side <= SMALL_SIDE:
            return nchw(convolve_across_batch(maps, kernel, stride))
        return self._conv_forward(input, self.weight, None)


class Projection(_ShortCutConv):
    """A strided 1×1 convolution with no bias."""

    def _short_cut(self, input: Tensor) -> Tensor:
        # This gives the gradient the weight's own strides on the axes of length 1 too, as DDP expects.
        weight = self.weight.as_strided(self.weight.shape, self.weight.stride())
        if suits_onednn(input) and max(input.shape[2:]) <= SMALL_SIDE:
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


def is_cpu_batch(input: Tensor) -> bool:
    """False also under a tracer, which would keep one shape's short cut for every shape."""
    return isinstance(input, Tensor) and input.is_cpu and not torch.jit.is_tracing() and input.ndim == 4


def suits_onednn(input: Tensor) -> bool:
    """Whether oneDNN will run this batch eagerly in full float32, which the CPU's short cuts are made for."""
    return bool(
        not torch.compiler.is_compiling()
        and input.is_cpu
        and input.dtype == torch.float32
        and len(input) >= MIN_BATCH
        and _X86_ONEDNN
        and mkldnn.enabled
        and mkldnn.conv.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
        and not torch.is_autocast_enabled("cpu")
    )


def _as_maps(output: Tensor, input: Tensor, conv: nn.Conv2d) -> Tensor:
    """Shape the result of a matrix product as `conv`'s output."""
    height, width = ((length - 1) // conv.stride[0] + 1 for length in input.shape[2:])
    if height == width == 1:
        # A 1×1 map can have the strides of either memory format. Batch norm's backward pass is quick only
        # with these, which its gradient has too.
        return output[:, :, None, None]
    return nchw(output.view(input.shape[0], height, width, conv.out_channels))
