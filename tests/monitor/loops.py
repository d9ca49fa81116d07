"""A plain training loop under `wdd.watch`."""

from collections import defaultdict

import torch

import wdd


def weights(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.nn.Parameter(torch.randn(each, generator=generator).to(dtype)) for each in shapes or [(6, 8)]
    ]


def noise(step, param):
    return torch.randn(param.shape, generator=torch.Generator().manual_seed(step)).to(param.dtype)


def no_gradient(step, param):
    return torch.zeros_like(param)


def take_steps(optimizer, steps, gradient=noise, before=None, after=None):
    for step in steps:
        for group in optimizer.param_groups:
            if before:
                before(step, group)
            for param in group["params"]:
                param.grad = gradient(step, param) if param.requires_grad else None
        optimizer.step()
        if after:
            after(step)


class Curves(defaultdict):
    """A `log` that keeps each tag's values by step."""

    def __init__(self):
        super().__init__(dict)

    def __call__(self, tags, step):
        for tag, value in tags.items():
            assert type(value) is float and step not in self[tag]
            self[tag][step] = value


def run(optimizer, steps, every=1, **options):
    with wdd.watch(optimizer, log=(curves := Curves()), every=every):
        take_steps(optimizer, range(steps), **options)
    return dict(curves)
