"""The ranges of a run's flags, beyond their types."""

import math
from typing import Any

from wdd.config.flags import Flags, section
from wdd.data import DataSettings
from wdd.decay.schedules import Schedule
from wdd.errors import InputError, require
from wdd.training.cli import Argument

_AT_LEAST = {
    "checkpoint_seconds": 0,
    "trainer.accumulate_grad_batches": 1,
    "trainer.check_val_every_n_epoch": 1,
    "trainer.gradient_clip_val": 0,
    "trainer.log_every_n_steps": 1,
    "trainer.num_nodes": 1,
}
_UNSUPPORTED = {
    "trainer.barebones": "use --trainer.logger false and --trainer.enable_checkpointing false",
    "trainer.overfit_batches": "it would report a training error as the test error; use --data.train_size",
    "trainer.val_check_interval": "wdd evaluates between epochs; use --trainer.check_val_every_n_epoch",
    "trainer.limit_val_batches": "use --data.test_size",
    "trainer.limit_test_batches": "use --data.test_size",
    "trainer.reload_dataloaders_every_n_epochs": "the data is loaded once",
}


def check_argument(argument: Argument, defaults: Flags) -> None:
    if argument.value is None and defaults.get(argument.flag) is not None:
        raise argument.refusal(f"is empty: give it a value, or leave it out for {defaults[argument.flag]}")
    if not _is_finite(argument.value):
        raise argument.refusal(f"must be a finite number, not {argument.text}")
    if argument.flag in _UNSUPPORTED and argument.value not in (defaults[argument.flag], None):
        raise argument.refusal(f"is not supported: {_UNSUPPORTED[argument.flag]}")


def _is_finite(value: Any) -> bool:
    if isinstance(value, list | dict):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def check_seed(seed: Any) -> None:
    require(
        type(seed) is int and 0 <= seed < 2**32,
        f"--seed_everything must be from 0 to {2**32 - 1}, not {seed}",
    )


def check_flags(flags: Flags) -> None:
    """Refuse values that are out of range, alone or together. Quick enough for every run of a sweep."""
    Schedule(**section(flags, "schedule"))
    DataSettings(**section(flags, "data"))
    check_seed(flags["seed_everything"])
    for flag, least in _AT_LEAST.items():
        require(
            flags[flag] is None or flags[flag] >= least,
            f"--{flag} must be at least {least}, not {flags[flag]}",
        )
    for flag in ("trainer.max_epochs", "trainer.max_steps"):
        require(flags[flag] > 0 or flags[flag] == -1, f"--{flag} must be at least 1, not {flags[flag]}")
    if flags["trainer.max_epochs"] == flags["trainer.max_steps"] == -1:
        raise InputError(
            "--trainer.max_epochs or --trainer.max_steps must end the run: the schedule follows it"
        )
    limit = flags["trainer.limit_train_batches"]
    require(limit is None or limit > 0, f"--trainer.limit_train_batches must be above 0, not {limit}")
