"""Where a training loop is, and which of its steps are logged. Each trainer has a subclass of `Loop`."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from wdd.monitor.wrappers import device_of


class Position(NamedTuple):
    """Where a loop is at its coming optimizer step.

    Attributes:
        step: The zero-based place on the step axis. Several optimizer steps may share one.
        interval: The number of steps between logged ones, or 0 for none.
        epoch: None if the loop has no epochs.
        epoch_length: In steps, if known.
        is_logged: The loop logs this step whatever the interval says.
    """

    step: int
    interval: int
    epoch: int | None = None
    epoch_length: float | None = None
    is_logged: bool = False

    @property
    def precedes_logged(self) -> bool:
        """Whether the step after this one ends an interval or opens an epoch."""
        ends_epoch = self.epoch_length and (self.step + 1) % self.epoch_length == 0
        return bool(ends_epoch or (self.interval and (self.step + 2) % self.interval == 0))


class Pace(NamedTuple):
    """One optimizer's latest step.

    Attributes:
        steps: How many steps it has taken, this one included.
        start: The place on the step axis at which that count began.
        step: This step's place on the axis, if known.
        epoch: Its epoch.
        rates: Each group's lr and λ.
        changed: They differ from those of the step before.
    """

    steps: int = 0
    start: int = 0
    step: int | None = None
    epoch: int | None = None
    rates: list[float] | None = None
    changed: bool = False

    def next(self, position: Position, rates: list[float]) -> "Pace":
        changed = self.rates is not None and rates != self.rates
        return Pace(self.steps + 1, self.start, position.step, position.epoch, rates, changed)

    def is_logged(self, position: Position, rates: list[float]) -> bool:
        """Whether the next step is logged."""
        previous, interval = position.step - 1 if self.step is None else self.step, position.interval
        if position.step == previous:  # it has stepped in this batch already
            return False
        return (
            not self.steps
            or position.is_logged
            or position.epoch != self.epoch
            # An optimizer that sits out some batches is logged at its first step past a multiple.
            or (interval > 0 and (position.step + 1) // interval > (previous + 1) // interval)
            or (rates != self.rates and not self.changed)  # a schedule by step keeps to the interval
        )

    def steps_per_epoch(self, position: Position) -> float | None:
        """A manually stepped optimizer may sit out batches, so this goes by how often it has stepped."""
        share = (self.steps + 1) / max(1, position.step + 1 - self.start)
        return position.epoch_length and position.epoch_length * share


class Loop(ABC):
    """A loop's position, loggers and loss scale.

    Attributes:
        is_main: This is the rank that logs and prints.
        first_step: The number by which the loop calls its first step.
        finishes_steps: It calls `Tracker.finish_steps` itself. Otherwise a step is finished as it returns.
        waits_to_log: A logged step waits for the device, so that its values are logged before the next step.
        scaler: What scales its loss under float16, if that is known.
    """

    is_main = True
    first_step = 0
    finishes_steps = False
    waits_to_log = False
    scaler: GradScaler | None = None

    @abstractmethod
    def position(self, steps_seen: int) -> Position:
        """`steps_seen` counts the steps of the optimizer in question, for a loop with no count of its own."""

    @abstractmethod
    def log(self, tags: dict[str, float], step: int) -> None: ...

    @abstractmethod
    def writers(self) -> list[Any]:
        """The TensorBoard writers, which get the dashboard and the findings."""

    def gradient_scale(self, optimizer: Optimizer) -> Tensor | None:
        """The loss scale that the gradients still carry."""
        if self.scaler is None or not self.scaler.is_enabled():
            return getattr(optimizer, "grad_scale", None)  # a scaler leaves it on a fused optimizer
        state = self.scaler._per_optimizer_states.get(id(optimizer))  # no public method tells
        if state and state["stage"] is OptState.UNSCALED:
            return None
        # Unlike `get_scale`, this does not wait for the device.
        return self.scaler.scale(torch.ones((), dtype=torch.float32, device=device_of(optimizer)))

    def clipping(self) -> float | None:
        """`StepRecord.clipping` for the current step. Not used if the loop `finishes_steps`."""
        return 1.0

    def has_begun(self, optimizer: Optimizer) -> bool:
        """Whether the run took steps before the coming one."""
        return self.position(0).step > 0
