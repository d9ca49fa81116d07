"""Networks that train in milliseconds, for tests of everything around the network."""

import os
import signal
import time
from pathlib import Path

import torch
from torch import nn, optim


def tiny(num_classes, batch_norm=True, dropout=0.2):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1, bias=False),
        nn.BatchNorm2d(4) if batch_norm else nn.Identity(),
        nn.Tanh(),
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(4 * 8 * 8, num_classes),
    )


def pooled(num_classes):
    """Batch norm on a 1×1 map, which fails on a batch of one image."""
    return nn.Sequential(nn.Conv2d(3, 8, 8), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8, num_classes))


class Viewing(nn.Module):
    """Flattens with `view`, as many hand-written networks do, and takes no `num_classes`."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 2, 3), nn.LazyLinear(10)

    def forward(self, images):
        return self.head(self.conv(images).view(len(images), -1))


class _Standardised(nn.Conv2d):
    def forward(self, images):
        spread = self.weight.view(len(self.weight), -1).std(dim=1)
        return self._conv_forward(images, self.weight / spread[:, None, None, None], self.bias)


def viewing_weights(num_classes):
    return nn.Sequential(_Standardised(3, 2, 3), nn.Flatten(), nn.Linear(2 * 6 * 6, num_classes))


class ViewingInTraining(Viewing):
    def forward(self, images):
        return super().forward(images) if self.training else self.head(self.conv(images).flatten(1))


class Aliased(nn.Module):
    """Has its layers under two names, as a network that wraps a backbone's does."""

    def __init__(self, num_classes):
        super().__init__()
        self.backbone = tiny(num_classes)
        self.layers = nn.Sequential(*self.backbone)

    def forward(self, images):
        return self.layers(images)


class Ghost(nn.Sequential):
    """Normalises each half of a batch in training, and so fails on two images."""

    def __init__(self, num_classes):
        super().__init__(*pooled(num_classes))

    def forward(self, images):
        forward = super().forward
        return torch.cat([forward(half) for half in images.chunk(2)]) if self.training else forward(images)


def _is_training_step(network, images):
    """`fit` first tries a network on two images."""
    return network.training and len(images) > 2


class Faulty(nn.Sequential):
    """Fails in training while the file named by $WDD_TEST_FAULT exists."""

    def __init__(self, num_classes, fault="none"):
        super().__init__(*tiny(num_classes))
        self.fault = fault

    def forward(self, images):
        if (
            _is_training_step(self, images)
            and self.fault != "none"
            and Path(os.environ["WDD_TEST_FAULT"]).exists()
        ):
            if self.fault == "kill":
                signal.raise_signal(signal.SIGKILL)
            raise ArithmeticError("planted fault")
        return super().forward(images)


class Stalling(nn.Sequential):
    """Crawls in training while the file `stall` exists, so that no run ends before a test has acted on it."""

    def __init__(self, num_classes, seconds=0.3):
        super().__init__(*tiny(num_classes))
        self.seconds = seconds

    def forward(self, images):
        if _is_training_step(self, images) and Path("stall").exists():
            time.sleep(self.seconds)
        return super().forward(images)


class Scaled(optim.SGD):
    """A third party's optimizer, with a mapping among its arguments and a meaning of its own for `decay`."""

    def __init__(self, params, lr: float = 0.1, decay: float = 0.5, scales: dict[str, float] | None = None):
        super().__init__(params, lr * decay * scales["body"] * scales["head"])
