"""Optimizers whose decay a test chooses."""

import torch


def shrinking(share):
    """Gradient descent with d = share(optimizer, group, weight)."""

    class Shrinking(torch.optim.Optimizer):
        def __init__(self, params, lr=0.1, weight_decay=0.1):
            super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

        @torch.no_grad()
        def step(self, closure=None):
            for group in self.param_groups:
                for weight in group["params"]:
                    weight.mul_(1 - share(self, group, weight)).sub_(weight.grad, alpha=group["lr"])

    return Shrinking


def descent(factor):
    """Gradient descent with d = lr·λ·factor(the weight's count of steps, the weight)."""

    def share(optimizer, group, weight):
        count = optimizer.state[weight]["step"] = optimizer.state[weight].get("step", 0) + 1
        return group["lr"] * group["weight_decay"] * factor(count, weight)

    return shrinking(share)
