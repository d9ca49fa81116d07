"""Quicker ways to the same results on a CPU. Nothing here is needed to understand a network."""

from torch import nn

from wdd.models.cpu.conv import MIN_CHANNELS, Conv3x3, Projection, is_plain
from wdd.models.cpu.stem import FusedStemResNet18
from wdd.models.cpu.transformer import ProductAttention, TokenLinear
from wdd.models.gpt import Attention
from wdd.models.resnet import BasicBlock, ResNet18

__all__ = ["speed_up"]


def speed_up(network: nn.Module) -> None:
    """Give the layers of any network their quicker kernels, in place.

    A layer becomes a subclass of what it was, so its weights, names and hooks stay. It takes the quicker way
    only for CPU tensors of shapes that gain by it, and runs torch's own kernel for anything else.

    The network must accept channels-last maps from its convolutions (see `wdd.models.layout`).
    `wdd.resnet18` loses its second derivative.
    """
    for module in network.modules():
        if _is_stock_conv(module, 3) and module.in_channels >= MIN_CHANNELS:  # type: ignore[operator]
            module.__class__ = Conv3x3
        elif isinstance(module, BasicBlock) and module.downsample and _is_stock_conv(module.downsample[0], 1):
            module.downsample[0].__class__ = Projection
        elif type(module) is nn.Linear:
            module.__class__ = TokenLinear
        elif type(module) is Attention:
            module.__class__ = ProductAttention
    if type(network) is ResNet18:
        network.__class__ = FusedStemResNet18


def _is_stock_conv(module: nn.Module, side: int) -> bool:
    return type(module) is nn.Conv2d and module.kernel_size == (side, side) and is_plain(module)
