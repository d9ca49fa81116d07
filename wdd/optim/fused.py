"""The step of `wdd.Adam` and `wdd.SGD`, which run on torch's fused kernels."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from wdd.decay.rules import RULES, as_rule
from wdd.errors import require
from wdd.optim.base import Closure, DecayOptimizer, called_from, evaluate, params_of
from wdd.optim.buckets import Bucket, Columns, aligned, cache_sized
from wdd.optim.options import Group, saved_group
from wdd.optim.shrink import as_weight_decay, centred, shrink
from wdd.optim.state_hooks import with_load_hooks, with_save_hooks


class Extras(NamedTuple):
    """What a fused kernel does besides the update.

    Attributes:
        weight_decay: It removes lr·weight_decay·θ.
        l2: It adds l2·θ to the gradient.
        overflow: It does nothing at all if this is 1.
    """

    weight_decay: float
    l2: float
    overflow: Tensor | None


class FusedOptimizer(DecayOptimizer, ABC):
    """An optimizer whose kernel can decay and update the weights in one pass."""

    def __init__(self, params: ParamsT, defaults: Group, differentiable: bool) -> None:
        require(not differentiable, "differentiable must be false: torch's fused kernels have no gradients")
        super().__init__(params, defaults)

    def __getattr__(self, name: str) -> bool:
        # A GradScaler waits for the GPU to see whether to skip a step, unless this attribute leaves that to
        # the optimizer. Only the scaler is shown it, as Lightning would refuse to clip the gradients.
        if name == "_step_supports_amp_scaling" and called_from("torch.amp.grad_scaler"):
            on_gpu = any(param.is_cuda for param in params_of(self))
            return on_gpu and type(self).step.__module__ == __name__  # a user's `step` may not expect it
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def add_param_group(self, param_group: Group) -> None:
        self._check_added(param_group)
        super().add_param_group(param_group)
        self._start(param_group)

    @torch._disable_dynamo  # there is nothing for torch.compile to fuse, and d is found in Python
    def step(self, closure: Closure | None = None) -> Any:
        """Run the closure, if there is one, then decay and update every parameter that has a gradient."""
        loss = evaluate(closure)
        with torch.no_grad():
            overflow = vars(self).get("found_inf")  # set by a GradScaler
            if overflow is not None and not (isinstance(overflow, Tensor) and self._can_skip_on_device()):
                if overflow:
                    return loss
                overflow = None
            buckets = [self._buckets(group) for group in self.param_groups]
            if self._is_dry_run():
                return loss
            steps = self._plan(buckets, self._next_second_moment(buckets), overflow)
            for group, of_group in zip(self.param_groups, buckets, strict=True):
                for bucket in of_group:
                    with centred(bucket):
                        self._decay_and_update(group, bucket, _on_device_of(overflow, bucket))
        self._record(steps)
        return loss

    def _decay_and_update(self, group: Group, bucket: Bucket, overflow: Tensor | None) -> None:
        """θ ← θ − d·m·θ − lr·u. The kernel does both where it can; otherwise the weights shrink first."""
        cautious = group["cautious_decay"] and bucket.shrinks
        in_kernel = None if cautious else as_weight_decay(bucket.share, float(group["lr"]))
        with aligned(bucket, self._state_keys(group)) as columns:
            if in_kernel is not None and (not in_kernel or self._kernel_decays(group, bucket)):
                self._update(group, columns, bucket.states, Extras(in_kernel, bucket.l2, overflow))
                return
            share = bucket.share if overflow is None else bucket.share * (overflow == 0)
            for run, piece in cache_sized(columns, split=True) if cautious else [(slice(None), columns)]:
                shrink(piece[0], share, self._directions(group, piece) if cautious else None)
                self._update(group, piece, bucket.states[run], Extras(0.0, 0.0, overflow))

    def _create_state(self, group: Group, bucket: Bucket) -> None:
        super()._create_state(group, bucket)
        for key in self._state_keys(group):
            for param, state in zip(bucket.params, bucket.states, strict=True):
                if state.get(key) is None:
                    state[key] = torch.zeros_like(param)

    def _can_skip_on_device(self) -> bool:
        """Whether the kernel may skip an overflowed step without telling the host.

        `step_index` then counts that step too, so only the rules that are known not to read it allow this.
        """
        return all(as_rule(group["decay"]) in RULES.values() for group in self.param_groups)

    def _buckets(self, group: Group) -> list[Bucket]:
        buckets, scale = super()._buckets(group), vars(self).get("grad_scale")
        for bucket in buckets:
            bucket.grads = [grad.to_dense() if grad.is_sparse else grad for grad in bucket.grads]
            if scale is not None:
                torch._foreach_div_(bucket.grads, _on_device_of(scale, bucket))
            if group["maximize"]:
                bucket.grads = list(torch._foreach_neg(bucket.grads))
        return buckets

    @abstractmethod
    def _state_keys(self, group: Group) -> tuple[str, ...]:
        """The names of the state that has a parameter's shape."""

    @abstractmethod
    def _update(self, group: Group, columns: Columns, states: list[dict[str, Any]], extras: Extras) -> None:
        """θ ← θ − lr·u, with the extras."""

    @abstractmethod
    def _directions(self, group: Group, columns: Columns) -> list[Tensor]:
        """New tensors with the signs that u will have."""

    def _kernel_decays(self, group: Group, bucket: Bucket) -> bool:
        """Whether `_update` should be given the decay, rather than the weights being shrunk first."""
        return True

    def _next_second_moment(self, buckets: list[list[Bucket]]) -> Any:
        """mean(v̂) as it will be after this step's moment update, if a rule needs it."""
        return None

    @with_save_hooks
    def state_dict(self) -> dict[str, Any]:
        """The usual state, in primitives and tensors only, so that `weights_only=True` loads it."""
        packed = super().state_dict()
        # `owed` is saved as a float, because loading would round a tensor to the parameter's type.
        states = {at: state | {"owed": float(state.get("owed", 0))} for at, state in packed["state"].items()}
        return packed | {"state": states, "param_groups": list(map(saved_group, packed["param_groups"]))}

    @with_load_hooks
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this class's state, or that of the torch optimizer that it replaces.

        torch's `weight_decay` is taken only where torch's rule is this optimizer's.
        """
        groups = self._loaded_groups(state_dict)
        for group in groups[: len(self.param_groups)]:
            require(not group.get("dampening"), "the state was saved with dampening, which wdd.SGD lacks")
        super().load_state_dict(state_dict | {"param_groups": groups})


def _on_device_of(number: Tensor | None, bucket: Bucket) -> Any:
    """A GradScaler's scale or overflow flag, on the bucket's device. Only a copy to the CPU is waited for."""
    param = bucket.params[0]
    return None if number is None else number.to(param.device, non_blocking=not param.is_cpu)
