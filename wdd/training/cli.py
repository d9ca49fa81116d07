"""The LightningCLI. It describes every flag, and reads those that name classes, which takes torch."""

import inspect
import json
import os
import re
from argparse import ArgumentError
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, OptimizerCallable
from torch.optim import Optimizer

import wdd.optim  # noqa: F401  so that a bare "Adam" is seen to be ambiguous
from wdd.config.arguments import Layer, naming_files, stack_layers
from wdd.config.fields import not_a_setting, parse, require_value, wrong_type
from wdd.config.files import as_text
from wdd.config.flags import Flags
from wdd.config.groups import INHERITED, group_settings
from wdd.config.optimizer import ClassConfig, OptimizerConfig
from wdd.config.run import TASKS, GroupConfig, ModelConfig, RunConfig, data_settings_of
from wdd.config.trainer import PARTS, TrainerConfig
from wdd.data.settings import SOURCE_NAMES
from wdd.decay.rules import Rule
from wdd.decay.schedules import DecaySchedule, Schedule
from wdd.errors import InputError
from wdd.tasks.networks import expected_normalisation
from wdd.training.devices import accelerator_of, precision_of
from wdd.training.optimizers import check_optimizer


class RunCLI(LightningCLI):
    """Only a parser: `fit` builds the trainer itself, and a run seeds itself when it starts."""

    def __init__(self, task: str = "images") -> None:
        self._task = task
        super().__init__(
            run=False,
            seed_everything_default=False,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={"prog": "wdd fit", "exit_on_error": False, "allow_abbrev": False},
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        described = {"name", "task", "checkpoint_seconds"}
        parser.add_class_arguments(
            RunConfig, skip=RunConfig.__annotations__.keys() - described, instantiate=False
        )
        parser.add_subclass_arguments(
            Optimizer, "optimizer", skip={"params", "optimizer"}, instantiate=False, fail_untyped=False
        )
        parser.add_class_arguments(Schedule, "schedule", instantiate=False)
        parser.add_class_arguments(DecaySchedule, "decay_schedule", instantiate=False)
        parser.add_class_arguments(GroupConfig, "groups.NAME", instantiate=False)
        parser.add_class_arguments(ModelConfig, "model", instantiate=False)
        parser.add_class_arguments(data_settings_of(self._task), "data", instantiate=False)
        parser.add_class_arguments(Trainer, "trainer", instantiate=False, fail_untyped=False)
        parser.set_defaults({"seed_everything": 0, "groups.NAME.match": []})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.get_defaults()

    def _set_seed(self) -> None: ...

    def instantiate_classes(self) -> None: ...


@cache
def _parser(task: str = "images") -> LightningArgumentParser:
    return RunCLI(task).parser


def show_help(argv: list[str]) -> None:
    """Print and exit if a flag asks for help: with every setting, or with one class's arguments."""
    for at, word in enumerate(argv):
        flag, _, attached = word.partition("=")
        if re.fullmatch(r"--((schedule|decay_schedule|groups|model|data|trainer)\.)?help", flag):
            task = argv[argv.index("--task") + 1] if "--task" in argv[:-1] else "images"
            _parser(task).parse_args(["--help"])
        if re.fullmatch(r"--.+\.help", flag):
            named = [attached] if attached else [word for word in argv[at + 1 :][:1] if word[:1] != "-"]
            try:
                _parser().parse_args([flag, *(named or (["wdd.Adam"] if flag == "--optimizer.help" else []))])
            except ArgumentError as error:
                raise InputError(f"{flag}: {_cause(error)}") from None


def complete_config(layers: Sequence[Layer], needs_optimizer: bool = True) -> RunConfig:
    """The checked config of some layers, with all that depends on this machine or folder spelled out.

    It changes nothing in the process, beyond importing the classes that the config names.
    """
    with naming_files(layers):
        flags = stack_layers(layers)
        for flag, value in flags.items():
            if "pytorch_lightning." in (text := as_text(value) if flag.startswith("trainer.") else ""):
                raise InputError(
                    f"--{flag}: write {text.replace('pytorch_lightning.', 'lightning.pytorch.')}"
                )
        config = RunConfig.read(flags)
        if config.task == "images":
            expected = expected_normalisation(str(config.model.network), config.model.network_args)
            unset = {name: value for name, value in expected.items() if f"data.{name}" not in flags}
            config = replace(config, data=replace(config.data, **unset))
        trainer = replace(config.trainer, precision=precision_of(config.trainer), **_trainer_parts(layers))
        config = replace(
            config,
            optimizer=config.optimizer and _complete_optimizer(config.optimizer),
            groups={
                name: replace(group, optimizer=group.optimizer and _complete_optimizer(group.optimizer, True))
                for name, group in config.groups.items()
            },
            data=_with_full_paths(config.data) if config.task in TASKS else config.data,
            trainer=trainer,
        )
        if needs_optimizer:
            group_settings(config)  # which refuses a config that has none
        for optimizer in config.optimizers:
            check_optimizer(optimizer, trains_on_cpu=accelerator_of(trainer) == "cpu")
    return config


def _with_full_paths(data: Any) -> Any:
    """So that config.yaml repeats the run from any folder."""
    is_named = data.source in SOURCE_NAMES
    return replace(
        data,
        source=data.source if is_named else os.path.realpath(os.path.expanduser(data.source)),  # noqa: PTH111
        cache_dir=data.cache_dir and str(Path(data.cache_dir).expanduser().absolute()),
    )


def _complete_optimizer(
    given: OptimizerConfig, inherits: bool = False, is_inner: bool = False
) -> OptimizerConfig:
    """With its full path, typed arguments and defaults. One that `inherits` gets none for `INHERITED`."""
    try:
        blank = parse(OptimizerCallable, f"--value={given.path}")
    except ArgumentError as error:
        raise InputError(f"--{given.flag} cannot be {given.path!r}: {_cause(error)}") from None
    path, defaults = blank.class_path, dict(vars(blank.init_args)) if "init_args" in blank else {}
    if is_inner and "weight_decay" in defaults:
        defaults["weight_decay"] = 0.0  # the wrapper applies the decay
    known = list(defaults)
    if inherits:
        defaults = {name: value for name, value in defaults.items() if name not in INHERITED}
    arguments = dict(defaults)
    for name, value in given.arguments.items():
        flag = f"{given.flag}.{name}"
        if isinstance(value, OptimizerConfig):
            arguments[name] = _complete_optimizer(value, inherits, is_inner=True)
        elif name not in known:
            inner = [f"{given.flag}.optimizer.{name}"] if given.inner else []
            raise not_a_setting(flag, (f"{given.flag}.{other}" for other in known), likely=inner)
        elif isinstance(value, ClassConfig):
            arguments[name] = _complete_rule(value)
        else:
            require_value(flag, value, defaults.get(name))
            arguments[name] = _typed_argument(path, name, value, flag)
    return OptimizerConfig(given.flag, path, arguments, defaults, tuple(known))


def _typed_argument(path: str, name: str, value: Any, flag: str) -> Any:
    try:
        parsed = parse(OptimizerCallable, f"--value={path}", f"--value.init_args.{name}={as_text(value)}")
    except ArgumentError:
        parameter = inspect.signature(resolve_name(path)).parameters.get(name)
        is_annotated = parameter and parameter.annotation is not parameter.empty
        raise wrong_type(
            flag, value, parameter.annotation if parameter and is_annotated else object
        ) from None
    return vars(parsed.init_args)[name]


def _complete_rule(rule: ClassConfig) -> ClassConfig:
    try:
        parsed = parse(Rule, f"--value={as_text(rule.as_dict())}")
    except ArgumentError as error:
        raise InputError(f"--{rule.flag} cannot be {rule.path!r}: {_cause(error)}") from None
    return ClassConfig(
        rule.flag, parsed.class_path, parsed.init_args.as_dict() if "init_args" in parsed else {}
    )


def _trainer_parts(layers: Sequence[Layer]) -> Flags:
    """The callbacks, loggers and so on, as plain values. Their flags count in order: `+=` appends."""
    parts = {}
    for part in PARTS:
        words = tuple(
            f"--{flag}={as_text(value)}"
            for layer in layers
            for flag, value in layer.flags.items()
            if re.match(rf"trainer\.{part}\b", flag)
        )
        if any(not word.endswith(("=null", "=auto")) for word in words):
            parts[part] = json.loads(_dumped(part, words))
    return parts


@cache
def _dumped(part: str, words: tuple[str, ...]) -> str:
    try:
        dumped = _parser().dump(_parser().parse_args(words), "json", skip_unset=False, skip_validation=True)
    except ArgumentError as error:
        raise InputError(f"--trainer.{part}: {_cause(error)}") from None
    value = json.loads(dumped)["trainer"][part]
    return json.dumps([value] if part == "callbacks" and isinstance(value, dict) else value)


def forget_signatures() -> None:
    """What was read of the classes' arguments is stale once a module is reloaded."""
    parse.cache_clear()
    _dumped.cache_clear()


def trainer_parts(trainer: TrainerConfig) -> dict[str, Any]:
    """New instances of the callbacks, loggers and other classes that the trainer's flags name."""
    parts = {part: getattr(trainer, part) for part in PARTS}
    if named := {part: value for part, value in parts.items() if isinstance(value, dict | list)}:
        try:
            built = _parser().instantiate(_parser().parse_object({"trainer": deepcopy(named)})).trainer
        except ValueError as error:
            raise InputError(f"--trainer: {_cause(error)}") from None
        parts |= {part: built[part] for part in named}
    return parts


def _cause(error: Exception) -> str:
    """jsonargparse reports every type that it tried, over dozens of lines. This is the line that helps."""
    report = re.sub(r'Parser key "(\w+)":\s+(?=Expected)', r"\1: ", str(error))
    lines = [line.strip(" -") for line in report.splitlines() if not line.rstrip().endswith(":")]
    other_types = ("Does not validate", "Subtypes", "Expected a <class")
    cause = next((line for line in lines if not line.startswith(other_types)), lines[-1])
    return re.sub(
        r"^Type .*? class: |<class '([\w.]+)'>|\.? Got value:.*", lambda match: match[1] or "", cause
    )
