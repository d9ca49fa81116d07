"""Data for a task of your own, from tensors that fit in memory."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from wdd.data.base import Data, Place
from wdd.data.memory import keep_near, send
from wdd.data.order import OrderedBatches, ShuffledBatches
from wdd.data.settings import steps_per_epoch
from wdd.errors import require

Examples = tuple[Tensor, Tensor]


class TensorData(Data):
    """Examples in tensors, shuffled each epoch and shared between ranks as images are.

    Args:
        train: The inputs and the targets, with one example in each row.
        held_out: The inputs and the targets that a run is scored on.
        batch_size: Examples in a step, over all devices together.

    >>> inputs = torch.randn(100, 8)
    >>> targets = inputs.sum(dim=1, keepdim=True)
    >>> data = TensorData((inputs[:80], targets[:80]), (inputs[80:], targets[80:]), batch_size=32)
    >>> data.batches_per_epoch, data.train_batches(0, Place()).batch(epoch=0, index=2).inputs.shape
    (3, torch.Size([16, 8]))
    """

    def __init__(self, train: Examples, held_out: Examples, batch_size: int) -> None:
        require(
            type(batch_size) is int and batch_size >= 1,
            f"TensorData's batch_size must be a whole number of at least 1, not {batch_size!r}.",
        )
        self.train, self.held_out = _checked(train, "train"), _checked(held_out, "held_out")
        self.batch_size = batch_size
        for name, one, other in zip(("inputs", "targets"), self.train, self.held_out, strict=True):
            require(
                one.shape[1:] == other.shape[1:],
                f"TensorData's {name} have the shape {list(one.shape)} in train, but {list(other.shape)} in "
                "held_out. They may differ only in the number of rows.",
            )
        count, held_out_count = len(self.train[0]), len(self.held_out[0])
        # No flag holds this batch size, so it reaches the run's identity through the fingerprint.
        self.fingerprint = _fingerprint(*self.train, *self.held_out, torch.tensor([batch_size]))
        self.batches_per_epoch = steps_per_epoch(count, batch_size)
        self.num_outputs = _num_outputs(self.train[1], self.held_out[1])
        self.held_out_sizes = {"test": held_out_count}
        self.summary = {"data": f"{count:,} training and {held_out_count:,} held-out examples"}
        self.facts = {"train_examples": count, "test_examples": held_out_count}

    def train_batches(self, seed: int, place: Place) -> ShuffledBatches:
        return _TensorBatches(self.train, self.batch_size, seed, place)

    def held_out_batches(self, place: Place, split: str = "test") -> OrderedBatches:
        inputs, targets = (keep_near(tensor, place.device) for tensor in self.held_out)

        def examples(part: slice) -> Examples:
            # Copies, so that a network that works in place leaves the data alone.
            return send(inputs[part].clone(), place.device), send(targets[part].clone(), place.device)

        return OrderedBatches(self.held_out_sizes[split], self.batch_size, place, examples)


class _TensorBatches(ShuffledBatches):
    def __init__(self, examples: Examples, batch_size: int, seed: int, place: Place) -> None:
        super().__init__(len(examples[0]), batch_size, seed, place)
        self._tensors = [keep_near(tensor, place.device) for tensor in examples]

    def _start_epoch(self, order: np.ndarray, random: np.random.RandomState) -> None:
        self._orders = [send(torch.from_numpy(order), tensor.device) for tensor in self._tensors]

    def _examples(self, part: slice) -> Examples:
        inputs, targets = (
            send(tensor.index_select(0, order[part]), self._place.device)
            for tensor, order in zip(self._tensors, self._orders, strict=True)
        )
        return inputs, targets


def _checked(examples: Examples, name: str) -> Examples:
    require(
        isinstance(examples, tuple | list) and len(examples) == 2,
        f"TensorData's {name} must be a pair: (inputs, targets).",
    )
    inputs, targets = (torch.atleast_1d(torch.as_tensor(tensor)).detach().cpu() for tensor in examples)
    require(
        len(inputs) == len(targets) > 0,
        f"TensorData's {name} has {len(inputs):,} inputs and {len(targets):,} targets. It needs as many of "
        "each, and at least one.",
    )
    return inputs, targets


def _num_outputs(*targets: Tensor) -> int:
    """The number of values in a floating-point target, or else the number of classes."""
    if targets[0].is_floating_point() or targets[0].is_complex():
        return targets[0][0].numel()
    return max(int(each.max()) for each in targets) + 1


def _fingerprint(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype} {list(tensor.shape)}".encode())
        values = tensor.clone(memory_format=torch.contiguous_format).flatten()
        digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]
