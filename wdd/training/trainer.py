"""Putting a Trainer together from the user's `--trainer.*` flags and wdd's own parts."""

from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    Checkpoint,
    EarlyStopping,
    GradientAccumulationScheduler,
    LearningRateFinder,
    ModelCheckpoint,
    ProgressBar,
    StochasticWeightAveraging,
    Timer,
)
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from wdd.callbacks import NormMonitor, WeightDecayMonitor
from wdd.config.run import RunConfig, task_class
from wdd.config.trainer import TrainerConfig
from wdd.errors import InputError, require
from wdd.training.cli import trainer_parts
from wdd.training.devices import placement
from wdd.training.resume.checkpoint_io import SafeCheckpointIO
from wdd.training.resume.lightning_internals import RunTrainer

_RESCHEDULING = (
    BatchSizeFinder,
    GradientAccumulationScheduler,
    LearningRateFinder,
    StochasticWeightAveraging,
)


def build_trainer(config: RunConfig, training: bool = True) -> RunTrainer:
    """A trainer with the user's callbacks and loggers, and the monitors unless the user has set them up."""
    try:
        trainer = RunTrainer(**_arguments(config, training))
    except InputError:
        raise
    except (MisconfigurationException, ValueError, TypeError, ImportError, RuntimeError) as error:
        raise InputError(f"--trainer: {error}") from None
    require(
        trainer.is_single_or_ddp,
        f"--trainer.strategy must be auto or ddp, not {config.trainer.strategy}",
    )
    max_seconds(config.trainer)  # which refuses a bad --trainer.max_time
    return trainer


def with_rank_count(config: RunConfig, trainer: RunTrainer) -> RunConfig:
    """The config with `devices: auto` spelled out, so that a repeat or a resume gets the same batch norm."""
    if config.trainer.devices == "auto" and trainer.num_devices == trainer.world_size > 1:
        return replace(config, trainer=replace(config.trainer, devices=trainer.num_devices))
    return config


def _arguments(config: RunConfig, training: bool) -> dict[str, Any]:
    given = vars(config.trainer) | trainer_parts(config.trainer)
    place, environment = placement(config.trainer)
    on_cuda = place["accelerator"] == "cuda"
    require(
        on_cuda or not given["sync_batchnorm"],
        "--trainer.sync_batchnorm needs CUDA GPUs, as torch's SyncBatchNorm does",
    )
    callbacks: list[Callback] = _as_list(given["callbacks"])
    if training:
        _check_callbacks(callbacks, task_class(config.task).metric, bool(getattr(config.data, "val_size", 0)))
    for monitor in (WeightDecayMonitor, NormMonitor) if training else ():
        if not any(isinstance(callback, monitor) for callback in callbacks):
            callbacks.append(monitor())
    plugins = _as_list(given["plugins"])
    for kind, default in ((CheckpointIO, SafeCheckpointIO()), (ClusterEnvironment, environment)):
        if not any(isinstance(plugin, kind) for plugin in plugins):
            plugins.append(default)
    loggers = [logger for logger in _as_list(given["logger"]) if not isinstance(logger, bool)]
    tunes_cudnn = on_cuda and not given["deterministic"]
    return {
        **given,
        **place,
        "callbacks": callbacks,
        "plugins": plugins,
        "logger": loggers or False,
        "benchmark": tunes_cudnn if given["benchmark"] is None else given["benchmark"],
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),
        "enable_model_summary": bool(given["enable_model_summary"]),
        "num_sanity_val_steps": given["num_sanity_val_steps"] or 0,
        "enable_autolog_hparams": False,
        "use_distributed_sampler": False,
        "val_check_interval": None,  # to Lightning, the stretch between two evaluations is an epoch
        "max_time": None,  # Lightning would end the run as if it had finished
    }


def _check_callbacks(callbacks: list[Callback], metric: str, has_val: bool) -> None:
    splits = ("train", "test", "val") if has_val else ("train", "test")
    tags = [f"{split}/{score}" for split in splits for score in dict.fromkeys(["loss", metric])]
    # A callback of the user's own may log other tags.
    all_known = all(type(each).__module__.startswith(("wdd.", "lightning.")) for each in callbacks)
    advice = "; --data.val_size adds val/loss and val/error" if metric == "error" and not has_val else ""
    for callback in callbacks:
        name = f"--trainer.callbacks: {type(callback).__name__}"
        require(
            not isinstance(callback, _RESCHEDULING),
            f"{name} changes the learning rate or the run's length, which wdd's schedule sets",
        )
        if all_known and isinstance(callback, EarlyStopping | ModelCheckpoint):
            require(
                callback.monitor in (None, "epoch", "step", *tags),
                f"{name} cannot monitor {callback.monitor}. Choose from {', '.join(tags)}{advice}",
            )


def max_seconds(trainer: TrainerConfig) -> float:
    """`--trainer.max_time` in seconds. Each launch has that long, and then saves and stops."""
    try:
        seconds = Timer(duration=trainer.max_time).time_remaining()
    except (MisconfigurationException, TypeError) as error:
        raise InputError(f"--trainer.max_time: {error}") from None
    require(seconds is None or seconds > 0, "--trainer.max_time must be above 0")
    return seconds or float("inf")


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
