"""A run's record: a row of tags for each epoch, and wdd's part of a checkpoint."""

import math
import time
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from wdd.callbacks import NormMonitor, WeightDecayMonitor
from wdd.config.flags import Flags
from wdd.runs.formats import FORMAT
from wdd.training.module import Classifier
from wdd.training.stopping import Diverged


class History(Callback):
    """Closes each epoch: logs its losses and errors, and raises `Diverged` if a loss was not finite.

    It must follow the monitors in the list of callbacks, to read their values for the epoch.
    """

    def __init__(self, module: Classifier, flags: Flags, started: float) -> None:
        self.epochs: list[dict[str, float]] = []
        self._module, self._flags, self._started = module, flags, started

    @property
    def seconds(self) -> float:
        """The time that this run has taken, over all its resumes."""
        return time.monotonic() - self._started

    def checked_batch_scores(self, trainer: Trainer) -> Tensor:
        """The loss and error of each batch so far in this epoch, over all ranks. Waits for the device."""
        module = self._module
        scores = trainer.strategy.reduce(
            module.batch_scores[: module.next_batch].clone(), reduce_op="sum"
        ).cpu()
        for batch in (~scores[:, 0].isfinite()).nonzero()[:1, 0].tolist():
            steps_before = len(self.epochs) * module.length.steps_per_epoch
            raise Diverged(steps_before + batch // trainer.accumulate_grad_batches)
        return scores

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        module, step = self._module, trainer.global_step - 1
        scores = self.checked_batch_scores(trainer).double()
        sizes = torch.full((len(scores),), float(module.flags["data.batch_size"]), dtype=torch.float64)
        if len(sizes) == len(trainer.train_dataloader):  # type: ignore[arg-type]
            sizes[-1] = len(module.data.train) - sizes[:-1].sum()
        train_loss, train_error = (sizes @ scores / sizes.sum()).tolist()
        tags = {"train/loss": train_loss, "train/error": train_error} | module.held_out_scores
        _log(trainer, tags)
        trainer.callback_metrics.update({tag: torch.tensor(value) for tag, value in tags.items()})
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, WeightDecayMonitor | NormMonitor):
                tags |= {tag: value for tag, value in callback.latest.items() if "layers/" not in tag}
        self.epochs.append({"epoch": len(self.epochs), "step": step} | tags)
        module.next_batch, module.held_out_scores = 0, {}

    def score_last_epoch(self, trainer: Trainer) -> None:
        """A callback may end the run after an epoch that had no test pass."""
        if "test/error" not in self.epochs[-1]:
            trainer.validate(self._module, verbose=False)
            _log(trainer, self._module.held_out_scores)
            self.epochs[-1] |= self._module.held_out_scores
            for logger in trainer.loggers:
                logger.finalize("success")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        module = self._module
        for logger in trainer.loggers:
            logger.save()  # a resume never logs these steps again
        checkpoint["wdd"] = {
            "format": FORMAT,
            "flags": self._flags,
            "data_fingerprint": module.data.fingerprint,
            "classes": list(module.data.classes),
            "epochs": self.epochs,
            "batch": module.next_batch,
            "batches_per_epoch": module.length.batches_per_epoch,
            "batch_scores": self.checked_batch_scores(trainer),
            "stopped_early": trainer.should_stop,
            "seconds": self.seconds,
        }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        state, module = checkpoint["wdd"], self._module
        self.epochs = state["epochs"]
        self._started -= state["seconds"]
        trainer.should_stop = state["stopped_early"]
        module.next_batch = state["batch"]
        if trainer.is_global_zero:  # the ranks' parts are summed, so one of them carries the whole
            module.batch_scores[: state["batch"]] = state["batch_scores"]


def _log(trainer: Trainer, tags: dict[str, float]) -> None:
    step = trainer.global_step - 1
    if not all(math.isfinite(value) for value in tags.values()):
        raise Diverged(step, "the test loss is not finite")
    for logger in trainer.loggers:
        logger.log_metrics(tags, step=step)
