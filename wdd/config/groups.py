"""What each parameter group of a config is trained with, and what its decay will do over the run."""

from dataclasses import replace
from typing import NamedTuple

from wdd.config.fields import typed
from wdd.config.optimizer import DEFAULTS, OptimizerConfig
from wdd.config.run import MAIN_GROUP, RunConfig
from wdd.config.trainer import Length
from wdd.decay.forecast import Forecast, forecast
from wdd.decay.schedules import DecaySchedule, Schedule
from wdd.errors import InputError

_OF_THE_RULE = ("decay", "cautious_decay", "decay_toward")
# What a group's own optimizer takes from the main one, unless it sets them.
INHERITED = ("lr", "weight_decay", *_OF_THE_RULE)


class GroupSetting(NamedTuple):
    """A group's optimizer, and the peak lr and λ that it ends up with. None is an optimizer's own default.

    Attributes:
        flag: Where λ is set, for messages.
        exempt: The user gave the group λ = 0, where it stays under any schedule.
    """

    optimizer: OptimizerConfig
    lr: float | None
    weight_decay: float | None
    flag: str
    exempt: bool = False


def group_settings(config: RunConfig) -> dict[str, GroupSetting]:
    """The main group first, then the user's."""
    main = config.optimizer
    if main is None:
        raise InputError("no optimizer is chosen: start from a config, such as --config adamw.yaml")
    settings = {MAIN_GROUP: GroupSetting(main, main.lr, main.weight_decay, main.flag)}
    for name, group in config.groups.items():
        optimizer = _with_rule_of(main, group.optimizer) if group.optimizer else main
        lr = optimizer.lr if "lr" in (optimizer.inner or optimizer).arguments else main.lr
        weight_decay = optimizer.weight_decay if "weight_decay" in optimizer.arguments else main.weight_decay
        set_in_optimizer = group.optimizer and group.optimizer.arguments.get("weight_decay")
        settings[name] = GroupSetting(
            optimizer,
            lr and lr * group.lr_scale,
            weight_decay if group.weight_decay is None else group.weight_decay,
            f"groups.{name}",
            exempt=0 in (group.weight_decay, set_in_optimizer),
        )
    return settings


def _with_rule_of(main: OptimizerConfig, own: OptimizerConfig) -> OptimizerConfig:
    """A group's own optimizer, given the main one's decay rule if both are wdd's. Others have a set rule."""
    if not all(str(each.known_as).startswith("wdd.") for each in (main, own)):
        return own
    rule = {"decay": DEFAULTS[str(main.known_as)].decay}
    rule |= {name: main.arguments[name] for name in _OF_THE_RULE if name in main.arguments}
    return replace(own, arguments=rule | own.arguments)


def forecasts(config: RunConfig, length: Length) -> dict[str, Forecast | None]:
    """What each group's decay will do, or None where `why_no_forecast` gives a reason.

    Refuses a decay that would remove the whole of a weight, or more, at any step.
    """
    config.schedule.require_fits(length.schedule_epoch, length.total_steps)
    settings = group_settings(config)
    main = settings[MAIN_GROUP].weight_decay or 0.0
    found = {}
    for name, group in settings.items():
        decay_schedule = config.decay_schedule.for_group(group.weight_decay or 0.0, main, group.exempt)
        found[name] = _forecast(group, config.schedule, decay_schedule, length)
    return found


def why_no_forecast(group: GroupSetting) -> str:
    """What keeps the config from saying how a group will decay. It is empty if nothing does."""
    optimizer = group.optimizer
    if optimizer.rule is None:
        advice = ": name its rule with --decay, or give the optimizer's full import path"
        return (
            f"only a run can find out how {optimizer.path} decays{advice * (optimizer.flag == 'optimizer')}"
        )
    for name, value, of in (
        ("lr", group.lr, optimizer.inner or optimizer),
        ("weight_decay", group.weight_decay, optimizer),
    ):
        if value is None:
            return f"the default {name} of {of.path} is not known: give --{of.flag}.{name}"
    if given := [name for name in ("peak_lr", "total_steps") if optimizer.arguments.get(name) is not None]:
        return f"a forecast follows the run's own peak and length: leave out --{optimizer.flag}.{given[0]}"
    return ""


def _forecast(
    group: GroupSetting, schedule: Schedule, decay_schedule: DecaySchedule, length: Length
) -> Forecast | None:
    flag, rule, arguments = group.optimizer.flag, group.optimizer.rule, group.optimizer.arguments
    if why_no_forecast(group) or rule is None:
        return None
    cautious = typed(f"{flag}.cautious_decay", arguments.get("cautious_decay", False), bool)
    try:
        return forecast(
            rule,
            lr=group.lr or 0.0,
            weight_decay=group.weight_decay or 0.0,
            schedule=schedule,
            steps_per_epoch=length.schedule_epoch,
            total_steps=length.total_steps,
            decay_schedule=decay_schedule,
            cautious_decay=cautious,
            decay_toward=arguments.get("decay_toward", "zero"),
        )
    except InputError as error:
        setting = str(error).partition(" ")[0]
        if setting in ("weight_decay", "lr", "cautious_decay", "decay_toward"):
            raise InputError(f"--{group.flag if setting == 'weight_decay' else flag}.{error}") from None
        raise
