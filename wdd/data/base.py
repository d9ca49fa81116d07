"""The interface through which training reads any data. A rank is one of a run's processes, as in DDP."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Batch(NamedTuple):
    """One rank's part of a batch, on that rank's device.

    The part's mean loss times `share`, averaged over the ranks, is the whole batch's mean loss.
    """

    inputs: Tensor
    targets: Tensor
    share: float


class Place(NamedTuple):
    """Which of a run's processes asks for batches, and on what device it wants them."""

    rank: int = 0
    world_size: int = 1
    device: torch.device = torch.device("cpu")


class Batches(Protocol):
    """Training batches. Each follows from the seed and its position alone, so a resume is exact."""

    def batch(self, epoch: int, index: int) -> Batch:
        """This rank's part of a batch. The parts add up to the same batch on any number of ranks."""

    def size(self, index: int) -> int:
        """The number of examples in the whole batch, over all ranks."""


class HeldOutBatches(Protocol):
    """Every held-out example once over all ranks. Each rank has as many batches; its last may be empty."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Batch]: ...


class Data(ABC):
    """A task's training and held-out examples.

    Attributes:
        fingerprint: A hash of the content, before any subset is taken. It is part of a run's identity.
        batches_per_epoch: None for data that has no epochs, whose runs are counted in steps.
        num_outputs: How many scores the network must give: the number of classes, or the vocabulary's size.
        held_out_sizes: The examples in each held-out split: "test", and "val" if there is one.
        summary: A run's opening lines, by label: what was read, and what was left out.
        facts: What a run records of its data, as JSON values. A loader that is given them prepares other
            files in the same way.
    """

    fingerprint: str
    batches_per_epoch: int | None
    num_outputs: int
    held_out_sizes: dict[str, int]
    summary: dict[str, str]
    facts: dict[str, Any]

    @abstractmethod
    def train_batches(self, seed: int, place: Place) -> Batches:
        """Refuses a batch size that is too small for the number of ranks."""

    @abstractmethod
    def held_out_batches(self, place: Place, split: str = "test") -> HeldOutBatches:
        """`split` is a key of `held_out_sizes`."""
