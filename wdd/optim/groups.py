"""Parameter groups that exempt biases and normalisation weights from decay."""

from typing import Any

from torch import nn


def decay_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The groups `decayed` and `exempt`, for any torch optimizer. An empty group is left out.

    Exempt are parameters of under two dimensions, biases, and the weights of layer and RMS norms.

    >>> [(group["name"], len(group["params"])) for group in decay_groups(nn.Linear(4, 2))]
    [('decayed', 1), ('exempt', 1)]
    """
    norms = [module for module in model.modules() if isinstance(module, nn.LayerNorm | nn.RMSNorm)]
    norm_weights = {param for norm in norms for param in norm.parameters()}
    decayed: list[nn.Parameter] = []
    exempt: list[nn.Parameter] = []
    for name, param in model.named_parameters():
        is_exempt = param.ndim < 2 or name.split(".")[-1] == "bias" or param in norm_weights
        (exempt if is_exempt else decayed).append(param)
    groups: list[dict[str, Any]] = [
        {"name": "decayed", "params": decayed},
        {"name": "exempt", "params": exempt, "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]
