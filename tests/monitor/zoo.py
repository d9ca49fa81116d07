"""Every optimizer of four libraries, and the truth about its decay."""

import inspect
import random
from functools import partial

import numpy as np
import optimi
import pytorch_optimizer
import timm.optim
import torch

LR, WEIGHT_DECAY, STEPS = 0.02, 0.3, 24


def _classes(library):
    for name in dir(library):
        kind = getattr(library, name)
        is_optimizer = (
            inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer) and name != "Optimizer"
        )
        if is_optimizer and kind.__module__.split(".")[0] == library.__name__.split(".")[0]:
            yield f"{library.__name__}.{name}", kind


def _builder(kind, **options):
    accepted = inspect.signature(kind).parameters
    options |= {
        name: value for name, value in [("lr", LR), ("weight_decay", WEIGHT_DECAY)] if name in accepted
    }
    if {"optimizer", "base_optimizer"} & set(list(accepted)[:1]):
        return lambda params: kind(torch.optim.AdamW(params, lr=LR, weight_decay=WEIGHT_DECAY))
    if "Muon" in kind.__name__ and "adamw_lr" in accepted:
        return lambda params: kind([{"params": params, "use_muon": True}], **options)
    if "num_iterations" in accepted:
        options["num_iterations"] = STEPS
    if "base_optimizer" in accepted:
        options["base_optimizer"] = torch.optim.AdamW
    return lambda params: kind(params, **options)


def builders():
    """A function from parameters to an optimizer, for each class and each flag that decouples its decay."""
    found = {}
    for library in (torch.optim, timm.optim, optimi, pytorch_optimizer):
        for name, kind in _classes(library):
            found[name] = _builder(kind)
            for option, parameter in inspect.signature(kind).parameters.items():
                if "decouple" in option and parameter.default is False and option != "decouple_lr":
                    found[f"{name}({option})"] = _builder(kind, **{option: True})
    return found


def train(build, start, attach=lambda optimizer: None):
    """The weights after each step of a falling schedule, under gradients that ignore the weights."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    weight = torch.nn.Parameter(start.clone())
    optimizer = build([weight])
    getattr(optimizer, "train", lambda: None)()
    attach(optimizer)
    peaks, path = [group.get("lr") for group in optimizer.param_groups], []
    gradients = torch.randn(STEPS, *start.shape, generator=torch.Generator().manual_seed(1))
    for step, gradient in enumerate(gradients):
        for group, peak in zip(optimizer.param_groups, peaks, strict=True):
            if peak:
                group["lr"] = peak * (1 - 0.9 * step / STEPS)
        backward = partial(_backward, weight, gradient)
        backward()
        optimizer.step(backward)
        path.append(weight.detach().clone())
    return torch.stack(path)


def _backward(weight, gradient):
    weight.grad = gradient.clone()
    return torch.ones(())


def truth(build, start, path):
    """The share of a change in `start` that is left after each step, and whether all weights share it."""
    change = torch.randn(start.shape, generator=torch.Generator().manual_seed(2)) / 4
    left = (train(build, start + change) - path).double()
    shares = (left * change).sum((1, 2)) / change.square().sum()
    unevenness = (left - shares[:, None, None] * change).abs().max()
    return shares.tolist(), bool(unevenness < 2e-6 + 0.01 * (1 - shares).abs().max())
