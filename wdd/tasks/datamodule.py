"""The DataModule of any task."""

import os
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningDataModule

from wdd.data.base import Batch, Batches, Data, HeldOutBatches, Place


class DataModule(LightningDataModule):
    """Hands a `Data` to Lightning. Batches are built on the device, and each rank gets its part of them.

    Args:
        seed: Of the order and the augmentation. By default that of `lightning.seed_everything`, or 0.
        stretch: For data that has no epochs: how many batches Lightning is to treat as an epoch.

    Attributes:
        batches_to_skip: Where the next epoch starts. A resume sets it.
    """

    def __init__(self, data: Data, seed: int | None = None, stretch: int = 1000) -> None:
        super().__init__()
        self.data = data
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", "0")) if seed is None else seed
        self.counts_steps = data.batches_per_epoch is None
        self.batches_per_epoch = data.batches_per_epoch or stretch
        self.batches_to_skip = 0

    def position(self, epoch: int, index: int) -> tuple[int, int]:
        """Where a batch lies in the data's own order, which must not depend on the length of a stretch."""
        return (0, epoch * self.batches_per_epoch + index) if self.counts_steps else (epoch, index)

    def train_dataloader(self) -> "Epochs":
        return Epochs(self, self.data.train_batches(self.seed, self._place()))

    def val_dataloader(self) -> list[HeldOutBatches]:
        """The test split, then the validation split if there is one."""
        return [self.data.held_out_batches(self._place(), split) for split in self.data.held_out_sizes]

    def test_dataloader(self) -> HeldOutBatches:
        return self.data.held_out_batches(self._place())

    def transfer_batch_to_device(self, batch: Batch, device: Any, dataloader_idx: int) -> Batch:
        return batch  # it is there already

    def _place(self) -> Place:
        trainer = self.trainer
        return (
            Place(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
            if trainer
            else Place()
        )


class Epochs:
    """What Lightning iterates over: the batches of the trainer's current epoch."""

    def __init__(self, source: DataModule, batches: Batches) -> None:
        self._source, self.batches = source, batches

    def __len__(self) -> int:
        return self._source.batches_per_epoch

    def __iter__(self) -> Iterator[Batch]:
        source: Any = self._source
        epoch = source.trainer.current_epoch if source.trainer else 0
        accumulation = source.trainer.accumulate_grad_batches if source.trainer else 1
        first, source.batches_to_skip = source.batches_to_skip, 0
        for index in range(first, len(self)):
            batch = self.batches.batch(*source.position(epoch, index))
            if accumulation > 1:
                batch = batch._replace(share=batch.share * self._weight(index, accumulation))
            yield batch

    def _weight(self, index: int, accumulation: int) -> float:
        """Lightning divides each batch's loss by `accumulation`. This makes it the batch's share of the step.

        The two differ at an epoch's end, where the last batch is short and the last step has fewer batches.
        """
        start = index - index % accumulation
        end = min(start + accumulation, len(self), int(self._source.trainer.num_training_batches))  # type: ignore[union-attr]
        examples = sum(self.batches.size(other) for other in range(start, end))
        return accumulation * self.batches.size(index) / examples
