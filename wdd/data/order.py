"""Which examples make up each batch, and which of them each rank takes."""

from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from wdd.data.base import Batch, Place
from wdd.data.settings import steps_per_epoch
from wdd.errors import require


def seeded(seed: int, *stream: int) -> np.random.RandomState:
    """A private generator. RandomState's streams, unlike Generator's, are the same in every NumPy."""
    return np.random.RandomState(np.random.PCG64(np.random.SeedSequence(seed % 2**64, spawn_key=stream)))


def rank_part(start: int, stop: int, place: Place) -> tuple[slice, float]:
    """A rank's slice of the examples from `start` to `stop`, and its `Batch.share`.

    >>> [rank_part(10, 15, Place(rank, world_size=2)) for rank in (0, 1)]
    [(slice(10, 13, None), 1.2), (slice(13, 15, None), 0.8)]
    """
    size, extra = divmod(stop - start, place.world_size)
    first = start + place.rank * size + min(place.rank, extra)
    size += place.rank < extra
    return slice(first, first + size), size * place.world_size / (stop - start)


def require_enough_for_ranks(batch_size: int, place: Place, each: int) -> None:
    require(
        batch_size >= each * place.world_size,
        f"--data.batch_size {batch_size} is shared by {place.world_size} devices, and each needs {each}. "
        f"Give at least {each * place.world_size}.",
    )


class ShuffledBatches:
    """Batches that pass over all examples once an epoch, in an order that follows from the seed and epoch.

    A subclass gives `_start_epoch` and `_examples`.
    """

    def __init__(self, count: int, batch_size: int, seed: int, place: Place) -> None:
        self._count, self._batch_size, self._seed, self._place = count, batch_size, seed, place
        self._epoch: int | None = None

    def __len__(self) -> int:
        return steps_per_epoch(self._count, self._batch_size)

    def size(self, index: int) -> int:
        """The number of examples in the whole batch, over all ranks."""
        if not 0 <= index < len(self):
            raise IndexError(f"An epoch has {len(self)} batches, so there is no batch {index}.")
        return self._count - index * self._batch_size if index == len(self) - 1 else self._batch_size

    def batch(self, epoch: int, index: int) -> Batch:
        """This rank's part of the epoch's batch number `index`."""
        start, size = index * self._batch_size, self.size(index)
        if epoch != self._epoch:
            random = seeded(self._seed, epoch)
            self._start_epoch(random.permutation(self._count), random)
            self._epoch = epoch
        # Batch norm needs two examples on each rank, so every rank takes all of a smaller batch.
        place = self._place if size >= 2 * self._place.world_size else Place()
        part, share = rank_part(start, start + size, place)
        return Batch(*self._examples(part), share)

    def _start_epoch(self, order: np.ndarray, random: np.random.RandomState) -> None:
        """Take an epoch's order, and draw any further random choices for it."""
        raise NotImplementedError

    def _examples(self, part: slice) -> tuple[Tensor, Tensor]:
        """The inputs and targets at these positions of the epoch's order."""
        raise NotImplementedError


class OrderedBatches:
    """Every example once over all ranks, in order. Each rank has as many batches; its last may be empty."""

    def __init__(
        self, count: int, batch_size: int, place: Place, examples: Callable[[slice], tuple[Tensor, Tensor]]
    ) -> None:
        step = max(batch_size, place.world_size)
        self._parts = [
            rank_part(start, min(start + step, count), place)[0] for start in range(0, count, step)
        ]
        self._examples = examples

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Batch]:
        return (Batch(*self._examples(part), 1.0) for part in self._parts)
