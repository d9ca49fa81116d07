"""A run's TensorBoard events: one curve however often it is resumed, and a useful HParams tab."""

from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.tensorboard.summary import hparams

from wdd.config.flags import Flags
from wdd.config.run import RunConfig, task_class
from wdd.runs.folder import RunFolder

_COMPARED = ("test/loss", "train/loss", "decay/effective", "decay/kept", "weight_norm/total")


def start_logging(trainer: Trainer, config: RunConfig, folder: RunFolder, first_step: int) -> None:
    """Give the user's loggers the settings, and add the run's own TensorBoard logger."""
    for logger in trainer.loggers:
        logger.log_hyperparams(config.settings)
    if config.trainer.logger is not False:
        if trainer.is_global_zero:
            folder.backdate_event_files()
        events = EventLogger(folder.path, first_step)
        events.log_settings({"name": config.name} | config.settings, f"test/{task_class(config.task).metric}")
        trainer.loggers = [events, *trainer.loggers]


class EventLogger(TensorBoardLogger):
    """Writes straight into `folder`, and hides what an earlier attempt logged from `first_step` on."""

    def __init__(self, folder: Path, first_step: int) -> None:
        super().__init__(
            folder, name="", version="", default_hp_metric=False, purge_step=first_step, flush_secs=5
        )

    @property
    def log_dir(self) -> str:
        return self.save_dir  # Lightning's would expand any $ or ~ in the name

    @rank_zero_only
    def log_settings(self, settings: Flags, metric: str) -> None:
        """Unlike `log_hyperparams`, this puts no made-up first point on the compared curves."""
        values = {
            flag: value if isinstance(value, int | float) else str(value) for flag, value in settings.items()
        }
        for summary in hparams(values, dict.fromkeys((metric, *_COMPARED), 0.0)):
            self.experiment.file_writer.add_summary(summary)

    @rank_zero_only
    def save(self) -> None:
        """Flush. Lightning's would also write hparams.yaml, which config.yaml makes needless."""
        self.experiment.flush()
