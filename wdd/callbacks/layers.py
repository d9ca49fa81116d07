"""Each parameter's norms, relative update and angle per step."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wdd.callbacks.monitor import Values
from wdd.monitor.products import inner_products
from wdd.monitor.reading import Decay
from wdd.optim import SGD, Adam
from wdd.optim.base import Group


class Layer(NamedTuple):
    """A trained parameter.

    Attributes:
        name: Its name in the LightningModule.
        param: The parameter.
        group: The position of its group in the optimizer.
        momentum: β₁ or μ, where the optimizer is one whose equilibrium is known.
        is_sgd: Whether the optimizer's update is linear in the gradient.
    """

    name: str
    param: Tensor
    group: int
    momentum: float | None
    is_sgd: bool


def find(module: nn.Module, optimizer: Optimizer) -> list[Layer]:
    """The parameters of `module` that `optimizer` is about to update."""
    is_sgd = isinstance(optimizer, SGD | torch.optim.SGD)
    places = {
        param: (index, _momentum(optimizer, group), is_sgd)
        for index, group in enumerate(optimizer.param_groups)
        for param in group["params"]
    }
    return [
        Layer(name.replace("_orig_mod.", ""), param, *places[param])
        for name, param in module.named_parameters()
        if param in places and param.grad is not None
    ]


def gradient_products(layers: list[Layer], device: torch.device) -> Tensor:
    """‖θ‖², θ·g and ‖g‖² for each layer."""
    return torch.stack([inner_products([(layer.param, layer.param.grad)], device) for layer in layers])


@torch.no_grad()
def update_products(layers: list[Layer], old_weights: list[Tensor], device: torch.device) -> Tensor:
    """‖θ‖², θ·Δ and ‖Δ‖² for each layer, where the step took it from θ to θ + Δ."""
    pairs = zip(layers, old_weights, strict=True)
    return torch.stack([inner_products([(old, layer.param - old)], device) for layer, old in pairs])


def values(
    layers: list[Layer],
    decays: list[Decay],
    gradients: list[list[float]],
    updates: list[list[float]],
    gradient_scale: float,
) -> Values:
    """The layers/* tags, from the two kinds of products above."""
    tags: Values = {}
    for layer, (_, _, gradient), (weight, along, update) in zip(layers, gradients, updates, strict=True):
        norm, grad_norm = math.sqrt(weight), math.sqrt(gradient) / gradient_scale
        across = math.sqrt(abs(update * weight - along * along))
        own = {
            "weight_norm": norm,
            "grad_norm": grad_norm,
            "grad_to_weight": grad_norm / norm if norm else None,
            "relative_update": math.sqrt(update) / norm if norm else None,
            "angle": math.atan2(across, weight + along) if norm else None,  # acos would lose small angles
            "angle_equilibrium": _equilibrium(layer, decays[layer.group]),
        }
        tags |= {f"layers/{layer.name}/{quantity}": value for quantity, value in own.items()}
    return tags


def _momentum(optimizer: Optimizer, group: Group) -> float | None:
    if isinstance(optimizer, Adam | torch.optim.Adam | torch.optim.AdamW):
        return float(group["betas"][0])
    if isinstance(optimizer, SGD | torch.optim.SGD) and not (group["nesterov"] or group.get("dampening")):
        return float(group["momentum"])
    return None


def _equilibrium(layer: Layer, decay: Decay) -> float | None:
    """The angle at which decay balances the growth of a scale-invariant layer (Kosson et al. 2023)."""
    if layer.momentum is None or layer.momentum >= 1 or layer.param.ndim < 2:
        return None
    shrink = decay.per_step
    if layer.is_sgd and decay.rule and decay.rule.in_gradient:  # momentum amplifies L2
        shrink = decay.step.lr * decay.step.weight_decay / (1 - layer.momentum)
    return math.sqrt(2 * shrink * (1 - layer.momentum) / (1 + layer.momentum)) if shrink else None
