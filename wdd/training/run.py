"""One run from start to end, as `fit` and a sweep's workers both do it."""

import math
import platform
import time
from contextlib import ExitStack
from pathlib import Path

import lightning
import torch
import torchvision
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from wdd import __version__
from wdd.data import ImageData, load_images
from wdd.decay.forecast import Forecast
from wdd.decay.rules import DecayTooStrongError
from wdd.decay.wording import line
from wdd.errors import InputError, require
from wdd.runs.folder import Result, RunFolder
from wdd.training import resume
from wdd.training.assembly import build_trainer, max_seconds
from wdd.training.capture import Execution
from wdd.training.checkpoint_io import read_checkpoint
from wdd.training.checkpointer import Checkpointer
from wdd.training.console import Console, print_ending, print_resume
from wdd.training.devices import device_name
from wdd.training.events import EventLogger
from wdd.training.history import History
from wdd.training.length import forecast_of
from wdd.training.module import Classifier
from wdd.training.setup import Setup
from wdd.training.stopping import Diverged, Stopped, StopRequest
from wdd.training.trust import is_inert

_OF_ONE_LAUNCH = ("trainer.default_root_dir", "trainer.max_time")


def fit_run(
    setup: Setup, stop: StopRequest, data: ImageData | None = None, keep_checkpoint: bool = True
) -> Result | None:
    """Train, resume or do nothing, as the run's folder requires. Returns the result on rank 0.

    Raises:
        Stopped: After a signal, with a checkpoint saved.
    """
    run = _Run(setup, data)
    folder, leads = resume.existing_folder(setup), run.trainer.is_global_zero
    with ExitStack() as held:
        if folder and not folder.has_ended and leads:
            held.enter_context(resume.claimed(folder))
        if folder and folder.has_ended:
            result = folder.read_result()
            resume.require_same_run(
                setup, run.data.fingerprint, result.settings, result.data_fingerprint, folder.path
            )
            if leads:
                print("This run has already ended.")
                print_ending(result, folder)
            return result
        checkpoint = folder.checkpoint if folder and folder.checkpoint.exists() else setup.checkpoint_path
        first_step = run.step_of(checkpoint) if checkpoint else 0
        if not folder and leads:
            folder = resume.new_folder(setup)
            held.enter_context(resume.claimed(folder))
        # The other ranks write nothing, so they need not know where a new run goes.
        return run.train(folder or RunFolder(Path()), checkpoint, first_step, stop, keep_checkpoint)


class _Run:
    """Everything that can be built, and so refused, before a folder is made."""

    def __init__(self, setup: Setup, data: ImageData | None) -> None:
        started = time.monotonic()
        self.setup, self.trainer, self.max_seconds = setup, build_trainer(setup), max_seconds(setup)
        self.data = data or load_images(setup.data)
        self.module = Classifier(setup, self.data)
        self.module.check(self.trainer.world_size)
        self.module.check_device(self.trainer.strategy.root_device, self.trainer.world_size)
        self.forecast: Forecast | None = forecast_of(setup.flags, self.module.length)
        _record_ranks(setup, self.trainer)
        self.stored_flags = {
            flag: value for flag, value in setup.chosen.items() if not flag.startswith(_OF_ONE_LAUNCH)
        }
        self.execution = Execution(setup.model.cuda_graph, setup.model.compile)
        self.history = History(self.module, self.stored_flags, started)

    def step_of(self, path: Path) -> int:
        """The step that a checkpoint continues from, if it is one of this run's."""
        checkpoint = read_checkpoint(path)
        state = checkpoint["wdd"]
        resume.require_same_run(
            self.setup, self.data.fingerprint, state["flags"], state["data_fingerprint"], path
        )
        resume.require_resumable(checkpoint, self.trainer.accumulate_grad_batches, path)
        return checkpoint["global_step"]

    def train(
        self,
        folder: RunFolder,
        checkpoint: Path | None,
        first_step: int,
        stop: StopRequest,
        keep_checkpoint: bool,
    ) -> Result | None:
        trainer, flags = self.trainer, self.setup.flags
        saves = flags["trainer.enable_checkpointing"] is not False
        checkpointer = Checkpointer(
            folder,
            self.history,
            stop,
            seconds=flags["checkpoint_seconds"] if saves else math.inf,
            at_ends=keep_checkpoint,
            max_seconds=self.max_seconds,
        )
        trainer.callbacks += [self.execution, self.history, checkpointer]  # type: ignore[attr-defined]
        diverged = None
        with stop.listening():
            self._open(folder, first_step)
            try:
                trainer.fit(self.module, ckpt_path=checkpoint and checkpoint.absolute(), weights_only=True)
                self.history.score_last_epoch(trainer)
            except MisconfigurationException as error:
                raise InputError(f"--trainer: {error}") from None
            except Diverged as error:
                diverged = error
            except DecayTooStrongError as error:  # a rule that reads the gradients can get there at any step
                diverged = Diverged(trainer.global_step, str(error))
            except Stopped:
                if trainer.is_global_zero:
                    print_resume(
                        folder, needs_config=not all(is_inert(*item) for item in self.stored_flags.items())
                    )
                raise
            return self._close(folder, diverged, keep_checkpoint) if trainer.is_global_zero else None

    def _open(self, folder: RunFolder, first_step: int) -> None:
        trainer, setup = self.trainer, self.setup
        if trainer.is_global_zero:
            folder.write_config(setup.config)
            folder.put_events_in_the_past()
            wants_bar = setup.flags["trainer.enable_progress_bar"] is not False
            console = Console(self.forecast, self.history, wants_bar and not trainer.progress_bar_callback)
            trainer.callbacks.append(console)  # type: ignore[attr-defined]
        for logger in trainer.loggers:
            logger.log_hyperparams(setup.settings)
        if setup.flags["trainer.logger"] is not False:
            events = EventLogger(folder.path, first_step)
            events.log_settings({"name": setup.flags["name"]} | setup.settings)
            trainer.loggers = [events, *trainer.loggers]

    def _close(self, folder: RunFolder, diverged: Diverged | None, keep_checkpoint: bool) -> Result:
        setup, epochs = self.setup, self.history.epochs
        errors = [row["test/error"] for row in epochs if "test/error" in row]
        final = {} if diverged else epochs[-1]
        result = Result(
            status="diverged" if diverged else "finished",
            name=setup.flags["name"],
            identity=setup.identity(self.data.fingerprint),
            final_test_metric=final.get("test/error"),
            lowest_test_metric=None if diverged else min(errors),
            final_test_loss=final.get("test/loss"),
            final_test_error=final.get("test/error"),
            lowest_test_error=None if diverged else min(errors),
            final_val_error=final.get("val/error"),
            diverged_step=diverged.step if diverged else None,
            steps=self.trainer.global_step,
            steps_per_epoch=self.module.length.steps_per_epoch,
            decay_kept=self.forecast.kept if self.forecast else None,
            seconds=round(self.history.seconds, 3),
            device=device_name(self.trainer.strategy.root_device, self.trainer.world_size),
            precision=setup.flags["trainer.precision"],
            execution=self.execution.path,
            data_source=Path(setup.flags["data.source"]).name,
            data_fingerprint=self.data.fingerprint,
            versions=_versions(),
            settings=setup.settings,
        )
        folder.write_metrics(epochs)
        folder.write_result(result)
        if not keep_checkpoint:
            folder.remove_checkpoint()
        print_ending(result, folder, diverged.cause if diverged else "")
        return result


def _record_ranks(setup: Setup, trainer: Trainer) -> None:
    """A repeat or a resume needs the same number of ranks for the same batch statistics."""
    if setup.flags["trainer.devices"] == "auto" and trainer.num_devices == trainer.world_size > 1:
        setup.flags["trainer.devices"] = setup.config["trainer"]["devices"] = trainer.num_devices


def _versions() -> dict[str, str]:
    libraries = {library.__name__: str(library.__version__) for library in (torch, torchvision, lightning)}
    return {"wdd": __version__, "python": platform.python_version(), **libraries}


def score_checkpoint(setup: Setup) -> bool:
    """Print a checkpoint's loss and error on the held-out images. False if the loss is not finite."""
    assert setup.checkpoint_path is not None
    trainer, data = build_trainer(setup, training=False), load_images(setup.data)
    checkpoint = read_checkpoint(setup.checkpoint_path)
    require(
        checkpoint["wdd"]["classes"] == list(data.classes),
        f"--data.source {setup.flags['data.source']} has other classes than {setup.checkpoint_path}",
    )
    module = Classifier(setup, data)
    try:
        module.load_state_dict(checkpoint["state_dict"], assign=True)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise InputError(f"--model.network does not match {setup.checkpoint_path}: {cause}") from None
    trainer.callbacks.append(Execution())  # type: ignore[attr-defined]
    trainer.validate(module, verbose=False)
    scores = module.held_out_scores
    if not trainer.is_global_zero:
        return True
    if math.isfinite(scores["test/loss"]):
        print(line("weights", f"after {checkpoint['global_step']:,} steps"))
        print(line("test error", f"{scores['test/error']:.2%} of {len(data.test):,} images"))
        print(line("test loss", f"{scores['test/loss']:.4f}"))
    return math.isfinite(scores["test/loss"])
