"""The ImageNet stem's convolution, batch norm and max-pool as one step, a few images at a time.

The convolution's output is the network's largest tensor, and stock layers stream it through memory about ten
times a step. Here it is written once and read once, and all other work is done on a chunk in the CPU's cache.
Batch norm's scale and shift keep or reverse the order of a channel's values, so they can follow the pooling.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from wdd.models.cpu.conv import short_cut_dtype
from wdd.models.cpu.products import is_cpu_batch
from wdd.models.resnet import ResNet18

_CHUNK_PIXELS = 2**16
_CONV: dict[str, Any] = {"stride": (2, 2), "padding": (3, 3), "dilation": (1, 1), "groups": 1}
_STOCK: dict[type[nn.Module], dict[str, Any]] = {
    nn.Conv2d: _CONV | {"padding_mode": "zeros"},
    nn.BatchNorm2d: {"affine": True, "track_running_stats": True},
    nn.MaxPool2d: {"kernel_size": 3, "stride": 2, "padding": 1, "dilation": 1, "ceil_mode": False},
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class FusedStemResNet18(ResNet18):
    """Runs its stem as `fused_stem` in float32. In bfloat16 the stock layers are as quick."""

    def stem(self, images: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # TorchScript needs this test in an `if` of its own
            layers = self.conv1, self.bn1, self.maxpool
            if (
                is_cpu_batch(images, ndim=4)
                and short_cut_dtype(images) == torch.float32
                and _can_fuse(images, *layers)
            ):
                return fused_stem(images.contiguous(memory_format=torch.channels_last), self.conv1, self.bn1)
        return self.maxpool(self.bn1(self.conv1(images)))


def _can_fuse(images: Tensor, conv: nn.Module, norm: nn.Module, pool: nn.Module) -> bool:
    """Whether these are the stock layers, unedited, with no hook that expects them to be called."""
    return (
        all(
            type(layer) is kind
            and all(getattr(layer, name) == value for name, value in settings.items())
            and not any(getattr(layer, hooks) for hooks in _HOOKS)
            for layer, (kind, settings) in zip((conv, norm, pool), _STOCK.items(), strict=True)
        )
        and conv.bias is None
        and norm.momentum is not None
        and not images.requires_grad
    )


def fused_stem(images: Tensor, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> Tensor:
    """`max_pool2d(norm(conv(images)), 3, 2, 1)`, with no gradient for the images and no second derivative."""
    assert norm.running_mean is not None and norm.running_var is not None and norm.momentum is not None
    # A negative scale would turn the pooled maximum into a minimum. Negating both it and its filter gives
    # the same output with a positive scale.
    signs = torch.ones_like(norm.weight).copysign_(norm.weight.detach())
    filters = conv.weight * signs[:, None, None, None]
    chunks = images.split(max(16, _CHUNK_PIXELS // images[0, 0].numel()))
    if norm.training:
        pooled, mean, variance, count = _PoolWithStatistics.apply(filters, *chunks)
        with torch.no_grad():
            norm.running_mean.lerp_(mean * signs, norm.momentum)
            norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
            norm.get_buffer("num_batches_tracked").add_(1)
    else:
        pooled = torch.cat([F.max_pool2d(F.conv2d(chunk, filters, **_CONV), 3, 2, 1) for chunk in chunks])
        mean, variance = norm.running_mean * signs, norm.running_var
    scale = norm.weight * signs * (variance + norm.eps).rsqrt()
    return torch.addcmul((norm.bias - mean * scale)[:, None, None], pooled, scale[:, None, None])


class _PoolWithStatistics(torch.autograd.Function):
    """The pooled convolution, and the mean, variance and size of each channel before the pooling."""

    @staticmethod
    def forward(ctx: Any, filters: Tensor, *chunks: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
        maps, moments, pools = [], [], []
        for chunk in chunks:
            maps.append(F.conv2d(chunk, filters, **_CONV))
            moments.append(torch.stack(torch.batch_norm_update_stats(maps[-1], None, None, 0.0)))
            pools.append(F.max_pool2d(maps[-1], 3, 2, 1, return_indices=True))
        pooled, places = zip(*pools, strict=True)
        means, variances = torch.stack(moments, dim=1)
        sizes = filters.new_tensor([len(chunk) for chunk in chunks])
        shares = sizes / sizes.sum()
        mean = shares @ means
        variance = shares @ (variances + (means - mean).square())
        ctx.count = sum(each[:, 0].numel() for each in maps)
        ctx.save_for_backward(filters, mean, *chunks, *maps, *places)
        return torch.cat(pooled), mean, variance, ctx.count

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, by_pooled: Tensor, by_mean: Tensor, by_variance: Tensor, _: None
    ) -> tuple[Any, ...]:
        # `by_x` is the loss's gradient with respect to the output x.
        filters, mean, *saved = ctx.saved_tensors
        count = len(saved) // 3
        chunks, maps, places = saved[:count], saved[count : 2 * count], saved[2 * count :]
        # Through the statistics, each value y has the gradient slope·y + offset.
        slope = 2 * by_variance / ctx.count
        offset = by_mean / ctx.count - slope * mean
        total = torch.zeros_like(filters)
        for chunk, each, place, part in zip(
            chunks, maps, places, by_pooled.split(len(chunks[0])), strict=True
        ):
            gradient = torch.ops.aten.max_pool2d_with_indices_backward(part, each, 3, 2, 1, 1, False, place)
            gradient.addcmul_(each, slope[:, None, None]).add_(offset[:, None, None])
            total += torch.ops.aten.convolution_backward(
                gradient,
                chunk,
                filters,
                None,
                transposed=False,
                output_padding=(0, 0),
                output_mask=(False, True, False),
                **_CONV,
            )[1]
        return total, *(None for _ in chunks)
