"""The refusals of `fit` that need neither its data nor its devices, for `--print_config`."""

import inspect
from dataclasses import replace
from pathlib import Path

from wdd.config.groups import forecasts
from wdd.config.run import TASKS, RunConfig
from wdd.data.settings import NAMED_SOURCES, SOURCE_NAMES, steps_per_epoch
from wdd.errors import InputError, require
from wdd.tasks.networks import build_network, find_factory
from wdd.training.optimizers import build_optimizer
from wdd.training.trainer import build_trainer


def on_any_machine(config: RunConfig) -> RunConfig:
    """The config on one CPU, to check its other trainer flags on a machine that will not run it."""
    trainer = replace(
        config.trainer, accelerator="cpu", devices=1, num_nodes=1, precision="32-true", sync_batchnorm=False
    )
    return replace(config, trainer=trainer)


def check_without_data(config: RunConfig) -> None:
    build_trainer(on_any_machine(config))
    if network := config.model.network:
        try:
            inspect.signature(find_factory(network)).bind_partial(**config.model.network_args)
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise InputError(f"--model.network {network} cannot be built: {error}") from None
    if config.task not in TASKS:
        return
    if config.optimizer and config.groups:  # the number of classes changes no parameter's name
        offered = {"num_classes": 2, "context": 2}
        build_optimizer(config, build_network(str(network), config.model.network_args, offered))
    data = config.data
    require(
        data.source in SOURCE_NAMES or Path(data.source).exists(),
        f"--data.source {data.source} does not exist",
    )
    if config.optimizer and config.task == "text":
        forecasts(config, config.trainer.length(None))
    elif config.optimizer and (images := data.train_size or NAMED_SOURCES.get(data.source)):
        room = NAMED_SOURCES.get(data.source, images + data.val_size) - data.val_size
        require(
            (data.train_size or 2) <= room,
            f"--data.train_size and --data.val_size are too many for {data.source}",
        )
        images = min(images, room)
        forecasts(config, config.trainer.length(steps_per_epoch(images, data.batch_size)))
