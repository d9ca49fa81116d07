"""What wdd's optimizers share: each group's rule gives a d at each step."""

import math
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wdd.decay.rules import Rule, Step, as_rule, checked_per_step
from wdd.errors import InputError, require
from wdd.optim.buckets import Bucket, States, bucketed, is_sharded, local
from wdd.optim.options import Group, check_options, layer_scale, loaded_group, peak_lr
from wdd.optim.shrink import settle

Closure = Callable[[], Any]


class DecayOptimizer(torch.optim.Optimizer):
    """One step is θ ← θ − d·m·(θ − θ₀) − lr·u.

    A subclass supplies the update u, and each group's rule supplies d, the share of the weights to remove.
    m is the mask of cautious decay, or else 1. θ₀ is the initial weights under `decay_toward="init"`, or
    else 0.

    A subclass's `step` calls `_buckets`, then `_plan`, then moves the weights, then calls `_record`.

    Attributes:
        last_steps: What each group's rule was given at the latest step.
    """

    last_steps: tuple[Step, ...] = ()

    def next_step(self, group: Group) -> Step:
        """What the group's rule will be given at the next step, apart from the second moment."""
        rates = float(group["weight_decay"]), peak_lr(group), float(group["lr"])
        return Step(*rates, None, group["step_index"], group["total_steps"])

    def anchor(self, param: Tensor) -> Tensor | None:
        """θ₀ under `decay_toward="init"`, once the parameter has taken a step."""
        return self._decay_state.get(param, {}).get("init")

    def check_group(self, group: Group) -> None:
        """Refuse settings that are out of range."""
        check_options(group)

    @property
    def _decay_state(self) -> States:
        """Where each parameter's decay state is kept: `owed`, `init` and `lost` (see `shrink.py`)."""
        return self.state

    def _check_added(self, param_group: Group) -> None:
        """Check a group that is about to be added, with the defaults for what it leaves out."""
        self.check_group(self.defaults | param_group)
        if "peak_lr" not in param_group:
            self._require_peak_fits(self.defaults | param_group, self.param_groups)

    def _require_peak_fits(self, new: Group, earlier: list[Group]) -> None:
        """The optimizer's `peak_lr` cannot be the peak of groups that start at different learning rates."""
        peak, lr = self.defaults["peak_lr"], float(new["lr"]) * layer_scale(new)
        if peak is None or not _reads_peak(as_rule(new["decay"]), Step.at_peak(1e-3, 1e-3), 2e-3):
            return
        for other in earlier:
            first = float(other["first_lr" if "first_lr" in other else "lr"]) * layer_scale(other)
            require(
                other["peak_lr"] != peak or first == lr,
                f"peak_lr {peak:g} would hold for groups that start at lr {first:g} and at lr {lr:g}: give "
                "each group its own peak_lr",
            )

    def _start(self, group: Group) -> None:
        """Give a new group its bookkeeping. One that is added in mid-run joins at the run's step."""
        group.setdefault("first_lr", float(group["lr"]))
        group.setdefault("step_index", self.param_groups[0].get("step_index", 0))

    def _create_state(self, group: Group, bucket: Bucket) -> None:
        """Create the state that the bucket's parameters lack."""
        if group["decay_toward"] == "init":
            for param, state in zip(bucket.params, bucket.states, strict=True):
                if "init" not in state or group["step_index"] == 0:
                    state["init"], state["lost"] = param.detach().clone(), torch.zeros_like(param)

    def _buckets(self, group: Group) -> list[Bucket]:
        buckets = bucketed(group["params"], self._decay_state)
        for bucket in buckets:
            if bucket.params[0].is_cuda and torch.cuda.is_current_stream_capturing():
                raise InputError(
                    "a CUDA graph would freeze the decay, which wdd's optimizers work out anew at each "
                    "step: call optimizer.step() outside the capture"
                )
            self._create_state(group, bucket)
            if is_sharded(bucket.params[0]):
                pairs: Any = zip(bucket.params, bucket.grads, strict=True)
                bucket.grads = local([grad.redistribute(placements=p.placements) for p, grad in pairs])
                bucket.params = local(bucket.params)
            if group["decay_toward"] == "init":
                bucket.anchors = bucket.column("init")
        return buckets

    def _is_dry_run(self) -> bool:
        """torch's distributed checkpoints take a step at lr 0 only to create state. It must not decay."""
        is_still = not any(group["lr"] for group in self.param_groups)
        return is_still and called_from("torch.distributed.checkpoint")

    def _plan(
        self, buckets: list[list[Bucket]], second_moment: Any = None, overflow: Tensor | None = None
    ) -> tuple[Step, ...]:
        """Ask each group's rule for d, and tell each bucket what to remove. No weight moves here."""
        rules = [as_rule(group["decay"]) for group in self.param_groups]
        steps = tuple(self.next_step(group) for group in self.param_groups)
        if second_moment is not None:
            steps = tuple(step._replace(second_moment=second_moment) for step in steps)
        # Every d is checked before any state changes.
        shares = [_share(*each) for each in zip(rules, steps, strict=True)] if any(buckets) else []
        for rule, step, share, of_group in zip(rules, steps, shares, buckets, strict=False):
            if overflow is not None and isinstance(share, Tensor):
                share = torch.where(overflow > 0, 0.0, share)
            for bucket in of_group:
                bucket.l2 = step.weight_decay if rule.in_gradient else 0.0
                if isinstance(share, Tensor) or share:
                    bucket.share, owed = settle(bucket.owed, share, bucket.params[0].dtype)
                    for state in bucket.states:
                        state["owed"] = owed
        return steps

    def _record(self, steps: tuple[Step, ...]) -> None:
        for group in self.param_groups:
            group["step_index"] += 1
        self.last_steps = steps

    def _loaded_groups(self, state_dict: dict[str, Any]) -> list[Group]:
        """The groups as they will be after loading. A torch optimizer counts its steps in the state."""
        saved, states = state_dict["param_groups"], state_dict["state"].values()
        counts = (state.get("step", 0) for state in states if isinstance(state, dict))
        taken = 0 if "step_index" in saved[0] else int(max(counts, default=0))
        groups = [loaded_group(*pair, taken) for pair in zip(self.param_groups, saved, strict=False)]
        return groups + saved[len(groups) :]  # torch refuses a different number of groups


def params_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def evaluate(closure: Closure | None) -> Any:
    """The closure's loss. It runs first, so that the gradients are those of the weights before decay."""
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def step_after(optimizer: torch.optim.Optimizer, loss: Any, closure: Closure | None) -> None:
    """Step an inner optimizer, where `closure` has already given `loss`.

    The closure runs again only if the optimizer calls it twice, as LBFGS does, or moves the weights before
    calling it, as SAM does.
    """
    if closure is None:
        optimizer.step()
        return

    def versions() -> list[int]:  # torch counts the changes to each tensor
        return [param._version for param in params_of(optimizer)]

    known_at: list[int] | None = versions()

    def closure_unless_known() -> Any:
        nonlocal known_at
        is_known, known_at = known_at == versions(), None
        return loss if is_known else closure()

    optimizer.step(closure_unless_known)


def called_from(package: str) -> bool:
    """Whether code of this package is among the callers. Some of torch's tools give no other sign."""
    frames = traceback.walk_stack(None)
    return any(frame.f_globals.get("__name__", "").startswith(package) for frame, _ in frames)


def _share(rule: Rule, step: Step) -> Any:
    """This step's d, the share of the weights to remove. One that cannot be right is refused."""
    if rule.needs_second_moment and step.weight_decay == 0:
        return 0.0
    is_past_peak = step.lr > step.peak_lr * (1 + 1e-6)  # schedulers overshoot by rounding
    if is_past_peak and _reads_peak(rule, step, step.lr):
        raise InputError(
            f"lr has risen to {step.lr:g}, above the peak of {step.peak_lr:g} that the {rule.name} rule "
            f"({rule.equation}) was using: pass the highest lr of the run as peak_lr=",
        )
    if rule.needs_second_moment and isinstance(step.second_moment, Tensor):
        # Checking d here would wait for the GPU. So a d of 1 or more makes the weights NaN instead.
        share: Any = rule.per_step(step)
        return torch.where(share < 1, share, math.nan)
    if rule.needs_second_moment and not math.isfinite(step.second_moment):
        return 0.0  # the gradients have diverged already, which is no fault of the setting
    return checked_per_step(rule, step)


def _reads_peak(rule: Rule, step: Step, other_peak: float) -> bool:
    """Whether d would be different with another peak learning rate."""
    step = step._replace(second_moment=1.0)  # the real one may be on the device
    return not math.isclose(rule.per_step(step), rule.per_step(step._replace(peak_lr=other_peak)))
