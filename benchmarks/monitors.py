"""What `wdd.watch` adds to a training step. The callbacks run the same code.

A difference of 1% drowns in the noise of whole steps. So two optimizers step on the same gradients, one of
them watched, and the difference between their times is set against the time of a step.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.tensorboard import SummaryWriter

import wdd
from benchmarks.figures import spread, timed
from wdd.models.cpu import speed_up

_INTERVAL = 50


class _Foreign(torch.optim.AdamW):
    """Stands for another library's optimizer, which costs most to watch: its decay has to be measured."""


def _overhead(
    network: nn.Module, kind: Callable[..., Optimizer], inputs: Tensor, targets: Tensor, rounds: int
) -> dict[str, Any]:
    def backward() -> None:
        network.zero_grad()
        nn.functional.cross_entropy(network(inputs).flatten(0, -2), targets.flatten()).backward()

    # At lr 0 the plain one does the same work, and leaves the monitor no outside decay to find.
    plain, watched = (kind(wdd.decay_groups(network), lr=lr, weight_decay=0.1) for lr in (0.0, 1e-4))
    # A new lr at every step is the most work for the monitor.
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.999) for each in (plain, watched)]
    times = torch.zeros(rounds * _INTERVAL + 2, 3, dtype=torch.float64)
    with tempfile.TemporaryDirectory() as folder, SummaryWriter(folder) as writer:
        wdd.watch(watched, log=writer, every=_INTERVAL)
        for step, row in enumerate(times):
            row[0] = timed(backward)
            # The one that goes second finds the weights in the cache.
            for column, optimizer in [(1, plain), (2, watched)][:: -1 if step % 2 else 1]:
                row[column] = timed(optimizer.step)
            for scheduler in schedulers:
                scheduler.step()
    passes, alone, with_monitor = times[2:].view(rounds, _INTERVAL, 3).mean(1).T
    return {
        "rounds": rounds,
        "seconds_per_step": spread((passes + alone).tolist()),
        "percent": spread((100 * (with_monitor - alone) / (passes + alone)).tolist()),
        "seconds_of_the_first_step": round((times[0, 2] - times[0, 1]).item(), 3),
    }


def monitors(source: str, device: str) -> dict[str, Any]:
    """The monitor's cost on a CPU. A round is 50 steps, of which one is logged. Setting up is timed apart.

    The ResNet's batch of 64 is an eighth of the paper's, which makes the monitor's share larger.
    """
    torch.manual_seed(0)
    resnet = wdd.resnet18().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = torch.randn(64, 3, 32, 32).to(memory_format=torch.channels_last)
    transformer, tokens = wdd.gpt(num_classes=65, context=64), torch.randint(65, (12, 64))
    for network in (resnet, transformer):
        speed_up(network)
    deep = nn.Sequential(*(layer for _ in range(250) for layer in (nn.Linear(16, 16), nn.LayerNorm(16))))
    labels, adamw = torch.arange(64) % 10, partial(torch.optim.AdamW, fused=True)
    return {
        "resnet18": _overhead(resnet, wdd.Adam, images, labels, rounds=3),
        "gpt": _overhead(transformer, adamw, tokens, tokens, rounds=5),
        "gpt_foreign_optimizer": _overhead(
            transformer, partial(_Foreign, fused=True), tokens, tokens, rounds=5
        ),
        "tensors_1000": _overhead(deep, adamw, torch.randn(64, 16), labels, rounds=5),
    }
