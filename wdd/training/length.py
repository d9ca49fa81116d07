"""How long a run is, known before it starts, and what decay alone would do over it."""

from wdd.config.flags import Flags
from wdd.data import steps_per_epoch
from wdd.decay.forecast import Forecast, forecast
from wdd.decay.length import Length, length_of
from wdd.decay.rules import DecayTooStrongError
from wdd.decay.settings import rule_of, schedule_of
from wdd.errors import InputError


def run_length(flags: Flags, train_images: int) -> Length:
    return length_of(flags, steps_per_epoch(train_images, flags["data.batch_size"]))


def forecast_of(flags: Flags, length: Length) -> Forecast | None:
    """None for an optimizer whose rule is not known. Refuses a setting that would reach d ≥ 1."""
    schedule = schedule_of(flags)
    schedule.require_fits(length.steps_per_epoch, length.total_steps)
    rule = rule_of(flags)
    if rule is None:
        return None
    try:
        return forecast(
            rule,
            lr=flags["optimizer.lr"],
            weight_decay=flags.get("optimizer.weight_decay", 0.0),
            schedule=schedule,
            steps_per_epoch=length.steps_per_epoch,
            total_steps=length.total_steps,
        )
    except DecayTooStrongError as error:
        raise InputError(f"--optimizer.{error}") from None
