"""From a command line to a checked, complete description of one run."""

import logging
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.warnings import PossibleUserWarning

from wdd.config.arguments import Layer, config_flags, read_layers
from wdd.config.flags import Flags, nested, section, stack
from wdd.data import DataSettings
from wdd.data.settings import NAMED_SOURCES
from wdd.decay.length import DEFAULT_EPOCHS
from wdd.decay.schedules import Schedule
from wdd.decay.settings import schedule_of
from wdd.errors import InputError, require
from wdd.runs.folder import RunFolder
from wdd.runs.identity import defining_settings, identity
from wdd.training.checkpoint_io import read_checkpoint
from wdd.training.checks import check_argument, check_flags
from wdd.training.cli import Argument, RunCLI, default_config, show_help
from wdd.training.devices import launcher, precision_of, tune_process
from wdd.training.network import ModelSettings
from wdd.training.optimizers import check_optimizer, names_rule_class
from wdd.training.trust import is_inert

_PLACEMENT = ("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy")


@dataclass
class Setup:
    """One run's settings, with every default filled in."""

    cli: RunCLI
    config: dict[str, Any]
    flags: Flags
    defaults: Flags
    run_dir: Path | None = None
    checkpoint_path: Path | None = None

    @property
    def settings(self) -> Flags:
        return defining_settings(self.flags)

    @property
    def chosen(self) -> Flags:
        """The flags that are not at their defaults."""
        return {flag: value for flag, value in self.flags.items() if value != self.defaults.get(flag)}

    @property
    def schedule(self) -> Schedule:
        return schedule_of(self.flags)

    @property
    def data(self) -> DataSettings:
        return DataSettings(**section(self.flags, "data"))

    @property
    def model(self) -> ModelSettings:
        return ModelSettings(**self.config["model"])

    def identity(self, fingerprint: str) -> str:
        return identity(self.settings, self.defaults, fingerprint)


def read_setup(argv: list[str], training: bool = True) -> Setup:
    """Read the arguments of `fit`, or of `test`."""
    show_help(argv)
    actions = [word for word in argv if word.startswith("--print_config")]
    layers = read_layers([word for word in argv if word not in actions])
    layers.insert(0, Layer({"name": next((layer.name for layer in layers if layer.name), "run")}))
    run_dir, checkpoint = _take_path(layers, "run_dir"), _take_path(layers, "ckpt_path")
    require(not (run_dir and checkpoint), "--run_dir resumes by itself: give it or --ckpt_path, not both")
    if run_dir and (not training or not any("optimizer" in layer.flags for layer in layers)):
        checkpoint = RunFolder(run_dir).checkpoint
    require(
        training or checkpoint, "--ckpt_path is needed: without one there are no trained weights to score"
    )
    if checkpoint:
        layers[0] = _stored_layer(checkpoint, stack(layer.flags for layer in layers[1:]), training)
    setup = resolve(layers, actions, training)
    setup.run_dir, setup.checkpoint_path = run_dir, checkpoint
    return setup


def _take_path(layers: list[Layer], flag: str) -> Path | None:
    """Remove a flag that belongs to this launch, not to the run's config, and return its last value."""
    path = [None, *(layer.flags.pop(flag) for layer in layers if flag in layer.flags)][-1]
    # An unset shell variable must not start the run over.
    require(path != "", f"--{flag} is empty: give it a path, or leave it out")
    return None if path is None else Path(str(path)).expanduser()


def _stored_layer(checkpoint: Path, given: Flags, training: bool) -> Layer:
    """The settings in a checkpoint, which the user's own go on top of."""
    stored = read_checkpoint(checkpoint)["wdd"]["flags"]
    if not training:
        wanted = ("name", "model", "data", "trainer.precision")
        stored = {flag: value for flag, value in stored.items() if str(flag).startswith(wanted)}
    if launcher():
        stored = {flag: value for flag, value in stored.items() if flag not in _PLACEMENT}
    if "optimizer" in given:  # the first command over again, which must not append its callbacks twice
        stored = {flag: value for flag, value in stored.items() if f"{flag}+" not in given}
    for flag, value in stored.items():
        require(
            is_inert(flag, value) or any(key == flag or key.startswith(f"{flag}.") for key in given),
            f"{checkpoint} sets --{flag} to {value!r:.200}, which could run any code.\n"
            "If you trust the run, add --config with its config.yaml.",
        )
    return Layer({flag: value for flag, value in stored.items() if is_inert(flag, value)}, str(checkpoint))


def resolve(layers: Sequence[Layer], actions: Sequence[str] = (), training: bool = True) -> Setup:
    """Stack, parse, complete and check some layers of flags."""
    _prepare_process()
    arguments = _arguments(layers)
    given = {argument.flag: argument.value for argument in arguments}
    require(
        not training or actions or given.get("optimizer"),
        "no optimizer is chosen: start from a config, such as --config adamw.yaml",
    )
    cli = RunCLI(arguments, actions)
    config = cli.as_dict()
    # The parser would read text such as "1e3" as a number.
    config["model"]["network_args"] = given.get("model.network_args") or {}
    _complete(config)
    flags = config_flags(config)
    defaults = config_flags(default_config(flags.get("optimizer"))) | {"optimizer": None}
    for argument in arguments:
        check_argument(argument, defaults)
    setup = Setup(cli, config, flags, defaults)
    try:
        check_flags(flags)
        if training:
            check_optimizer(flags)
    except InputError as error:
        flag, _, cause = str(error).removeprefix("--").partition(" ")
        culprit = next((argument for argument in reversed(arguments) if argument.flag == flag), None)
        raise culprit.refusal(cause) if culprit else error from None
    return setup


def _prepare_process() -> None:
    tune_process()
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in ("profilers", "callbacks.early_stopping"):  # these speak only when asked to
        logging.getLogger(f"lightning.pytorch.{name}").setLevel(logging.INFO)
    # Lightning's guesses at what might be wrong are about loaders and launchers that wdd manages itself.
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec.*")


def _arguments(layers: Sequence[Layer]) -> list[Argument]:
    """wdd's own flags stacked, with each class before its arguments; then the trainer's, in their order."""
    own = stack(
        {flag: value for flag, value in layer.flags.items() if not flag.startswith("trainer.")}
        for layer in layers
    )
    origins = {flag: layer.origin for layer in layers for flag in layer.flags}
    for flag, origin in origins.items():
        require(
            origin or flag.startswith("trainer.") or flag.rstrip(".0123456789") in own or flag in own,
            f"--{flag} comes before another class is chosen, and would be lost: give it afterwards",
        )
    whole = {}
    if names_rule_class(own):
        rule_arguments = section(own, "optimizer.decay")
        whole["optimizer.decay"] = {"class_path": own["optimizer.decay"], "init_args": rule_arguments}
    if network_args := nested(own, "model.network_args"):
        whole["model.network_args"] = network_args
    parts = tuple(f"{flag}." for flag in whole)
    own = {flag: value for flag, value in own.items() if not flag.startswith(parts)} | whole
    arguments = [Argument(flag, own[flag], origins.get(flag, "")) for flag in sorted(own)]
    for layer in layers:
        trainer = {flag: value for flag, value in layer.flags.items() if flag.startswith("trainer.")}
        arguments += [Argument(flag, value, layer.origin) for flag, value in trainer.items()]
    for argument in arguments:
        if argument.flag in ("config", "schedule", "model", "data", "trainer"):
            raise argument.refusal(f"cannot be {argument.text!r} here")
    return arguments


def _complete(config: dict[str, Any]) -> None:
    """Settle what depends on the machine or the folder, so that the config alone repeats the run."""
    trainer, data = config["trainer"], config["data"]
    trainer["precision"] = precision_of(config_flags({"trainer": trainer}))
    if trainer["fast_dev_run"]:
        steps = int(trainer["fast_dev_run"])
        trainer |= {"fast_dev_run": False, "max_epochs": 1, "max_steps": steps, "enable_checkpointing": False}
    if trainer["max_epochs"] is None:
        trainer["max_epochs"] = DEFAULT_EPOCHS if trainer["max_steps"] == -1 else -1
    if isinstance(trainer["callbacks"], dict):
        trainer["callbacks"] = [trainer["callbacks"]]
    if config["seed_everything"] is True:
        config["seed_everything"] = 0
    config["name"] = str(config["name"])
    if data["source"] not in ("", *NAMED_SOURCES):
        data["source"] = os.path.realpath(os.path.expanduser(str(data["source"])))  # noqa: PTH111
    if data["cache_dir"]:
        data["cache_dir"] = str(Path(str(data["cache_dir"])).expanduser().absolute())
