"""What each parameter group of a config is trained with, and what its decay will do over the run."""

from typing import NamedTuple

from wdd.config.optimizer import OptimizerConfig
from wdd.config.run import MAIN_GROUP, RunConfig
from wdd.config.trainer import Length
from wdd.decay.forecast import Forecast, forecast
from wdd.decay.rules import DecayTooStrongError
from wdd.errors import InputError


class GroupSetting(NamedTuple):
    """A group's optimizer, and the peak lr and λ that it ends up with. None is an optimizer's own default.

    Attributes:
        flag: Where λ is set, for messages.
    """

    optimizer: OptimizerConfig
    lr: float | None
    weight_decay: float | None
    flag: str


def group_settings(config: RunConfig) -> dict[str, GroupSetting]:
    """The main group first, then the user's."""
    main = config.optimizer
    if main is None:
        raise InputError("no optimizer is chosen: start from a config, such as --config adamw.yaml")
    settings = {MAIN_GROUP: GroupSetting(main, main.lr, main.weight_decay, main.flag)}
    for name, group in config.groups.items():
        optimizer: OptimizerConfig = group.optimizer or main
        lr = optimizer.lr if "lr" in (optimizer.inner or optimizer).arguments else main.lr
        weight_decay = optimizer.weight_decay if "weight_decay" in optimizer.arguments else main.weight_decay
        settings[name] = GroupSetting(
            optimizer,
            lr and lr * group.lr_scale,
            weight_decay if group.weight_decay is None else group.weight_decay,
            f"groups.{name}",
        )
    return settings


def forecasts(config: RunConfig, length: Length) -> dict[str, Forecast | None]:
    """Each group's forecast, or None where its rule is unknown. Refuses a setting that would reach d ≥ 1."""
    config.schedule.require_fits(length.schedule_epoch, length.total_steps)
    return {name: _forecast(config, group, length) for name, group in group_settings(config).items()}


def _forecast(config: RunConfig, group: GroupSetting, length: Length) -> Forecast | None:
    rule, weight_decay = group.optimizer.rule, group.weight_decay or 0.0
    if rule is None or group.lr is None:
        return None
    try:
        return forecast(
            rule,
            lr=group.lr,
            weight_decay=weight_decay,
            schedule=config.schedule,
            steps_per_epoch=length.schedule_epoch or length.total_steps,
            total_steps=length.total_steps,
        )
    except DecayTooStrongError as error:
        raise InputError(f"--{group.flag}.{error}") from None
