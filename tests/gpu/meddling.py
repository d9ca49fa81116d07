"""Networks, callbacks and an optimizer such as users write, each of which a graph could get wrong."""

import os
import random
import signal
from pathlib import Path

import torch
from lightning import Callback
from torch import nn

from tests.networks import tiny
from tests.running import wait_for


class Plain(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(*tiny(num_classes))


class Random(Plain):
    def forward(self, images):
        return super().forward(images * (random.uniform(0.5, 1) if self.training else 1))


class Counting(Plain):
    calls = 0

    def forward(self, images):
        self.calls += 1
        return super().forward(images * (1 if self.calls < 8 else 0.5))


class Reading(Plain):
    """Reads a value from the device, which no graph can do."""

    def forward(self, images):
        return super().forward(images / (1 + images.abs().max().item()))


class Remembering(Plain):
    """Keeps a running mean in a new tensor at each call."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, images):
        self.mean = 0.5 * self.mean + images.mean()
        return super().forward(images - self.mean)


def hooked(num_classes):
    network = tiny(num_classes)
    network[0].register_forward_hook(_shake)
    return network


def _shake(module, inputs, output):
    return output * random.uniform(0.5, 1)


class HooksLater(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step == 2:
            pl_module.network[0].register_forward_hook(_shake)


class ClipsInHooks(Callback):
    def on_train_start(self, trainer, pl_module):
        pl_module.network[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))


class Edits(Callback):
    """Changes one thing about the network every second step."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        convolution, norm, *_, dropout, head = pl_module.network
        step = trainer.global_step
        convolution.requires_grad_(step >= 1)
        if step == 2:
            dropout.p = 0.5
        elif step == 3:
            norm.eval()
        elif step == 7:
            head.weight.data = head.weight.data * 0.5


class EditsAlways(Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        pl_module.network[-2].p = trainer.global_step / 100


class StopsOnce(Callback):
    """Sends the last rank SIGTERM during step 7."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step == 6 and trainer.global_rank == trainer.world_size - 1:
            signal.raise_signal(signal.SIGTERM)


class WaitsForTwin(Callback):
    def on_train_start(self, trainer, pl_module):
        Path(f"started{os.getpid()}").touch()
        wait_for(lambda: len(list(Path().glob("started*"))) == 2)


class KeepsGradients(torch.optim.Optimizer):
    """Steps along the mean of this gradient and the last, which it keeps without a copy."""

    def __init__(self, params, lr: float = 0.01):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        closure()
        for group in self.param_groups:
            for param in group["params"]:
                last = self.state[param].get("last", param.grad)
                param.data.sub_(param.grad + last, alpha=group["lr"] / 2)
                self.state[param]["last"] = param.grad


class SmoothsLater(Callback):
    def on_train_epoch_start(self, trainer, module):
        module.label_smoothing = 0.2 * trainer.current_epoch


class ClampsEachBatch(Callback):
    def on_after_backward(self, trainer, module):
        for param in module.parameters():
            param.grad.clamp_(-0.01, 0.01)


class _Scaled(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) * random.uniform(0.5, 1)


def normed(num_classes):
    return nn.Sequential(nn.Flatten(), nn.utils.parametrizations.weight_norm(_Scaled(192, num_classes)))
