"""ResNet-18, with torchvision's mathematics, names and initial weights."""

from typing import Literal

from torch import Tensor, nn

from wdd.errors import require


class BasicBlock(nn.Module):
    """Two 3×3 convolutions and a shortcut."""

    def __init__(self, in_channels: int, channels: int, stride: int = 1) -> None:
        super().__init__()
        # torchvision builds the shortcut first and registers it last. The first order decides which random
        # numbers are drawn, and the second is that of `parameters()`, which optimizer checkpoints rely on.
        downsample = None
        if stride != 1:
            downsample = nn.Sequential(
                nn.Conv2d(in_channels, channels, 1, stride, bias=False), nn.BatchNorm2d(channels)
            )
        self.conv1 = nn.Conv2d(in_channels, channels, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.downsample = downsample

    def forward(self, maps: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu_()))
        residual += maps if self.downsample is None else self.downsample(maps)
        return residual.relu_()


class ResNet18(nn.Module):
    """The network that `resnet18` builds."""

    def __init__(self, num_classes: int, stem: Literal["imagenet", "cifar"]) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.maxpool: nn.Module = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1 = nn.Sequential(BasicBlock(64, 64), BasicBlock(64, 64))
        self.layer2 = nn.Sequential(BasicBlock(64, 128, stride=2), BasicBlock(128, 128))
        self.layer3 = nn.Sequential(BasicBlock(128, 256, stride=2), BasicBlock(256, 256))
        self.layer4 = nn.Sequential(BasicBlock(256, 512, stride=2), BasicBlock(512, 512))
        self.fc = nn.Linear(512, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        if stem == "cifar":
            self.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
            self.maxpool = nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        # ReLU gives the same after the pooling as before it, and has a quarter of the values to visit.
        maps = self.stem(images).relu()
        maps = self.layer4(self.layer3(self.layer2(self.layer1(maps))))
        # The mean over positions. With the channels last, its gradient is channels-last as the maps are.
        return self.fc(maps.permute(0, 2, 3, 1).mean((1, 2)))

    def stem(self, images: Tensor) -> Tensor:
        return self.maxpool(self.bn1(self.conv1(images)))


def resnet18(num_classes: int = 10, stem: Literal["imagenet", "cifar"] = "imagenet") -> ResNet18:
    """Build a ResNet-18 with torchvision's mathematics, `state_dict` and, for a given seed, initial weights.

    Args:
        num_classes: The number of logits.
        stem: `imagenet` is torchvision's 7×7 convolution of stride 2 and its max-pooling, as in the paper.
            `cifar` is the usual edit for small images: a new 3×3 `conv1` of stride 1, and no pooling.
    """
    require(stem in ("imagenet", "cifar"), f"stem must be 'imagenet' or 'cifar', not {stem!r}.")
    require(num_classes >= 1, f"num_classes must be at least 1, not {num_classes}.")
    return ResNet18(num_classes, stem)
