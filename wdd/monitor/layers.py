"""Each parameter's norms, relative update and angle per step."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wdd.monitor.meter import Values
from wdd.monitor.products import inner_products
from wdd.monitor.reading import Decay
from wdd.monitor.wrappers import stepper_of
from wdd.optim import SGD, Adam
from wdd.optim.options import Group


class Layer(NamedTuple):
    """A trained parameter.

    Attributes:
        name: Its name in the model.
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


def parameter_names(model: nn.Module | None, optimizer: Optimizer) -> dict[Tensor, str]:
    """Each parameter's name in the model, or else the one that the optimizer was given, or else its place."""
    names: dict[Tensor, str] = {}
    for name, param in model.named_parameters() if model is not None else ():
        names[param] = name.replace("_orig_mod.", "")  # which torch.compile adds
    for index, group in enumerate(optimizer.param_groups):
        places = [f"group{index}.{position}" for position in range(len(group["params"]))]
        for param, name in zip(group["params"], group.get("param_names", places), strict=False):
            names.setdefault(param, name)
    return names


def find(model: nn.Module | None, optimizer: Optimizer) -> list[Layer]:
    """The parameters that `optimizer` is about to update."""
    names, layers = parameter_names(model, optimizer), []
    for index, group in enumerate(optimizer.param_groups):
        stepper = stepper_of(optimizer, index)[0]
        momentum, is_sgd = _momentum(stepper, group), isinstance(stepper, SGD | torch.optim.SGD)
        trained = (param for param in dict.fromkeys(group["params"]) if param.grad is not None)
        layers += [Layer(names[param], param, index, momentum, is_sgd) for param in trained]
    return layers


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
    gradient_scale: float | None,
) -> Values:
    """The layers/* tags, from the two kinds of products above."""
    tags: Values = {}
    for layer, (_, _, gradient), (weight, along, update) in zip(layers, gradients, updates, strict=True):
        norm, grad_norm = math.sqrt(weight), math.sqrt(gradient) / gradient_scale if gradient_scale else None
        across = math.sqrt(abs(update * weight - along * along))
        own = {
            "weight_norm": norm,
            "grad_norm": grad_norm,
            "grad_to_weight": grad_norm / norm if norm and grad_norm is not None else None,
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
    shrink = decay.share_lost
    if layer.is_sgd and decay.rule and decay.rule.in_gradient:  # momentum amplifies L2
        shrink = decay.step.lr * decay.step.weight_decay / (1 - layer.momentum)
    return (
        math.sqrt(2 * shrink * (1 - layer.momentum) / (1 + layer.momentum)) if shrink and shrink > 0 else None
    )
