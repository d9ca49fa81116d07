"""Questions about an optimizer: above all, which one does the work behind a wrapper."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from wdd.errors import require
from wdd.monitor.shards import local_part
from wdd.optim.base import called_from, params_of
from wdd.optim.options import Group

_TRAINERS = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


def unwrap(optimizer: Any) -> Optimizer:
    """The user's own optimizer, if Accelerate, Fabric or Lightning has wrapped it."""
    require(
        hasattr(optimizer, "param_groups") and hasattr(type(optimizer), "step"),
        f"expected a torch optimizer, not {type(optimizer).__name__}",
    )
    while _home(optimizer).startswith(_TRAINERS) and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer


def stepper_of(optimizer: Optimizer, index: int) -> tuple[Optimizer, int]:
    """The optimizer that really steps group `index`, and the group's position in it."""
    if is_zero(optimizer):
        return stepper_of(optimizer.optim, index)  # type: ignore[attr-defined]
    parts = vars(optimizer).get("optimizers")  # as in `wdd.Combined`
    for part in parts if isinstance(parts, list | tuple) else ():
        for position, group in enumerate(part.param_groups):
            if group is optimizer.param_groups[index]:
                return stepper_of(part, position)
    return optimizer, index


def is_wdds(optimizer: Optimizer) -> bool:
    """Whether the step is wdd's own. A subclass with another `step` may decay in any way."""
    return _home(optimizer).startswith("wdd.optim.")


def is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def is_zero(optimizer: Optimizer) -> bool:
    """Whether it is a `ZeroRedundancyOptimizer`, whose module is too slow to import for this question."""
    return _home(optimizer) == "torch.distributed.optim.zero_redundancy_optimizer"


def has_stepped(optimizer: Optimizer) -> bool:
    """Whether the optimizer's state shows earlier steps, as it does after a resume."""
    steppers = {stepper_of(optimizer, index)[0] for index in range(len(optimizer.param_groups))}
    states = {
        param: state
        for each in steppers
        for param, state in getattr(each, "state", {}).items()
        if isinstance(param, Tensor) and isinstance(state, dict)
    }
    counts = (each["step"] for each in (*states.values(), *optimizer.param_groups) if "step" in each)
    steps = max((int(count) for count in counts if isinstance(count, int | float | Tensor)), default=None)
    if steps not in (None, 1):
        return bool(steps)
    # Lion and SGD keep no count, and torch's distributed checkpoints take one empty step to create the state.
    # Their momenta tell: a fresh buffer holds zeros or a copy of the weights.
    buffers = [
        (local_part(buffer), local_part(param))
        for param, state in states.items()
        for buffer in state.values()
        if isinstance(buffer, Tensor) and buffer.shape == param.shape and buffer.is_floating_point()
    ]
    is_used = (b.is_sparse or (b.any() and not torch.equal(b.to(weight), weight)) for b, weight in buffers)
    return any(is_used) if buffers else bool(steps and states)  # Prodigy's count begins at 1


def require_visible_weights(optimizer: Optimizer) -> None:
    """Refuse sharding that hands the optimizer pieces of the weights as if they were whole tensors."""
    params = params_of(optimizer)
    is_flat = any(hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param") for param in params)
    require(not is_flat, hidden_weights("FullyShardedDataParallel"))
    is_deepspeeds = _home(optimizer).startswith("deepspeed.runtime.") or called_from("deepspeed.runtime.")
    require(not is_deepspeeds, hidden_weights("DeepSpeed"))


def hidden_weights(sharder: str) -> str:
    return (
        f"wdd's monitors cannot run under {sharder}: it hides which part of the weights each rank holds, so "
        "the norms would be wrong. Use DDP, FSDP2 (fully_shard), tensor parallelism or "
        "ZeroRedundancyOptimizer, or remove the monitor."
    )


def largest_weight(group: Group) -> Tensor:
    """The parameter that stands for its group, where an optimizer treats shapes differently."""
    return max(group["params"], key=Tensor.numel)


def device_of(optimizer: Optimizer) -> torch.device:
    """The device of its first parameter."""
    params = (param for group in optimizer.param_groups for param in group["params"])
    return next((param.device for param in params), torch.device("cpu"))


def group_names(optimizers: list[Optimizer]) -> dict[tuple[int, int], str]:
    """Each group's `name` key, or else its position. A name that several share gets the position added."""
    groups = {(i, j): group for i, each in enumerate(optimizers) for j, group in enumerate(each.param_groups)}
    uses = Counter(group.get("name") for group in groups.values())
    names = {}
    for (i, j), group in groups.items():
        place = f"optimizer{i}_group{j}" if len(optimizers) > 1 else f"group{j}"
        name = group.get("name")
        names[i, j] = place if name is None else str(name) if uses[name] == 1 else f"{name}_{place}"
    return names


def _home(optimizer: Any) -> str:
    """The module that defines the optimizer's `step`."""
    return type(optimizer).step.__module__
