"""The torch scheduler that moves the learning rate, and λ, at every step."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from wdd.decay.schedules import DecaySchedule, Schedule
from wdd.errors import require
from wdd.optim.groups import EXEMPT


class RunScheduler(LRScheduler):
    """Follows a `Schedule` and a `DecaySchedule`. Its only state is the step, which torch calls `last_epoch`.

    Args:
        steps_per_epoch: None for a run that has no epochs.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedule: Schedule,
        decay_schedule: DecaySchedule,
        steps_per_epoch: int | None,
        total_steps: int,
    ) -> None:
        schedule.require_fits(steps_per_epoch, total_steps)
        self.schedule, self.decay_schedule = schedule, decay_schedule
        self.steps_per_epoch, self.total_steps = steps_per_epoch, total_steps
        self._decays = _decay_of_each_group(optimizer, decay_schedule) if decay_schedule.moves else []
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        multiplier = self.schedule.multiplier(self.last_epoch, self.steps_per_epoch, self.total_steps)
        return [group["initial_lr"] * multiplier for group in self.optimizer.param_groups]

    def step(self, epoch: int | None = None) -> None:
        """Set the groups up for the next step, or for the step with the index `epoch`."""
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._last_lr = self.get_lr()
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr
        for group, (start, decay_schedule) in zip(self.optimizer.param_groups, self._decays, strict=False):
            group["weight_decay"] = decay_schedule.weight_decay(start, self.last_epoch, self.total_steps)

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step(state_dict["last_epoch"])


def _decay_of_each_group(optimizer: Optimizer, schedule: DecaySchedule) -> list[tuple[float, DecaySchedule]]:
    """Each group's first λ, and its schedule. The main λ is what `fit` has noted, or the first group's."""
    groups = optimizer.param_groups
    require(
        all("weight_decay" in group for group in groups),
        f"--decay_schedule: {type(optimizer).__name__} has no weight_decay to move; wrap it in wdd.Decayed",
    )
    noted = (group["main_weight_decay"] for group in groups if "main_weight_decay" in group)
    main = next(noted, groups[0]["weight_decay"])
    return [
        (group["weight_decay"], schedule.for_group(group["weight_decay"], main, _is_exempt(group)))
        for group in groups
    ]


def _is_exempt(group: dict[str, Any]) -> bool:
    """`fit` marks its exempt groups, and `wdd.decay_groups` names its own."""
    return bool(group.get("exempt")) or group.get("name") == EXEMPT
