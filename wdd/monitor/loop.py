"""What the monitor needs to know of a training loop. Each trainer has a subclass of `Loop`."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer


class Position(NamedTuple):
    """Where a loop is at its coming optimizer step.

    Attributes:
        step: The zero-based place on the step axis. Several optimizer steps may share one.
        interval: Every this many steps are logged; none if it is 0.
        epoch: None if the loop has no epochs.
        epoch_length: In steps, if known.
        is_logged: The loop logs this step whatever the interval says.
    """

    step: int
    interval: int
    epoch: int | None = None
    epoch_length: float | None = None
    is_logged: bool = False


class Loop(ABC):
    """A loop's position, loggers and loss scale.

    Attributes:
        is_main: This is the rank that logs and prints.
        first_step: The number by which the loop calls its first step.
        finishes_steps: It calls `Tracker.finish_steps` itself. Otherwise a step is finished as it returns.
        waits_to_log: A logged step waits for the device, so that its values are logged before the next step.
    """

    is_main = True
    first_step = 0
    finishes_steps = False
    waits_to_log = False

    @abstractmethod
    def position(self, steps_seen: int) -> Position:
        """`steps_seen` counts the steps of the optimizer in question, for a loop with no count of its own."""

    @abstractmethod
    def log(self, tags: dict[str, float], step: int) -> None: ...

    @abstractmethod
    def writers(self) -> list[Any]:
        """The TensorBoard writers, which get the dashboard and the findings."""

    def gradient_scale(self, optimizer: Optimizer) -> Tensor | None:
        """The loss scale that the gradients still carry. A scaler leaves it on a fused optimizer."""
        return getattr(optimizer, "grad_scale", None)

    def has_begun(self, optimizer: Optimizer) -> bool:
        """Whether the run took steps before the coming one."""
        return self.position(0).step > 0
