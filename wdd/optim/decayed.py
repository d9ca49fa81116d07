"""Any decay rule around any optimizer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from wdd.decay.rules import Rule, as_rule
from wdd.errors import InputError, require
from wdd.optim.base import Closure, DecayOptimizer, evaluate, params_of, step_after
from wdd.optim.buckets import Bucket, States
from wdd.optim.groups import EXEMPT
from wdd.optim.inner import (
    ignores_the_weights,
    require_lasting_shrink,
    require_wrappable,
    settings_that_shrink,
)
from wdd.optim.options import KEYS, Group, decay_options, require_no_second_moment, saved_group
from wdd.optim.shrink import as_weight_decay, centred, shrink, with_l2
from wdd.optim.state_hooks import with_load_hooks, with_save_hooks

_STATE_KEYS = ("owed", "init", "lost")


class Decayed(DecayOptimizer):
    """θ ← θ − d·θ − lr·u, where lr·u is the move that `optimizer` makes with its own decay off.

    d is the share of each weight that a step removes, and the rule that `decay` names gives it.

    The two share their parameter groups, so a scheduler may be built on either. From here on, step and save
    only this one: a group's `weight_decay` is now its λ.

    >>> weight = torch.ones(1, requires_grad=True)
    >>> weight.grad = torch.zeros(1)
    >>> Decayed(torch.optim.RMSprop([weight]), weight_decay=0.25, decay="absolute").step()
    >>> weight.item()
    0.75

    Args:
        optimizer: Any torch optimizer, built with `weight_decay=0`.
        weight_decay: λ, the strength of the decay, or a list with one for each group. A single λ leaves out
            the group named `exempt`, which `wdd.decay_groups` makes.
        decay: l2, decoupled, fixed, absolute, independent, corrected, or a `wdd.Rule`.
        peak_lr: α, the highest lr of the run. By default it is what a scheduler records, or else the lr now.
        total_steps: The length of the run, for a rule that reads `Step.progress`.
        cautious_decay: Decay a weight only at steps where the update also moves it toward zero, or init.
        decay_toward: Where decay pulls the weights: zero, or init for their values at the first step.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        weight_decay: float | Sequence[float] = 0.0,
        decay: str | Rule = "decoupled",
        *,
        peak_lr: float | None = None,
        total_steps: int | None = None,
        cautious_decay: bool = False,
        decay_toward: Literal["zero", "init"] = "zero",
    ) -> None:
        require(isinstance(optimizer, Optimizer), f"Decayed wraps a torch optimizer, not {type(optimizer)}")
        groups = optimizer.param_groups
        if isinstance(weight_decay, list | tuple):
            require(len(weight_decay) == len(groups), f"weight_decay must be one λ, or {len(groups)} of them")
            by_group, weight_decay = [{"weight_decay": each} for each in weight_decay], 0.0
        else:
            by_group = [{"weight_decay": 0.0} if group.get("name") == EXEMPT else {} for group in groups]
        self.optimizer = optimizer
        self._options = decay_options(weight_decay, decay, peak_lr, total_steps, cautious_decay, decay_toward)
        self._own_state: States = defaultdict(dict)
        self._inner_settings: list[Group] = []
        # torch's `__init__` would make new groups. This sets up only the hooks.
        self.__setstate__({"defaults": optimizer.defaults | self._options})
        for group in groups:
            require_wrappable(optimizer, group)
        options = [self._options_for(group) | own for group, own in zip(groups, by_group, strict=True)]
        # All groups are checked first, so that a refusal leaves `optimizer` as it was.
        checked: list[Group] = []
        for group, own in zip(groups, options, strict=True):
            self.check_group(group | own)
            if group.get("peak_lr") is None:
                self._require_peak_fits(group | own, checked)
            checked.append(group | own)
            if not as_rule(own["decay"]).in_gradient:
                require_lasting_shrink(optimizer, group)
        for group, own in zip(groups, options, strict=True):
            self._adopt(group, own)

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return self.optimizer.param_groups

    @property
    def state(self) -> States:  # type: ignore[override]
        return self.optimizer.state

    @property
    def _decay_state(self) -> States:
        # Kept apart, since torch's optimizers create their state only where a parameter's is empty.
        return self._own_state

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        require_no_second_moment(group)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group to both optimizers. Its `weight_decay`, like its other decay options, is this one's."""
        options: Group = {key: param_group.get(key, default) for key, default in self._options.items()}
        self._check_added(param_group)
        if not as_rule(options["decay"]).in_gradient:
            require_lasting_shrink(self.optimizer, self.param_groups[-1])
        inner = {key: value for key, value in param_group.items() if key not in options}
        self.optimizer.add_param_group(inner | {"weight_decay": 0.0})
        self._adopt(self.param_groups[-1], options)

    def _options_for(self, group: Group) -> Group:
        """A group may carry options for `Decayed`, under names that the inner optimizer does not use."""
        if "step_index" in group:  # its options are those of another of wdd's optimizers
            return dict(self._options)
        names = self._options.keys() - self.optimizer.defaults.keys() - {"weight_decay"}
        return self._options | {key: group[key] for key in names if key in group}

    def _adopt(self, group: Group, options: Group) -> None:
        """Take over a group, and remember what the inner optimizer had under the names that are now ours."""
        self._inner_settings.append({key: group[key] for key in KEYS if key in group})
        group.update(options)
        self._start(group)

    @torch._disable_dynamo  # d is found in Python
    def step(self, closure: Closure | None = None) -> Any:
        """Run the closure, if there is one, then decay and update every parameter that has a gradient."""
        loss = evaluate(closure)
        is_dry_run, groups = self._is_dry_run(), self.param_groups
        with ExitStack() as afterwards:
            with torch.no_grad():
                buckets = [self._buckets(group) for group in groups]
                steps = () if is_dry_run else self._plan(buckets)
                for group, of_group, inner in zip(groups, buckets, self._inner_settings, strict=True):
                    inner = inner | self._decay(group, of_group, afterwards)
                    # The inner optimizer sees its own settings, with λ = 0, for the length of its step.
                    afterwards.callback(group.update, {key: group[key] for key in inner})
                    group.update(inner)
            has_l2 = any(bucket.l2 for of_group in buckets for bucket in of_group)
            step_after(self.optimizer, loss, closure and (_refuse_l2 if has_l2 else closure))
        if not is_dry_run:
            self._record(steps)
        return loss

    def _decay(self, group: Group, buckets: list[Bucket], afterwards: ExitStack) -> Group:
        """Decay a group now, or after the inner step, or return settings that make the inner step do it."""
        if settings := self._left_to_the_inner_step(group, buckets):
            return settings
        cautious, ignores_weights = group["cautious_decay"], ignores_the_weights(self.optimizer)
        for bucket in buckets:
            if bucket.l2:
                afterwards.enter_context(_l2_in_gradients(bucket, -1 if group.get("maximize") else 1))
            elif bucket.shrinks and (cautious or not ignores_weights):
                before = [param.clone() for param in bucket.params]
                if ignores_weights:
                    # A step from 0 leaves exactly the update. From θ, rounding could hide its sign.
                    torch._foreach_zero_(bucket.params)
                afterwards.callback(_shrink_after_update, bucket, before, cautious, from_zero=ignores_weights)
            elif bucket.shrinks:
                with centred(bucket):
                    shrink(bucket.params, bucket.share)
        return {}

    def _left_to_the_inner_step(self, group: Group, buckets: list[Bucket]) -> Group | None:
        """The settings, if there are any, under which the inner optimizer applies this step's decay."""
        settings = settings_that_shrink(self.optimizer, group)
        is_plain = len(buckets) == 1 and not (group["cautious_decay"] or buckets[0].anchors)
        if not (is_plain and settings):
            return None
        weight_decay = as_weight_decay(buckets[0].share, float(group["lr"]))
        return settings | {"weight_decay": weight_decay} if weight_decay else None

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optimizer.zero_grad(*args, **kwargs)

    @with_save_hooks
    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state, with the decay's beside it for each parameter."""
        packed = self.optimizer.state_dict()
        states, groups, indices = dict(packed.get("state", {})), [], count()
        for group in self.param_groups:
            groups.append(saved_group(group | {"params": [next(indices) for _ in group["params"]]}))
        for index, param in enumerate(params_of(self)):
            if param in self._own_state:
                states[index] = states.get(index, {}) | {"owed": 0.0} | self._own_state[param]
        return packed | {"state": states, "param_groups": groups}

    @with_load_hooks
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this class's state, or that of the inner optimizer from a run without `Decayed`."""
        groups, states = self._loaded_groups(state_dict), dict(state_dict["state"])
        own: States = defaultdict(dict)
        for group, saved, present in zip(groups, state_dict["param_groups"], self.param_groups, strict=False):
            if "decay" not in saved:  # its λ is the inner optimizer's
                group["weight_decay"] = present["weight_decay"]
        names = [name for group in groups for name in group["params"]]
        for name, param in zip(names, params_of(self), strict=False):
            state = dict(states.pop(name, {}))
            own[param] = {key: state.pop(key) for key in _STATE_KEYS if key in state}
            for key in own[param].keys() - {"owed"}:
                own[param][key] = own[param][key].to(param.device, param.dtype, copy=True)
            if state:
                states[name] = state
        for_inner = [saved_group(group) if "decay" in group else group for group in groups]
        self.optimizer.load_state_dict(state_dict | {"state": states, "param_groups": for_inner})
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update({key: loaded[key] for key in KEYS})
        self._own_state = own

    def __getstate__(self) -> dict[str, Any]:
        names = ("optimizer", "defaults", "_options", "_own_state", "_inner_settings")
        return {name: getattr(self, name) for name in names}


@contextmanager
def _l2_in_gradients(bucket: Bucket, sign: int) -> Iterator[None]:
    """Inside this block the gradients include λ·(θ − θ₀)."""
    originals = [grad.clone() for grad in bucket.grads]
    torch._foreach_copy_(bucket.grads, with_l2(bucket, sign * bucket.l2))
    yield
    torch._foreach_copy_(bucket.grads, originals)


@torch.no_grad()
def _shrink_after_update(bucket: Bucket, before: list[Tensor], cautious: bool, from_zero: bool) -> None:
    """Remove a share of the weights as they were `before` the inner optimizer's update.

    `from_zero` says that the weights were set to 0 for that update, so that they now hold only its move.
    """
    if not (cautious or bucket.anchors):
        torch._foreach_add_(bucket.params, before, alpha=-bucket.share)
        return
    # Undo the update, shrink, and redo it.
    updates = torch._foreach_neg(bucket.params) if from_zero else torch._foreach_sub(before, bucket.params)
    torch._foreach_copy_(bucket.params, before)
    torch._foreach_copy_(before, updates)
    with centred(bucket):
        shrink(bucket.params, bucket.share, before if cautious else None)
    torch._foreach_sub_(bucket.params, updates)


def _refuse_l2() -> None:
    raise InputError("decay l2 cannot follow an optimizer that computes the gradients again within its step")
