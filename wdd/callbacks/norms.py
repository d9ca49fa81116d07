"""The monitor of the grad_norm/*, weight_norm/*, theorem1/* and layers/* tags."""

import math
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from wdd.callbacks import layers
from wdd.callbacks.monitor import Monitor, StepRecord, Values
from wdd.callbacks.scaling import gradient_scale
from wdd.monitor.products import inner_products


class _Measurement(NamedTuple):
    tensors: dict[str, Tensor]
    layers: list[layers.Layer]


class NormMonitor(Monitor):
    """Logs the norms of the weights and gradients, and Theorem 1's bound on the regularised gradient.

    Args:
        prefix: Put before every tag.
        per_layer: Also log each parameter's norms, relative update and angle. A logged step then holds a
            copy of the weights.
    """

    def __init__(self, prefix: str = "", per_layer: bool = False) -> None:
        super().__init__(prefix)
        self.per_layer = per_layer
        self._after_backward: dict[Optimizer, _Measurement] = {}
        self._old_weights: list[Tensor] = []
        self._layers: dict[int, list[layers.Layer]] = {}

    def _fresh_state(self) -> dict[str, Any]:
        return super()._fresh_state() | {"factors": {}, "parts": {}}

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Manual optimization clips before it steps, so the step's hook would come too late.
        if not pl_module.automatic_optimization:
            self._close_step()
            self._after_backward = {
                optimizer: self._measure(optimizer)
                for position, optimizer in enumerate(trainer.optimizers)
                if optimizer.param_groups and self._next_pace(position)[1]
            }

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        self._after_backward = {}

    def _before_step(self, record: StepRecord, optimizer: Optimizer) -> None:
        early = self._after_backward.pop(optimizer, None)
        if not record.due:
            return
        tensors, found = early or self._measure(optimizer)
        record.tensors |= tensors
        self._layers[record.index] = found
        self._old_weights = [layer.param.detach().clone() for layer in found]

    def _measure(self, optimizer: Optimizer) -> _Measurement:
        device = self._trainer.strategy.root_device
        sums = []
        for group in optimizer.param_groups:
            params = dict.fromkeys(group["params"])  # tied weights count once
            trained = inner_products(((p, p.grad) for p in params if p.grad is not None), device)
            idle = inner_products(((p, None) for p in params if p.grad is None), device)
            sums.append(torch.cat([trained, idle[:1]]))
        tensors = {"groups": torch.stack(sums)}
        found = layers.find(self._trainer.lightning_module, optimizer) if self.per_layer else []
        if found:
            tensors["layers"] = layers.gradient_products(found, device)
        if (scale := gradient_scale(self._trainer, optimizer)) is not None:
            tensors["gradient_scale"] = scale
        return _Measurement(tensors, found)

    def _after_step(self, record: StepRecord) -> None:
        if found := self._layers.get(record.index):
            device = self._trainer.strategy.root_device
            record.tensors["updates"] = layers.update_products(found, self._old_weights, device)
        self._old_weights = []

    def _receive(self, record: StepRecord, measured: dict[str, Any]) -> None:
        # Where lr = 0 makes Λ infinite, the regularised loss does not exist.
        factors = [None if d.effective == math.inf else d.effective for d in record.decays]
        previous = self._state["factors"].get(record.optimizer, [])
        self._state["factors"][record.optimizer] = factors
        found = self._layers.pop(record.index, None)
        if "groups" not in measured:
            return
        scale = measured.get("gradient_scale", 1.0) or math.nan  # endless overflows halve it to 0
        values = _norms(measured["groups"], scale, factors, previous)
        if not record.applied:  # the gradients overflowed
            del values["grad_norm/loss"], values["grad_norm/regularized"]
        if record.pace["opens_epoch"]:  # a bound belongs to its own step, and to no later epoch
            for tag in ("theorem1/bound", f"theorem1/bound/optimizer{record.optimizer}"):
                self.latest.pop(self.prefix + tag, None)
        if not record.pace["changed"]:
            del values["theorem1/bound"]
        if len(self._trainer.optimizers) > 1:
            own = {f"{tag}/optimizer{record.optimizer}": value for tag, value in values.items()}
            values = own | self._totals(record.optimizer, values)
        if found and record.applied:
            values |= layers.values(found, record.decays, measured["layers"], measured["updates"], scale)
        self._publish(values, record)

    def _totals(self, optimizer: int, values: Values) -> Values:
        """The norms over all optimizers, each time that every one of them has reported."""
        self._state["parts"][optimizer] = values
        if len(self._state["parts"]) < len(self._trainer.optimizers):
            return {}
        parts, self._state["parts"] = self._state["parts"].values(), {}
        totals: Values = {}
        for tag in dict.fromkeys(tag for part in parts for tag in part):
            # An optimizer whose lr stayed as it was adds nothing to the bound.
            norms = [part.get(tag, 0.0 if tag == "theorem1/bound" else None) for part in parts]
            totals[tag] = None if None in norms else math.hypot(*norms)
        return totals


def _norms(
    groups: list[list[float]], scale: float, factors: list[float | None], previous: list[float | None]
) -> Values:
    """The tags of one optimizer, from each group's ‖θ‖², θ·g and ‖g‖², and ‖θ‖² of its idle weights."""
    weights = gradients = 0.0
    regularized: list[float | None] = []
    jumps: list[float | None] = []
    for index, ((weight, product, gradient, idle), factor) in enumerate(zip(groups, factors, strict=True)):
        product, gradient = product / scale, gradient / scale**2
        weights, gradients = weights + weight + idle, gradients + gradient
        before = previous[index] if index < len(previous) else factor
        if weight == 0:  # nothing for Λ to act on, known or not
            factor = before = 0.0
        regularized.append(None if factor is None else gradient + factor * (2 * product + factor * weight))
        jump = None if factor is None or before is None else (factor - before) / 2
        jumps.append(None if jump is None else jump * jump * weight)  # ** would raise on overflow
    return {
        "grad_norm/loss": math.sqrt(gradients),
        "grad_norm/regularized": _root_of_sum(regularized),
        "weight_norm/total": math.sqrt(weights),
        "theorem1/bound": _root_of_sum(jumps),
    }


def _root_of_sum(squares: list[Any]) -> float | None:
    # Rounding can leave a sum that should be 0 just under it.
    return None if None in squares else math.sqrt(abs(sum(squares)))
