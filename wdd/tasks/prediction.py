"""What the shipped tasks share: a network that scores each class, trained by cross-entropy."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from wdd.data import load_data
from wdd.data.base import Data
from wdd.decay.schedules import DecaySchedule, Schedule
from wdd.errors import require
from wdd.optim import Adam
from wdd.tasks.task import Task


class Prediction(Task):
    """Each target is the index of a class or a token, and the network gives a score for every one.

    Args:
        label_smoothing: The share of each training target that is spread over all classes. Held-out data is
            scored without it, so that losses stay comparable.
    """

    def __init__(
        self,
        network: nn.Module,
        optimizer: Callable[[Iterable[nn.Parameter]], Optimizer] = Adam,
        schedule: Schedule | None = None,
        decay_schedule: DecaySchedule | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(network, optimizer, schedule, decay_schedule)
        self.label_smoothing = label_smoothing

    @classmethod
    def load_data(cls, settings: Any) -> Data:
        return load_data(settings)

    @classmethod
    def load_data_like(cls, settings: Any, facts: dict[str, Any]) -> Data:
        return load_data(settings, facts)

    @classmethod
    def network_inputs(cls, data: Data, settings: Any) -> dict[str, Any]:
        return {"num_classes": data.num_outputs}

    def check_outputs(self, inputs: Tensor, targets: Tensor, data: Data) -> None:
        logits = self(inputs)
        require(
            isinstance(logits, Tensor) and logits.shape == (*targets.shape, data.num_outputs),
            f"--model.network must return a score for each of the data's {data.num_outputs} classes, "
            f"not {tuple(logits.shape[1:]) if isinstance(logits, Tensor) else type(logits).__name__}",
        )

    def outputs_of(self, network: nn.Module, inputs: Tensor) -> Any:
        outputs = network(inputs)
        return getattr(outputs, "logits", outputs)  # Inception and Hugging Face's models wrap theirs

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        smoothing = self.label_smoothing if self.training else 0.0
        return nn.functional.cross_entropy(
            logits.flatten(0, -2), targets.flatten(), label_smoothing=smoothing
        )
