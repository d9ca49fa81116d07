"""One run from start to end. `wdd fit`, `wdd.fit` and a sweep's workers all come through `train`."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities.exceptions import MisconfigurationException

from wdd.config.arguments import python_layers
from wdd.config.groups import forecasts
from wdd.data.base import Data
from wdd.decay.rules import DecayTooStrongError
from wdd.errors import InputError
from wdd.runs.code import reload_edited
from wdd.runs.folder import Result
from wdd.runs.identity import Identity
from wdd.tasks.datamodule import DataModule
from wdd.training.capture import Execution
from wdd.training.cli import forget_signatures
from wdd.training.console import Console, print_ending, print_resume
from wdd.training.epochs import EpochLog
from wdd.training.events import start_logging
from wdd.training.launch import Launch, read_launch
from wdd.training.outcome import result_of
from wdd.training.process import tuned_process
from wdd.training.resume.checkpointer import Checkpointer
from wdd.training.resume.folder import opened_folder
from wdd.training.resume.position import Position
from wdd.training.stopping import Diverged, Stopped, StopRequest
from wdd.training.task import build_task, load_data, ranks_that_matter, require_fits_machine
from wdd.training.trainer import build_trainer, with_rank_count
from wdd.training.trial import refusing_failed_allocations

ConfigSource = str | PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class FitResult(Result):
    """The fields of a run's result.json, and the folder that it lies in."""

    folder: Path


def fit(
    config: ConfigSource | list[ConfigSource], flags: Mapping[str, Any] | None = None
) -> FitResult | None:
    """`wdd fit` from Python. Under DDP, the ranks other than the first get None.

    Args:
        config: A config's path, shipped name or content, or a list of these to stack.
        flags: Dotted flags that go on top, such as `{"trainer.max_epochs": 5}`.

    Raises:
        ValueError: Where the command would refuse its input.
        Stopped: After Ctrl-C or SIGTERM, with a checkpoint saved.
    """
    launch = read_launch(python_layers(config, flags or {}))
    if reload_edited(launch.config.named_code):
        forget_signatures()
        launch = read_launch(python_layers(config, flags or {}))
    with tuned_process():
        return train(launch, StopRequest())


@refusing_failed_allocations()
def train(
    launch: Launch, stop: StopRequest, data: Data | None = None, keep_checkpoint: bool = True
) -> FitResult | None:
    """Train, resume or do nothing, as the run's folder requires."""
    started = time.monotonic()

    # Build every part first, so that whatever is refused leaves no folder behind.
    trainer = build_trainer(launch.config)
    config = with_rank_count(launch.config, trainer)
    data = data or load_data(config)
    length = config.trainer.length(data.batches_per_epoch)
    expected_decay = forecasts(config, length)
    task = build_task(config, data)  # the network, the loss, and how to make the optimizer
    require_fits_machine(config, task, data, trainer)
    batches = DataModule(data, config.seed_everything, stretch=length.batches_per_epoch)
    identity = Identity.of(config, data.fingerprint, ranks_that_matter(config, task, data, trainer))

    with opened_folder(launch, identity, length, leads=trainer.is_global_zero) as start, stop.listening():
        folder = start.folder
        if start.result:
            if trainer.is_global_zero:
                print("This run has already ended.")
                print_ending(start.result, folder)
            return FitResult(**vars(start.result), folder=folder.path)

        # What `fit` adds to Lightning's loop. The monitors are among the trainer's callbacks already.
        execution = Execution(config.model.cuda_graph, config.model.compile)
        epochs = EpochLog(length)
        position = Position(config, start.identity, epochs, started)
        checkpointer = Checkpointer(config, folder, epochs, stop, at_ends=keep_checkpoint)
        trainer.callbacks += [execution, epochs, position, checkpointer]
        if trainer.is_global_zero:
            folder.write_config(config.as_dict())
            trainer.callbacks.append(Console(config, data, expected_decay, epochs))
        start_logging(trainer, config, folder, start.step)

        # Each step is `Task.training_step`, then the optimizer's, which applies the decay rule.
        diverged = None
        trainer.precision_plugin.convert_module(task)  # or float64 weights would be loaded into float32
        try:
            trainer.fit(task, datamodule=batches, ckpt_path=start.checkpoint, weights_only=True)
            epochs.score_last_epoch(trainer, task, batches)
        except MisconfigurationException as error:
            raise InputError(f"--trainer: {error}") from None
        except Diverged as error:
            diverged = error
        except DecayTooStrongError as error:  # a rule that reads the gradients can get there at any step
            diverged = Diverged(trainer.global_step, str(error))
        except Stopped:
            if trainer.is_global_zero:
                print_resume(folder, position.flags)
            raise
        if not trainer.is_global_zero:
            return None

        result = result_of(
            config, start.identity, trainer, epochs, execution.path, position.seconds, diverged
        )
        folder.write_metrics(epochs.rows)
        folder.write_result(result)
        if not keep_checkpoint:
            folder.remove_checkpoint()
        print_ending(result, folder, diverged.cause if diverged else "")
        return FitResult(**vars(result), folder=folder.path)
