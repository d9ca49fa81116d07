"""A convolution that skips the work a small feature map does not need."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class SmallMapConv2d(nn.Conv2d):
    """A 3×3 convolution that runs as one matrix product on maps of up to 2×2."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__(in_channels, out_channels, 3, stride, padding=1, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        batch, _, height, width = input.shape
        if height > 2 or width > 2:
            return super().forward(input)
        rows, columns = range(0, height, self.stride[0]), range(0, width, self.stride[1])
        taps = self.weight.permute(0, 2, 3, 1)
        windows = [taps[:, 1 - i : 1 - i + height, 1 - j : 1 - j + width] for i in rows for j in columns]
        matrix = torch.cat(windows).flatten(1)
        flat = input.permute(0, 2, 3, 1).flatten(1)
        if input.device.type == "cpu":
            line = F.conv2d(flat[None, None].permute(0, 3, 1, 2), matrix[:, None, None].permute(0, 3, 1, 2))
            output = line.permute(0, 2, 3, 1)
        else:
            output = F.linear(flat, matrix)
        return output.reshape(batch, len(rows), len(columns), self.out_channels).permute(0, 3, 1, 2)
