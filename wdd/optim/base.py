"""What wdd's optimizers share: a rule for each group, the peak learning rate, and the carried decay."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from wdd.decay.rules import RULES, Rule, Step, as_rule, checked_per_step
from wdd.errors import require
from wdd.optim.carry import settle

Group = dict[str, Any]


@dataclass
class Bucket:
    """Parameters of one group that one kernel call can update: same device, type and carried decay."""

    owed: Any
    params: list[Tensor] = field(default_factory=list)
    grads: list[Tensor] = field(default_factory=list)
    states: list[dict[str, Any]] = field(default_factory=list)
    square_sums: list[float] | None = None

    def column(self, key: str) -> list[Tensor]:
        return [state[key] for state in self.states]


def peak_lr(group: Group) -> float:
    """α: the group's `max_lr` where a scheduler has set one, otherwise its lr at construction."""
    return float(group["max_lr"] if "max_lr" in group else group["peak_lr"])


def require_range(name: str, value: Any, below: float = math.inf) -> None:
    """Refuse anything but a number from 0 up to, and not including, `below`."""
    limit = "finite" if below == math.inf else f"under {below:g}"
    is_number = isinstance(value, Tensor) or hasattr(value, "__float__")
    require(is_number and 0 <= value < below, f"{name} must be at least 0 and {limit}, not {value!r}")


def fold_or_apply(bucket: Bucket, shrink: Any, lr: float) -> float:
    """The `weight_decay` at which a fused kernel removes `shrink` for free, as lr·weight_decay.

    That takes a host number and lr > 0. Otherwise the weights are shrunk here, and the result is 0.
    """
    if isinstance(shrink, Tensor) or (shrink and lr < 1e-20):
        # Only a tensor of the weights' type takes torch's quick way, on a CPU and on CUDA.
        torch._foreach_mul_(bucket.params, torch.as_tensor(1 - shrink, dtype=bucket.params[0].dtype))
        return 0.0
    return shrink / lr if shrink else 0.0


class DecayOptimizer(torch.optim.Optimizer, ABC):
    """One step is θ ← θ − d·θ − lr·u. A subclass supplies u, and each group's rule supplies d.

    Attributes:
        last_steps: What each group's rule was given at the latest step.
    """

    last_steps: tuple[Step, ...] = ()

    def add_param_group(self, param_group: Group) -> None:
        self.check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        param_group.setdefault("peak_lr", float(param_group["lr"]))

    def check_group(self, group: Group) -> None:
        """Refuse settings that are out of range."""
        require_range("lr", group["lr"])
        require_range("weight_decay", group["weight_decay"])
        rule, lr = as_rule(group["decay"]), float(group["lr"])
        if not rule.needs_second_moment:
            checked_per_step(rule, Step(float(group["weight_decay"]), lr, lr))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Run the closure, if there is one, then decay and update every parameter that has a gradient."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()

        groups = self.param_groups
        rules = [as_rule(group["decay"]) for group in groups]
        buckets = [self._buckets(group) for group in groups]
        needed = any(rule.needs_second_moment for rule in rules) and any(buckets)
        second_moment = self._next_second_moment(buckets) if needed else None
        steps = [Step(float(g["weight_decay"]), peak_lr(g), float(g["lr"]), second_moment) for g in groups]
        # Every d is checked before any weight moves.
        shrinks = [_shrink(*each) if any(buckets) else 0.0 for each in zip(rules, steps, strict=True)]

        for group, rule, step, shrink, group_buckets in zip(
            groups, rules, steps, shrinks, buckets, strict=True
        ):
            for bucket in group_buckets:
                paid = self._pay(bucket, shrink)
                self._update(group, bucket, step.lr, paid, l2=step.weight_decay if rule.in_gradient else 0.0)
        self.last_steps = tuple(steps)
        return loss

    def _buckets(self, group: Group) -> list[Bucket]:
        buckets: dict[tuple[Any, ...], Bucket] = {}
        for param in group["params"]:
            grad = param.grad
            if grad is None:
                continue
            if grad.is_sparse:
                grad = grad.to_dense()
            state = self.state[param]
            owed = state.get("owed", 0.0)
            key = (param.device, param.dtype, owed)
            bucket = buckets.get(key) or buckets.setdefault(key, Bucket(owed))
            bucket.params.append(param)
            bucket.grads.append(grad)
            bucket.states.append(state)
        for bucket in buckets.values():
            self._prepare(group, bucket)
        return list(buckets.values())

    @staticmethod
    def _pay(bucket: Bucket, shrink: Any) -> Any:
        if not isinstance(shrink, Tensor) and shrink == 0:
            return 0.0
        paid, owed = settle(bucket.owed, shrink, bucket.params[0].dtype)
        for state in bucket.states:
            state["owed"] = owed
        return paid

    @abstractmethod
    def _prepare(self, group: Group, bucket: Bucket) -> None:
        """Create the state that the bucket's parameters lack."""

    @abstractmethod
    def _update(self, group: Group, bucket: Bucket, lr: float, shrink: Any, l2: float) -> None:
        """θ ← θ − shrink·θ − lr·u, where u comes from the gradient plus l2·θ."""

    def _next_second_moment(self, buckets: list[list[Bucket]]) -> Any:
        """mean(v̂) as it will be after this step's moment update."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """The usual state, in primitives and tensors only, so that `weights_only=True` loads it."""
        packed = super().state_dict()
        for group in packed["param_groups"]:
            group["decay"] = as_rule(group["decay"]).name
        # Loading would round a tensor to the parameter's type.
        packed["state"] = {
            index: state | {"owed": float(state.get("owed", 0.0))} for index, state in packed["state"].items()
        }
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this class's state, or that of the torch optimizer that it replaces.

        torch's `weight_decay` is taken only where torch's rule is this optimizer's.
        """
        saved = state_dict["param_groups"]
        groups = [_loaded_group(*pair) for pair in zip(self.param_groups, saved, strict=False)]
        super().load_state_dict(state_dict | {"param_groups": groups + saved[len(groups) :]})


def _loaded_group(own: Group, saved: Group) -> Group:
    name = as_rule(own["decay"]).name
    for option in ("maximize", "dampening"):
        require(not saved.get(option), f"the state was saved with {option}, which wdd's optimizers lack")
    group = own | {"peak_lr": saved.get("initial_lr", own["peak_lr"])} | saved
    if "decay" not in saved:
        if name != ("decoupled" if saved.get("decoupled_weight_decay") else "l2"):
            group["weight_decay"] = own["weight_decay"]  # under another rule, λ is on another scale
    elif saved["decay"] not in RULES:  # a user's own rule is code, and stays out of the file
        require(saved["decay"] == name, f"the state was saved with the rule {saved['decay']}, not {name}")
        group["decay"] = own["decay"]
    return group


def _shrink(rule: Rule, step: Step) -> Any:
    if rule.needs_second_moment and step.weight_decay == 0:
        return 0.0
    if rule.needs_second_moment and isinstance(step.second_moment, Tensor):
        # Raising would wait for the device. NaN weights stop the run as surely.
        shrink: Any = rule.per_step(step)
        return torch.where(shrink < 1, shrink, math.nan)
    if rule.needs_second_moment and not math.isfinite(step.second_moment):
        return 0.0  # the gradients have diverged already, which is no fault of the setting
    return checked_per_step(rule, step)
