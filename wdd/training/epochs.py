"""A run's row of tags for each epoch, and noticing that it has diverged."""

import math
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import Tensor

from wdd.callbacks import NormMonitor, WeightDecayMonitor
from wdd.config.trainer import Length
from wdd.errors import require
from wdd.tasks.datamodule import DataModule
from wdd.tasks.task import Task
from wdd.training.stopping import Diverged


class EpochLog(Callback):
    """Keeps the rows of metrics.csv, and raises `Diverged` if a loss was not finite.

    It must follow the monitors in the list of callbacks, to read their values for the epoch.
    """

    def __init__(self, length: Length) -> None:
        self.length = length
        self.rows: list[dict[str, float]] = []

    def checked_batch_scores(self, trainer: Any) -> Tensor:
        """The scores of each batch so far in this epoch, over all ranks. Waits for the device."""
        task = trainer.lightning_module
        scores = task.over_all_ranks(task.batch_scores)
        for batch in (~scores[:, 0].isfinite()).nonzero()[:1, 0].tolist():
            steps_before = len(self.rows) * self.length.steps_per_epoch
            raise Diverged(steps_before + batch // trainer.accumulate_grad_batches)
        return scores

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.checked_batch_scores(trainer)
        tags = pl_module.close_epoch() | _taken_scores(trainer, pl_module)
        for callback in trainer.callbacks:
            if isinstance(callback, WeightDecayMonitor | NormMonitor):
                tags |= {tag: value for tag, value in callback.latest.items() if "layers/" not in tag}
        self.rows.append({"epoch": len(self.rows), "step": trainer.global_step - 1} | tags)

    def score_last_epoch(self, trainer: Trainer, task: Task, batches: DataModule) -> None:
        """A callback may end the run after an epoch that had no test pass."""
        require(self.rows, "--trainer.callbacks: a callback ended the run before its first step")
        if "test/loss" in self.rows[-1]:
            return
        loggers, trainer.loggers = trainer.loggers, []  # `validate` would log one step too late
        trainer.validate(task, datamodule=batches, verbose=False)
        self.rows[-1] |= (scores := _taken_scores(trainer, task))
        for logger in loggers:
            logger.log_metrics(scores, step=trainer.global_step - 1)
            logger.finalize("success")

    def decay_kept(self, trainer: Any) -> float | None:
        """The share of the weights' size that the applied decay has left, if the monitor could find it."""
        prefixes = [each.prefix for each in trainer.callbacks if isinstance(each, WeightDecayMonitor)]
        return self.rows[-1].get(f"{prefixes[0]}decay/kept")


def _taken_scores(trainer: Trainer, task: Task) -> dict[str, float]:
    """The held-out scores since the last call, which belong to one epoch only."""
    scores, task.held_out_scores = task.held_out_scores, {}
    if not all(math.isfinite(value) for value in scores.values()):
        raise Diverged(trainer.global_step - 1, "the test loss is not finite")
    return scores
