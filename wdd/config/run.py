"""`RunConfig`: every setting of one run, typed and frozen."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, NamedTuple, Self

from wdd.config.fields import Entry, entries_of, not_a_setting, plain, read_fields, read_section, setting
from wdd.config.flags import Flags, nested
from wdd.config.optimizer import OptimizerConfig
from wdd.config.trainer import TrainerConfig
from wdd.decay.schedules import DecaySchedule, Schedule
from wdd.errors import InputError, require


class ShippedTask(NamedTuple):
    """Import paths, so that a config can be read without loading torch."""

    module: str
    data_settings: str
    network: str


TASKS = {
    "images": ShippedTask("wdd.Classifier", "wdd.data.settings.ImageSettings", "wdd.resnet18"),
    "text": ShippedTask("wdd.LanguageModel", "wdd.data.settings.TextSettings", "wdd.gpt"),
}
# The names that wdd gives to the parameters outside any group of the user's.
MAIN_GROUP, EXEMPT_GROUP = "decayed", "exempt"


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The network, its loss, and how its training step is executed.

    Args:
        network: The import path of a module class or factory, such as torchvision.models.resnet34. It is
            given `num_classes` and `context` if it takes them. By default the task's own.
        network_args: Its arguments, such as `stem: cifar` for wdd.resnet18.
        decay_biases_and_norms: Decay biases and normalisation weights too, as the paper does.
        label_smoothing: The share of each training target that is spread over all classes.
        compile: Run the network and the loss through torch.compile.
        cuda_graph: Replay each step as one CUDA graph. By default, wherever that is known to be safe.
    """

    network: str | None = None
    network_args: dict[str, Any] = field(default_factory=dict)
    decay_biases_and_norms: bool = True
    label_smoothing: float = setting(0.0, least=0)
    compile: bool = setting(False, identity=False)
    cuda_graph: bool | None = setting(None, identity=False)

    def __post_init__(self) -> None:
        require(
            self.label_smoothing < 1, f"--model.label_smoothing must be under 1, not {self.label_smoothing}"
        )


@dataclass(frozen=True, kw_only=True)
class GroupConfig:
    """Some parameters, and what differs for them. A parameter belongs to the first group that matches it.

    Args:
        match: Glob patterns on parameter names, such as "fc.*".
        lr_scale: A factor on the learning rate.
        weight_decay: λ for this group. By default the main optimizer's.
        optimizer: An optimizer of the group's own. It takes the main one's lr and λ unless it sets them.
    """

    match: list[str]
    lr_scale: float = 1.0
    weight_decay: float | None = setting(None, least=0)
    optimizer: Any = None

    @classmethod
    def read(cls, flags: Flags, name: str) -> Self:
        flag = f"groups.{name}"
        require(
            name not in (MAIN_GROUP, EXEMPT_GROUP), f"--{flag}: wdd uses that name itself; choose another"
        )
        own = {key: value for key, value in flags.items() if not key.startswith(f"{flag}.optimizer.")}
        given = nested(own, flag)
        if isinstance(given.get("match"), str):
            given["match"] = [given["match"]]
        values = read_fields(cls, given, f"{flag}.")
        require(values["match"], f"--{flag}.match needs a pattern, such as 'fc.*'")
        require(values.get("lr_scale", 1) > 0, f"--{flag}.lr_scale must be above 0")
        if values.get("optimizer"):
            values["optimizer"] = OptimizerConfig.read(flags, f"{flag}.optimizer")
            require(
                values.get("weight_decay") is None or "weight_decay" not in values["optimizer"].arguments,
                f"--{flag}.weight_decay and --{flag}.optimizer.weight_decay are one setting: give only one",
            )
        else:
            require(len(own) == len(flags), f"--{flag}.optimizer must name a class before it takes arguments")
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """One run.

    Args:
        seed_everything: The seed of the weights, the data order and the augmentation.
        name: The run's name: by default, the first config's.
        task: images, text, or the import path of a wdd.Task of your own.
        checkpoint_seconds: Time between checkpoints. By default, two minutes, or longer where saving is slow.
    """

    seed_everything: int = 0
    name: str = setting("run", identity=False)
    task: str = "images"
    checkpoint_seconds: float | None = setting(None, identity=False, least=0)

    optimizer: OptimizerConfig | None = None
    schedule: Schedule = field(default_factory=Schedule)
    decay_schedule: DecaySchedule = field(default_factory=DecaySchedule)
    groups: dict[str, GroupConfig] = field(default_factory=dict)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: Any = None
    trainer: TrainerConfig = field(default_factory=TrainerConfig)

    @classmethod
    def read(cls, flags: Flags) -> Self:
        """The config that some stacked flags describe, or a refusal that names the flag.

        >>> config = RunConfig.read({"optimizer": "wdd.Adam", "schedule.floor": "0.1", "data.flip": True})
        >>> config.schedule.floor, config.data.flip, config.trainer.max_epochs
        (0.1, True, 100)
        """
        for flag in flags:
            _require_known_section(flag, flags[flag])
        single = {flag: flags[flag] for flag in _SINGLE if flag in flags}
        seed = single.get("seed_everything", 0)
        # A config that LightningCLI printed has its default, true.
        single["seed_everything"] = checked_seed(0 if seed is True else seed)
        values = read_fields(cls, single)
        short_names = {task.module: name for name, task in TASKS.items()}
        task = values["task"] = short_names.get(given := values.get("task", cls.task), given)
        model = read_fields(ModelConfig, nested(flags, "model"), "model.")
        model["network_args"] = model.get("network_args") or {}
        if task in TASKS and not model.get("network"):
            model["network"] = TASKS[task].network
        names = dict.fromkeys(flag.split(".")[1] for flag in flags if flag.startswith("groups."))
        return cls(
            **values,
            optimizer=OptimizerConfig.read(flags) if flags.get("optimizer") else None,
            schedule=read_section(Schedule, flags, "schedule"),
            decay_schedule=read_section(DecaySchedule, flags, "decay_schedule"),
            groups={name: GroupConfig.read(flags, name) for name in names},
            model=ModelConfig(**model),
            data=read_section(data_settings_of(task), flags, "data"),
            trainer=TrainerConfig.read(flags),
        )

    @property
    def optimizers(self) -> list[OptimizerConfig]:
        """The main optimizer, then the groups' own."""
        return [
            each for each in (self.optimizer, *(group.optimizer for group in self.groups.values())) if each
        ]

    @property
    def named_code(self) -> list[str]:
        """The import paths of every class and function that can change the trained weights."""
        parts = [entry["class_path"] for entries in self.trainer.acting_parts.values() for entry in entries]
        optimizers = [path for optimizer in self.optimizers for path in optimizer.paths()]
        task = [] if self.task in TASKS else [self.task]
        return [*task, *filter(None, [self.model.network]), *optimizers, *parts]

    @cached_property
    def entries(self) -> list[Entry]:
        """Every flag, with its default and whether it is part of the run's identity."""
        return list(self._entries())

    def _entries(self) -> Iterator[Entry]:
        yield from entries_of(self, "", only=_SINGLE)
        yield from self.optimizer.entries() if self.optimizer else ()
        yield from entries_of(self.schedule, "schedule.")
        yield from entries_of(self.decay_schedule, "decay_schedule.")
        for name, group in self.groups.items():
            yield from entries_of(group, f"groups.{name}.", only=("match", "lr_scale", "weight_decay"))
            yield from group.optimizer.entries() if group.optimizer else ()
        for entry in entries_of(self.model, "model."):
            task_has_default = entry.flag == "model.network" and self.task in TASKS
            yield entry._replace(default=TASKS[self.task].network) if task_has_default else entry
        yield from entries_of(self.data, "data.")
        yield from self.trainer.entries()

    @property
    def chosen(self) -> Flags:
        """The flags that are not at their defaults, which are enough to read this config again."""
        return {
            entry.flag: entry.value
            for entry in self.entries
            if entry.value != entry.default or entry.flag in _ALWAYS_KEPT
        }

    @cached_property
    def defaults(self) -> Flags:
        return {entry.flag: entry.default for entry in self.entries}

    @cached_property
    def settings(self) -> Flags:
        """The flags that can change the weights that the run ends with."""
        settings = {entry.flag: entry.value for entry in self.entries if entry.in_identity}
        if isinstance(limit := self.trainer.limit_train_batches, float) and limit == 1:
            settings["trainer.limit_train_batches"] = None  # 1.0 is every batch, where 1 is one batch
        settings |= {f"trainer.{name}": entries for name, entries in self.trainer.acting_parts.items()}
        return settings | ({"groups": list(self.groups)} if self.groups else {})  # their order counts

    def as_dict(self) -> dict[str, Any]:
        """The content of config.yaml."""
        return _as_written(self)


_SINGLE = ("seed_everything", "name", "task", "checkpoint_seconds")
SECTIONS = tuple(spec.name for spec in fields(RunConfig) if spec.name not in _SINGLE)
_ALWAYS_KEPT = ("data.mean", "data.std")  # left out, they would follow a pretrained network
# Keys that a config of another LightningCLI has, and what to use in wdd.
_ELSEWHERE = {
    "lr_scheduler": "wdd sets the learning rate itself: use --schedule.shape, --schedule.warmup_epochs and "
    "the other --schedule flags",
    "fit": "put its settings at the top level of the file",
    "model": "give a network as --model.network, or a LightningModule of your own as --task",
    "data": "give a data set as --data.source",
}


def _require_known_section(flag: str, value: Any) -> None:
    section, dot, rest = flag.partition(".")
    is_whole = not dot or (section == "groups" and "." not in rest)
    if flag in (*_SINGLE, "optimizer") or (section in SECTIONS and not is_whole):
        return
    if section in (*SECTIONS, *_ELSEWHERE):
        advice = _ELSEWHERE.get(section, "it is a section, with settings of its own")
        raise InputError(f"--{flag} cannot be {value!r}: {advice}")
    raise not_a_setting(flag, [*_SINGLE, *(f"{name}{dot}{rest}" for name in SECTIONS)])


def checked_seed(seed: Any) -> int:
    seed = int(seed) if isinstance(seed, str) and seed.isdecimal() else seed
    require(
        type(seed) is int and 0 <= seed < 2**32,
        f"--seed_everything must be from 0 to {2**32 - 1}, not {seed}",
    )
    return seed


def task_class(task: str) -> Any:
    """The `wdd.Task` that `--task` names. This loads torch."""
    try:
        found = resolve_name(TASKS[task].module if task in TASKS else task)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"--task must be {', '.join(TASKS)} or the import path of a wdd.Task, not {task}: {error}"
        ) from None
    require(
        isinstance(found, type) and issubclass(found, resolve_name("wdd.Task")),
        f"--task {task} is not a subclass of wdd.Task",
    )
    return found


def data_settings_of(task: str) -> Any:
    """The dataclass whose fields are a task's `--data.*` flags."""
    settings = resolve_name(TASKS[task].data_settings) if task in TASKS else task_class(task).DataSettings
    require(is_dataclass(settings), f"--task {task}: its DataSettings must be a @dataclass")
    return settings


def _as_written(value: Any) -> Any:
    if isinstance(value, OptimizerConfig):
        return value.as_dict()
    if is_dataclass(value):
        value = {spec.name: getattr(value, spec.name) for spec in fields(value) if spec.init}
    return (
        {key: _as_written(part) for key, part in value.items()} if isinstance(value, dict) else plain(value)
    )
