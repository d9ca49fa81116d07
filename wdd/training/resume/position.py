"""A run's position is three numbers: epoch, batch and step. Its batch and random state follow from them."""

import random
import time
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback

from wdd.config.run import RunConfig, task_class
from wdd.runs.formats import FORMAT
from wdd.runs.identity import Identity
from wdd.training.epochs import EpochLog

_OF_ONE_LAUNCH = ("trainer.default_root_dir", "trainer.max_time")


class Position(Callback):
    """Writes and reads wdd's part of a checkpoint, and seeds each step.

    Attributes:
        flags: The settings that a checkpoint holds.
    """

    def __init__(self, config: RunConfig, identity: Identity, epochs: EpochLog, started: float) -> None:
        self.flags = {
            flag: value for flag, value in config.chosen.items() if not flag.startswith(_OF_ONE_LAUNCH)
        }
        self._config, self._identity, self._epochs, self._started = config, identity, epochs, started

    @property
    def seconds(self) -> float:
        """The time that this run has taken, over all its resumes."""
        return time.monotonic() - self._started

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        """Dropout then draws the same numbers after a resume, and other numbers on each rank."""
        position = trainer.datamodule.position(trainer.current_epoch, batch_idx)
        entropy = [self._config.seed_everything, *position, trainer.global_rank]
        seed, device = int(np.random.SeedSequence(entropy).generate_state(1)[0]), pl_module.device
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        if self._identity.code != {}:  # only the user's own code would draw from these
            random.seed(seed)
            np.random.seed(seed)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        for logger in trainer.loggers:
            logger.save()  # a resume never logs these steps again
        config, data = self._config, trainer.datamodule.data
        checkpoint["wdd"] = {
            "format": FORMAT,
            "flags": self.flags,
            **vars(self._identity),
            "data_facts": data.facts,
            "network_inputs": task_class(config.task).network_inputs(data, config.data),
            "epochs": self._epochs.rows,
            "batch": len(pl_module.batch_scores),
            "batches_per_epoch": self._epochs.length.batches_per_epoch,
            "batch_scores": self._epochs.checked_batch_scores(trainer),
            "stopped_early": trainer.should_stop,
            "seconds": self.seconds,
        }

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        record = checkpoint["wdd"]
        self._epochs.rows = record["epochs"]
        self._started -= record["seconds"]
        trainer.should_stop = record["stopped_early"]
        trainer.datamodule.batches_to_skip = record["batch"]
        # The ranks' scores are summed, so the first rank carries the whole.
        scores = record["batch_scores"] * trainer.is_global_zero
        pl_module.batch_scores = list(scores.to(trainer.strategy.root_device))
