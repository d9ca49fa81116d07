"""A step of wdd's optimizers in someone else's model, timed in turn with the ones that they replace."""

import os
import time
from collections.abc import Callable
from functools import partial

import torch
from torch.optim import Optimizer

import wdd
from benchmarks.figures import Figures, ratio, spread
from tests.simulated_gpu import DEVICES_VARIABLE

# Each transformer's width, its blocks (of 12·width² weights), and the steps in a round.
MODELS = {"small": (64, 2, 200), "100M": (768, 14, 2)}
ROUNDS = 7
ADAM, SGD = partial(torch.optim.AdamW, fused=True), partial(torch.optim.SGD, momentum=0.9, fused=True)


def _decayed(inner: Callable[..., Optimizer]) -> tuple[Callable[..., Optimizer], ...]:
    """`wdd.Decayed` around an optimizer, and that optimizer with its own decay."""

    def build(params: list[torch.nn.Parameter], lr: float, weight_decay: float) -> Optimizer:
        return wdd.Decayed(inner(params, lr=lr, weight_decay=0), weight_decay, decay="fixed")

    return build, inner


PAIRS = {
    "adam_decoupled": (wdd.Adam, ADAM),
    "adam_l2": (partial(wdd.Adam, decay="l2"), partial(torch.optim.Adam, fused=True)),
    "adam_scheduled": (partial(wdd.Adam, decay="scheduled"), ADAM),
    "adam_cautious": (partial(wdd.Adam, cautious_decay=True), ADAM),
    "adam_toward_init": (partial(wdd.Adam, decay_toward="init"), ADAM),
    "sgd_l2": (partial(wdd.SGD, momentum=0.9), SGD),
    "sgd_decoupled": (partial(wdd.SGD, momentum=0.9, decay="decoupled"), SGD),
    "decayed_fused_adamw": _decayed(ADAM),
    "decayed_adamw": _decayed(torch.optim.AdamW),
    "decayed_rmsprop": _decayed(torch.optim.RMSprop),
    "decayed_sgd": _decayed(partial(torch.optim.SGD, momentum=0.9)),
    "decayed_fused_sgd": _decayed(SGD),
}


def _parameters(width: int, blocks: int, device: str) -> list[torch.nn.Parameter]:
    layers = [torch.nn.TransformerEncoderLayer(width, 4, 4 * width, device=device) for _ in range(blocks)]
    params = [param for layer in layers for param in layer.parameters()]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def _seconds_a_step(optimizer: Optimizer, steps: int, device: str) -> float:
    began = time.perf_counter()
    for _ in range(steps):
        optimizer.step()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - began) / steps


def optimizers(source: str, device: str) -> Figures:
    """wdd's time over torch's, so lower is better. The decay is strong enough to be applied at every step."""
    is_simulated = DEVICES_VARIABLE in os.environ  # then only this code is tried, on a tiny model
    for size, (width, blocks, steps) in ({"trial": (64, 1, 1)} if is_simulated else MODELS).items():
        params = _parameters(width, blocks, device)
        for name, makers in PAIRS.items():
            pair = [make(params, lr=1e-3, weight_decay=0.1) for make in makers]
            rounds = [[_seconds_a_step(each, steps, device) for each in pair] for _ in range(1 + ROUNDS)]
            ours, theirs = map(list, zip(*rounds[1:], strict=True))
            yield f"{size}/{name}", {"time_over_torch": ratio(ours, theirs), "seconds": spread(ours)}
