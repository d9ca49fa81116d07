"""A meter turns optimizer steps into tags. The tracker feeds it, and logs what it returns."""

import copy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from wdd.monitor.reading import Decay

Values = dict[str, float | None]  # None stands for a value that this step lacks
Finding = tuple[str, str]  # its kind, and its message


@dataclass
class StepRecord:
    """One step of one optimizer.

    Attributes:
        step: Its place on the step axis.
        optimizer: The optimizer's position among the run's.
        steps_per_epoch: How many steps that optimizer takes in an epoch, if the run has epochs.
        opens_epoch: It is the optimizer's first of an epoch, or the run has none.
        due: It is a logged step.
        rates_changed: An lr or a λ differs from the step before.
        applied: It was taken. A float16 scaler skips some.
        clipping: The factor by which clipping had shrunk the gradients when they were read; None if unknown.
        decays: Each parameter group's decay.
        disturbed: The groups whose weights something else has changed or replaced since the step before.
        tensors: What each meter or check measured on the device. `Meter.receive` gets it on the CPU.
        notes: What else each of them must remember until then.
    """

    step: int
    optimizer: int
    steps_per_epoch: float | None
    opens_epoch: bool
    due: bool = False
    rates_changed: bool = False
    applied: bool = False
    clipping: float | None = 1.0
    decays: list[Decay] = field(default_factory=list)
    disturbed: set[int] = field(default_factory=set)
    tensors: dict[Any, Any] = field(default_factory=dict)
    notes: dict[Any, Any] = field(default_factory=dict)


class Meter:
    """Measures some tags. Its state changes only in `receive`, so that a checkpoint never holds half a step.

    Attributes:
        findings: What it has found and the tracker has not yet reported.
    """

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix + "/" if prefix[-1:].isalnum() else prefix
        self.findings: list[Finding] = []
        self.reset()
        self.attach([], None)

    def attach(self, optimizers: list[Optimizer], model: nn.Module | None) -> None:
        self._optimizers, self._model = optimizers, model

    @property
    def latest(self) -> dict[str, float]:
        """The latest value of each tag."""
        return self._latest

    def reset(self) -> None:
        self._latest: dict[str, float] = {}
        self._state = self._fresh_state()

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._state | {"latest": self.latest})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = copy.deepcopy(state)
        self._latest = self._state.pop("latest")

    def publish(self, values: Values) -> dict[str, float]:
        """Update `latest`, and return the tags to log."""
        present = {self.prefix + tag: value for tag, value in values.items() if value is not None}
        for tag, value in values.items():
            if value is None:
                self._latest.pop(self.prefix + tag, None)
        self._latest.update(present)
        return present

    def _fresh_state(self) -> dict[str, Any]:
        """The state before the first step, as plain data that JSON can hold."""
        raise NotImplementedError

    def receive(self, record: StepRecord) -> Values:
        """Account for a finished step, and return its values if it is logged."""
        raise NotImplementedError

    def begin(self, is_late: bool) -> None:
        """The first step of this process comes next. `is_late`: the run has had others."""

    def before_step(self, record: StepRecord) -> None:
        """The optimizer is about to start on a logged step."""

    def read_gradients(self, optimizer: Optimizer, scale: Tensor | None) -> None:
        """These are the gradients of a logged step, times `scale`. A later call replaces this one."""

    def before_update(self, record: StepRecord) -> None:
        """The gradients of a logged step have been read, and the weights are still the old ones."""

    def after_step(self, record: StepRecord) -> None:
        """The weights are the new ones."""

    def end(self) -> None:
        """The run is over."""
