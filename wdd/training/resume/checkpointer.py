"""When a run saves, and when it stops."""

import math
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

from wdd.config.run import RunConfig
from wdd.runs.folder import RunFolder
from wdd.training.epochs import EpochLog
from wdd.training.stopping import OUT_OF_TIME, Stopped, StopRequest, Vote
from wdd.training.trainer import max_seconds

_LEAST_SECONDS = 120
_TRAINING_PER_SAVING = 200  # so that saving takes at most 0.5% of the time


class Checkpointer(Checkpoint):
    """Keeps `last.ckpt`. It acts only after a whole step or a whole epoch, so that every resume is exact.

    Args:
        at_ends: Also save after the first epoch and after the last.
    """

    def __init__(
        self, config: RunConfig, folder: RunFolder, epochs: EpochLog, stop: StopRequest, at_ends: bool
    ) -> None:
        self._folder, self._epochs, self._stop, self._at_ends = folder, epochs, stop, at_ends
        # The time between checkpoints. None lets `_save` choose it, and infinity saves none.
        self._seconds = seconds = (
            math.inf if config.trainer.enable_checkpointing is False else config.checkpoint_seconds
        )
        self._due = time.monotonic() + (_LEAST_SECONDS if seconds is None else seconds)
        self._deadline = time.monotonic() + max_seconds(config.trainer)
        self._vote = Vote()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        for other in trainer.checkpoint_callbacks:
            # Its last.ckpt would replace the run's with a stale one, or one that cannot resume.
            if isinstance(other, ModelCheckpoint) and other.save_last:
                shared = Path(other.dirpath or "").resolve() == self._folder.checkpoint.parent.resolve()
                other.save_last = not trainer.strategy.broadcast(shared) and other.save_last

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        epoch_ends = trainer.is_last_batch or trainer.global_step == trainer.max_steps or trainer.stops_early
        if not epoch_ends and (batch_idx + 1) % trainer.accumulate_grad_batches == 0 and self._vote.is_due():
            # Reading a GPU's loss would wait for it, so there divergence is found at the epoch's end.
            diverged = outputs["loss"].is_cpu and not math.isfinite(outputs["loss"])
            self._act(trainer, save=False, diverged=diverged)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.global_step < self._epochs.length.total_steps:
            self._act(trainer, save=self._at_ends and trainer.current_epoch == 0, diverged=False)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._at_ends:
            self._save(trainer)

    def _act(self, trainer: Trainer, save: bool, diverged: bool) -> None:
        now = time.monotonic()
        exit_status = self._stop.exit_status or (OUT_OF_TIME if now > self._deadline else 0)
        save = save or now >= self._due or self._stop.wants_checkpoint
        exit_status, saves, has_diverged = self._vote.highest(trainer.strategy, exit_status, save, diverged)
        if has_diverged:
            self._epochs.checked_batch_scores(trainer)  # which raises Diverged, with the step
        if saves or exit_status:
            self._save(trainer)
        if exit_status:
            raise Stopped(exit_status, trainer.is_global_zero)

    def _save(self, trainer: Trainer) -> None:
        self._stop.wants_checkpoint = False
        if self._seconds == math.inf:
            return
        started = time.monotonic()
        trainer.save_checkpoint(self._folder.checkpoint, weights_only=False)
        if trainer.is_global_zero:
            self._folder.write_metrics(self._epochs.rows)
        cost = time.monotonic() - started
        spacing = max(_LEAST_SECONDS, _TRAINING_PER_SAVING * cost) if self._seconds is None else self._seconds
        self._due = time.monotonic() + spacing
