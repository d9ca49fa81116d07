"""The part of a config that decides what decay will do, read from `wdd explain`'s flags."""

from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from wdd.config.arguments import Layer, read_layers
from wdd.config.flags import Flags, stack
from wdd.config.run import SECTIONS, TASKS, RunConfig
from wdd.errors import InputError, require
from wdd.explain.length import Sizes, training_images

_SHORT = {
    "--decay": "--optimizer.decay",
    "--lr": "--optimizer.lr",
    "--weight_decay": "--optimizer.weight_decay",
    "--epochs": "--trainer.max_epochs",
    "--batch_size": "--data.batch_size",
    "--train_size": "--data.train_size",
}
# Whole numbers, which may be written as 300e9.
_COUNTS = (
    *("trainer.max_epochs", "trainer.max_steps", "trainer.accumulate_grad_batches", "schedule.warmup_steps"),
    *("data.batch_size", "data.train_size", "data.val_size"),
)
_OF_OPTIMIZER = (
    *("decay", "lr", "weight_decay", "decoupled_weight_decay", "momentum", "optimizer"),
    *("cautious_decay", "decay_toward", "peak_lr", "total_steps"),
)
# The flags that can change the answer, and the prefixes under which every flag can.
_READ = (
    *("task", "optimizer", "data.source", "trainer.limit_train_batches", *_COUNTS),
    *(f"optimizer.{name}" for name in _OF_OPTIMIZER),
)
_READ_WHOLE = ("schedule.", "decay_schedule.", "groups.", "optimizer.decay.", "optimizer.optimizer.")


@dataclass(frozen=True)
class Question:
    """A setting to explain.

    Attributes:
        notes: Lines for the user, by label, on what was left out or assumed.
    """

    config: RunConfig
    sizes: Sizes
    notes: dict[str, str]


def read_question(words: list[str], steps: int | None, steps_per_epoch: int | None) -> Question:
    """The setting that these `--config` files and flags give, with the values of those two options."""
    layers = read_layers([_spelled_out(word) for word in words])
    for layer in layers:
        for flag in layer.flags:
            _check_spelling(flag, layer)
    typed = [flag for layer in layers if not layer.origin for flag in layer.flags]
    has_config = any(layer.origin for layer in layers)
    stacked = stack(layer.flags for layer in layers)
    flags = {flag: _as_count(flag, value) for flag, value in stacked.items() if _is_read(flag)}
    notes = {"ignored": ", ".join(f"--{flag}" for flag in typed if not _is_read(flag))}

    if steps:
        require("trainer.max_epochs" not in typed, "--steps and --epochs both set the length: give only one")
        flags |= {"trainer.max_steps": steps, "trainer.max_epochs": -1, "trainer.limit_train_batches": None}
    task = str(flags.get("task", "images"))
    if task not in TASKS:  # importing it would load torch, and its data flags may mean anything
        flags = {flag: flags[flag] for flag in flags if flag != "task" and _has_known_meaning(flag, typed)}
    config = RunConfig.read(_with_optimizer(flags, has_config))

    has_epochs = bool(steps_per_epoch) or not (steps or task == "text")
    require(not (has_epochs and task == "text"), "--steps_per_epoch: the text task has no epochs")
    names_data = task in TASKS and (has_config or "data.source" in flags)
    examples = training_images(config) if names_data and task == "images" else config.data.train_size
    batch_size = (
        config.data.batch_size if (has_config and task in TASKS) or "data.batch_size" in flags else None
    )
    why_unknown = ""
    if task not in TASKS:
        why_unknown = f"only a run can find out how many batches {task} has: "
        if has_epochs and not (steps_per_epoch or examples) and config.trainer.max_epochs == -1:
            has_epochs, notes["assumed"] = False, f"{task} has no epochs; if it has, give --steps_per_epoch"
    elif names_data and not examples:
        why_unknown = f"the size of {config.data.source} is not known without reading it: "
    return Question(
        config, Sizes(config, examples, batch_size, steps_per_epoch, has_epochs, why_unknown), notes
    )


def _with_optimizer(flags: Flags, has_config: bool) -> Flags:
    """Where no optimizer is named, take `wdd.Adam`. The user must then give its lr and λ."""
    if not flags.get("optimizer"):
        missing = [f"--{name}" for name in ("lr", "weight_decay") if f"optimizer.{name}" not in flags]
        require(not missing, f"give {' and '.join(missing)}{'' if has_config else ', or a --config'}")
        return flags | {"optimizer": "wdd.Adam"}
    if "optimizer.optimizer" in flags and "optimizer.lr" in flags:  # wdd.Decayed's lr is the inner one's
        return flags | {"optimizer.optimizer.lr": flags["optimizer.lr"]}
    return flags


def _spelled_out(word: str) -> str:
    flag, equals, value = word.partition("=")
    return _SHORT.get(flag, flag) + equals + value


def _as_count(flag: str, value: Any) -> Any:
    """A size may be written as 300e9, which YAML reads as a float."""
    return int(value) if flag in _COUNTS and isinstance(value, float) and value.is_integer() else value


def _is_read(flag: str) -> bool:
    return flag in _READ or flag.startswith(_READ_WHOLE)


def _has_known_meaning(flag: str, typed: list[str]) -> bool:
    """A user's own task defines its `data` flags, so of those only sizes on the command line are read."""
    return not flag.startswith("data.") or (flag in typed and flag in _COUNTS)


def _check_spelling(flag: str, layer: Layer) -> None:
    """Refuse a misspelling of a flag that is read here. Checking all of `fit`'s would need torch."""
    if _is_read(flag):
        return
    origin = layer.origin and f"{layer.origin}: "
    section, dot, name = flag.partition(".")
    if dot:
        require(section in SECTIONS, f"{origin}--{flag} is in none of the sections {', '.join(SECTIONS)}")
    elif not layer.origin:
        require(
            flag in ("name", "seed_everything"), f"--{flag} is not a flag; `wdd explain --help` lists them"
        )
    siblings = [other.partition(".")[2] for other in _READ if other.startswith(f"{section}.")]
    if close := get_close_matches(name, siblings, n=1, cutoff=0.85):
        raise InputError(f"{origin}--{flag} is not a setting. Did you mean --{section}.{close[0]}?")
