"""How many optimizer steps the `--trainer.*` flags give a run, counted as Lightning counts them."""

from math import ceil
from typing import NamedTuple

from wdd.config.flags import Flags
from wdd.decay.settings import amount, whole
from wdd.errors import require

DEFAULT_EPOCHS = 100


class Length(NamedTuple):
    """Steps are the optimizer's, so with accumulation there are fewer of them than batches."""

    batches_per_epoch: int
    steps_per_epoch: int
    total_steps: int


def length_of(flags: Flags, batches: int) -> Length:
    """The length of a run whose data makes this many batches.

    >>> length_of({"trainer.max_epochs": 10, "trainer.accumulate_grad_batches": 4}, batches=98)
    Length(batches_per_epoch=98, steps_per_epoch=25, total_steps=250)
    """
    flag = "trainer.limit_train_batches"
    if flags.get(flag) is not None:
        limit = amount(flags, flag)
        is_count = isinstance(flags[flag], int) or limit > 1  # otherwise it is a share
        batches = min(batches, int(limit if is_count else batches * limit))
        require(batches, f"--{flag} {limit:g} leaves no batch")
    steps = ceil(batches / (whole(flags, "trainer.accumulate_grad_batches") or 1))
    return Length(batches, steps, total_steps(flags, steps))


def total_steps(flags: Flags, steps_per_epoch: int) -> int:
    """A run ends at the first of its limits, and −1 is no limit."""
    limits = {flag: value for flag, value in flags.items() if value != -1}
    epochs, steps = whole(limits, "trainer.max_epochs"), whole(limits, "trainer.max_steps")
    if epochs:
        return min(epochs * steps_per_epoch, steps or epochs * steps_per_epoch)
    require(
        steps or flags.get("trainer.max_epochs") is None,
        "--trainer.max_epochs or --trainer.max_steps must end the run: the schedule follows it",
    )
    return steps or DEFAULT_EPOCHS * steps_per_epoch
