"""The meter of the grad_norm/*, weight_norm/*, theorem1/* and layers/* tags."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wdd.monitor import layers
from wdd.monitor.meter import Meter, StepRecord, Values
from wdd.monitor.products import inner_products
from wdd.monitor.reading import Decay
from wdd.monitor.wrappers import device_of, is_wdds, is_zero, stepper_of


class NormMeter(Meter):
    """The norms of the weights, of the loss's gradient g, and of the regularised gradient g + Λθ.

    When Λ jumps, the paper's Theorem 1 says that the last is at least ½·‖(the jump)·θ‖ before or after it.
    """

    def __init__(self, prefix: str = "", per_layer: bool = False) -> None:
        super().__init__(prefix)
        self.per_layer = per_layer

    def attach(self, optimizers: list[Optimizer], model: nn.Module | None) -> None:
        super().attach(optimizers, model)
        self._gradients: dict[Optimizer, tuple[dict[str, Tensor], list[layers.Layer]]] = {}

    def _fresh_state(self) -> dict[str, Any]:
        """For each optimizer: its groups' Λ at its last step, and its norms while they await the others'."""
        return {"factors": {}, "parts": {}}

    def read_gradients(self, optimizer: Optimizer, scale: Tensor | None) -> None:
        tensors = {
            "groups": torch.stack([_group_sums(optimizer, i) for i in range(len(optimizer.param_groups))])
        }
        found = layers.find(self._model, optimizer) if self.per_layer else []
        if found:
            tensors["layers"] = layers.gradient_products(found, device_of(optimizer))
        for index, group in enumerate(optimizer.param_groups):
            if group.get("maximize"):  # the loss that it descends is −ℓ
                tensors["groups"][index, 1] *= -1
        if scale is not None:
            tensors["scale"] = scale.clone()
        self._gradients[optimizer] = tensors, found

    def before_update(self, record: StepRecord) -> None:
        record.tensors[self], found = self._gradients.pop(self._optimizers[record.optimizer])
        record.notes[self] = found, [layer.param.detach().clone() for layer in found]

    def after_step(self, record: StepRecord) -> None:
        found, old_weights = record.notes.get(self, ([], []))
        if found:
            device = device_of(self._optimizers[record.optimizer])
            record.tensors[self]["updates"] = layers.update_products(found, old_weights, device)
            old_weights.clear()

    def receive(self, record: StepRecord) -> Values:
        factors, key = [_factor(decay) for decay in record.decays], str(record.optimizer)
        previous, self._state["factors"][key] = self._state["factors"].get(key, []), factors
        if self not in record.tensors:
            return {}
        measured = {name: tensor.tolist() for name, tensor in record.tensors[self].items()}
        loss_scale = measured.get("scale", 1.0) or math.nan  # endless overflows halve it to 0
        scale = record.clipping and record.clipping * loss_scale
        values = _norms(measured["groups"], scale or 1.0, factors, previous)
        if not (record.applied and scale):  # the gradients overflowed, or were clipped by an unknown factor
            del values["grad_norm/loss"], values["grad_norm/regularized"]
        if record.opens_epoch:  # `latest` must not carry a bound into an epoch that had none
            for tag in ("theorem1/bound", f"theorem1/bound/optimizer{key}"):
                self.latest.pop(self.prefix + tag, None)
        if not record.rates_changed:
            del values["theorem1/bound"]
        if len(self._optimizers) > 1:
            own = {f"{tag}/optimizer{key}": value for tag, value in values.items()}
            values = own | self._totals(key, values)
        if record.applied and "updates" in measured:
            found = record.notes[self][0]
            values |= layers.values(found, record.decays, measured["layers"], measured["updates"], scale)
        return values

    def _totals(self, optimizer: str, values: Values) -> Values:
        """The norms over all optimizers, each time that every one of them has reported."""
        self._state["parts"][optimizer] = values
        if len(self._state["parts"]) < len(self._optimizers):
            return {}
        parts, self._state["parts"] = self._state["parts"].values(), {}
        totals: Values = {}
        for tag in dict.fromkeys(tag for part in parts for tag in part):
            # An optimizer whose lr stayed as it was adds nothing to the bound.
            norms = [part.get(tag, 0.0 if tag == "theorem1/bound" else None) for part in parts]
            totals[tag] = None if None in norms else math.hypot(*norms)
        return totals


def _factor(decay: Decay) -> float | None:
    """Λ, if a regularised loss exists. It does not where lr = 0 makes Λ infinite, or under cautious decay."""
    factor = decay.effective
    return None if factor == math.inf or (factor and decay.cautious) else factor


@torch.no_grad()
def _group_sums(optimizer: Optimizer, index: int) -> Tensor:
    """‖x‖², x·g and ‖g‖² of the weights that have a gradient, and ‖θ‖² of all.

    x is θ − θ₀ under decay toward the initial weights, and otherwise θ.
    """
    group, device = optimizer.param_groups[index], device_of(optimizer)
    params = dict.fromkeys(group["params"])  # tied weights count once
    trained = [param for param in params if param.grad is not None]
    stepper: Any = stepper_of(optimizer, index)[0]
    if group.get("decay_toward") == "init" and is_wdds(stepper):
        anchors = ((p, stepper.anchor(p)) for p in trained)  # None before the first step
        # One tensor at a time, so that no copy of the model exists.
        each = (
            inner_products([(p - (p if anchor is None else anchor), p.grad)], device) for p, anchor in anchors
        )
        sums = sum(each, inner_products([], device))
        if is_zero(optimizer):  # θ₀ of most weights is on other ranks
            sums[:2] = math.nan
        return torch.cat([sums, inner_products(((p, None) for p in params), device)[:1]])
    sums = inner_products(((p, p.grad) for p in trained), device)
    idle = inner_products(((p, None) for p in params if p.grad is None), device)
    return torch.cat([sums, sums[:1] + idle[:1]])


def _norms(
    groups: list[list[float]], scale: float, factors: list[float | None], previous: list[float | None]
) -> Values:
    """The tags of one optimizer, from each group's sums."""
    weights = gradients = 0.0
    regularized: list[float | None] = []
    jumps: list[float | None] = []
    for index, ((decayed, product, gradient, weight), factor) in enumerate(zip(groups, factors, strict=True)):
        product, gradient = product / scale, gradient / scale**2
        weights, gradients = weights + weight, gradients + gradient
        before = previous[index] if index < len(previous) else factor
        if decayed == 0:  # nothing for Λ to act on, known or not
            factor = before = 0.0
        elif math.isnan(decayed) and not math.isnan(weight):  # θ − θ₀ is unknown
            factor = None
        regularized.append(None if factor is None else gradient + factor * (2 * product + factor * decayed))
        jump = None if factor is None or before is None else (factor - before) / 2
        jumps.append(None if jump is None else jump * jump * decayed)  # ** would raise on overflow
    return {
        "grad_norm/loss": math.sqrt(gradients),
        "grad_norm/regularized": _root_of_sum(regularized),
        "weight_norm/total": math.sqrt(weights),
        "theorem1/bound": _root_of_sum(jumps),
    }


def _root_of_sum(squares: list[Any]) -> float | None:
    # Rounding can leave a sum that should be 0 just under it.
    return None if None in squares else math.sqrt(abs(sum(squares)))
