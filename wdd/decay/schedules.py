"""How the learning rate and λ move over a run, each as a pure function of the step."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

from wdd.errors import require

# For each option: a test of its value, and the words for what passes.
Limits = dict[str, tuple[Callable[[Any], bool], str]]

_ANNEALING = ("cosine", "linear", "wsd")
_LIMITS: Limits = {
    "shape": (
        lambda value: value in (*_ANNEALING, "step", "constant"),
        "cosine, linear, wsd, step or constant",
    ),
    "interval": (lambda value: value in ("epoch", "step"), "epoch or step"),
    "warmup_epochs": (lambda value: 0 <= value < math.inf, "at least 0"),
    "warmup_steps": (lambda value: value >= 0 and value % 1 == 0, "a whole number of at least 0"),
    "floor": (lambda value: 0 <= value <= 1, "between 0 and 1"),
    "restart_epochs": (lambda value: 0 < value < math.inf, "above 0"),
    "restart_growth": (lambda value: 1 <= value < math.inf, "at least 1"),
    "drop_epochs": (lambda value: 0 < value < math.inf, "above 0"),
    "drop_factor": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "cooldown": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
}
_SHAPE_OF_OPTION = {
    "restart_epochs": "cosine",
    "restart_growth": "cosine",
    "drop_epochs": "step",
    "drop_factor": "step",
    "cooldown": "wsd",
}
_DECAY_LIMITS: Limits = {
    "shape": (lambda value: value in ("constant", "linear", "cosine"), "constant, linear or cosine"),
    "final": (lambda value: 0 <= value < math.inf, "at least 0"),
    "until": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
}


@dataclass(frozen=True)
class Schedule:
    """Learning-rate schedule. Its length is the run's.

    >>> Schedule().multiplier(step=4900, steps_per_epoch=98, total_steps=9800)
    0.5
    >>> Schedule("wsd", cooldown=0.2).multiplier(step=950, steps_per_epoch=None, total_steps=1000)
    0.25

    Args:
        shape: cosine, linear, wsd (flat, then linear over the `cooldown`), step (a drop every `drop_epochs`)
            or constant.
        interval: Whether cosine, linear and wsd move once an epoch, as in the paper, or at every step. Where
            they would never move by epoch, as in a run of one epoch, they move at every step.
        warmup_epochs: Rise linearly, step by step, for this long. Annealing starts afterwards.
        floor: The lowest multiplier, as a share of the peak learning rate.
        restart_epochs: Restart the cosine after this many epochs.
        restart_growth: Make each cosine this many times as long as the one before.
        drop_epochs: Epochs between the drops of the step shape.
        drop_factor: What each drop multiplies the learning rate by.
        warmup_steps: The warm-up's length in optimizer steps, in place of `warmup_epochs`.
        cooldown: The share of the run, at its end, over which wsd falls to the floor.
    """

    shape: Literal["cosine", "linear", "wsd", "step", "constant"] = "cosine"
    interval: Literal["epoch", "step"] = "epoch"
    warmup_epochs: float = 0.0
    floor: float = 0.0
    restart_epochs: float | None = None
    restart_growth: float = 1.0
    drop_epochs: float | None = None
    drop_factor: float = 0.1
    warmup_steps: int = 0
    cooldown: float = 0.2

    def __post_init__(self) -> None:
        _require_within(self, "schedule", _LIMITS)
        for option, shape in _SHAPE_OF_OPTION.items():
            require(
                self.shape == shape or getattr(self, option) == getattr(Schedule, option),
                f"--schedule.{option} needs --schedule.shape {shape}, not {self.shape}",
            )
        require(
            not (self.warmup_epochs and self.warmup_steps),
            "--schedule.warmup_epochs and --schedule.warmup_steps both set the warm-up: make one of them 0",
        )
        require(
            self.shape != "step" or self.drop_epochs, "--schedule.shape step needs --schedule.drop_epochs"
        )
        require(
            self.restart_epochs or self.restart_growth == 1,
            "--schedule.restart_growth needs --schedule.restart_epochs",
        )
        if self.interval == "epoch" and self.restart_epochs and self.restart_growth == 1:
            require(
                self.restart_epochs > 1,
                f"--schedule.restart_epochs {self.restart_epochs:g} needs --schedule.interval step: "
                "by epoch, the cosine would restart before it moves",
            )

    def require_fits(self, steps_per_epoch: int | None, total_steps: int) -> None:
        """Refuse a run that this schedule cannot follow. `steps_per_epoch` is None if it has no epochs."""
        for option in ("warmup_epochs", "restart_epochs", "drop_epochs"):
            require(
                steps_per_epoch or not getattr(self, option),
                f"--schedule.{option} needs epochs, and this run is counted in steps",
            )
        option = "warmup_steps" if self.warmup_steps else "warmup_epochs"
        require(
            (self.warmup_steps or self.warmup_epochs * (steps_per_epoch or 0)) < total_steps,
            f"--schedule.{option} {getattr(self, option):g} is not shorter than the run",
        )

    def multiplier(self, step: int, steps_per_epoch: int | None, total_steps: int) -> float:
        """s = lr / peak lr, for the step with this zero-based index. Past the end, it stays at the floor."""
        return self._locate(step, steps_per_epoch or total_steps, total_steps)[1]

    def falls_back_to_steps(self, steps_per_epoch: int | None, total_steps: int) -> bool:
        """Whether `interval` is epoch, but this run anneals by step because lr would otherwise never move.

        >>> Schedule().falls_back_to_steps(100, total_steps=100), Schedule().falls_back_to_steps(100, 200)
        (True, False)
        """
        if self.interval == "step" or self.shape not in _ANNEALING or self.floor == 1:
            return False
        epoch = steps_per_epoch or total_steps
        last_first = reversed(range(0, total_steps, epoch))
        return not any(self._annealing(start, epoch, total_steps)[1] for start in last_first)

    def stretch(self, step: int, steps_per_epoch: int | None, total_steps: int) -> range:
        """The warm-up, or the cycle between two restarts, that holds `step`. In it s moves one way only.

        >>> Schedule(warmup_epochs=1, restart_epochs=2).stretch(15, steps_per_epoch=10, total_steps=45)
        range(10, 30)
        """

        def cycle(step: int) -> float:
            return self._locate(step, steps_per_epoch or total_steps, total_steps)[0]

        run, own = range(total_steps), cycle(step)
        return range(bisect_left(run, own, hi=step, key=cycle), bisect_right(run, own, lo=step, key=cycle))

    def _warmup(self, epoch: int) -> int:
        return self.warmup_steps or math.ceil(_in_steps(self.warmup_epochs, epoch))

    def _locate(self, step: int, epoch: int, total_steps: int) -> tuple[float, float]:
        """The restarts so far (−1 during the warm-up), and s. An epoch has `epoch` steps."""
        warmup = self._warmup(epoch)
        if step < warmup:
            return -1, (step + 1) / warmup
        if self.shape == "constant":
            return 0, 1.0
        if self.drop_epochs:
            drops = step // _in_steps(self.drop_epochs, epoch)
            return 0, max(self.floor, self.drop_factor**drops)
        if (
            self.interval == "epoch"
            and step < total_steps
            and not self.falls_back_to_steps(epoch, total_steps)
        ):
            step -= step % epoch
        restarts, progress = self._annealing(step, epoch, total_steps)
        return restarts, _between(1, self.floor, progress, self.shape)

    def _annealing(self, step: int, epoch: int, total_steps: int) -> tuple[float, float]:
        """The restarts so far, and how far the current descent has come, from 0 to 1."""
        start: float = self._warmup(epoch)
        if self.shape == "wsd":
            start = max(start, total_steps - _in_steps(self.cooldown, total_steps))
        elapsed, length = max(0, step - start), total_steps - start
        if not self.restart_epochs:
            return 0, elapsed / length if elapsed < length else 1.0
        restarts, cycle = 0, _in_steps(self.restart_epochs, epoch)
        while self.restart_growth > 1 and elapsed >= cycle:
            restarts, elapsed, cycle = restarts + 1, elapsed - cycle, cycle * self.restart_growth
        return restarts + elapsed // cycle, elapsed % cycle / cycle


@dataclass(frozen=True)
class DecaySchedule:
    """Weight-decay schedule. λ moves at every step, and its length is the run's.

    >>> DecaySchedule("linear", final=0.5).weight_decay(0.25, step=50, total_steps=100)
    0.375
    >>> DecaySchedule(until=0.9).weight_decay(0.25, step=90, total_steps=100)
    0.0

    Args:
        shape: constant, or linear or cosine from the optimizer's `weight_decay` to `final`.
        final: λ at the end of the run, for linear and cosine. By default it is 0.
        until: λ is 0 after this share of the run.
    """

    shape: Literal["constant", "linear", "cosine"] = "constant"
    final: float | None = None
    until: float = 1.0

    def __post_init__(self) -> None:
        _require_within(self, "decay_schedule", _DECAY_LIMITS)
        require(
            self.final is None or self.shape != "constant",
            "--decay_schedule.final needs --decay_schedule.shape linear or cosine",
        )

    @property
    def moves(self) -> bool:
        return self.shape != "constant" or self.until < 1

    def weight_decay(self, start: float, step: int, total_steps: int) -> float:
        """λ for the step with this zero-based index, in a run that began with λ = `start`."""
        if self.until < 1 and step >= self.steps_with_decay(total_steps):
            return 0.0
        if self.shape == "constant":
            return start
        return _between(start, self.final or 0.0, min(1.0, step / total_steps), self.shape)

    def steps_with_decay(self, total_steps: int) -> int:
        return math.ceil(_in_steps(self.until, total_steps))

    def for_group(self, own: float, main: float, exempt: bool = False) -> "DecaySchedule":
        """The schedule of a group that starts at its `own` λ. It keeps its ratio to the main group's λ.

        A main λ that starts at 0 gives no ratio. Every group then moves to `final`, unless it is `exempt`.

        >>> DecaySchedule("cosine", final=0.4).for_group(own=0.0, main=0.04).final
        0.0
        """
        if not self.final or (not main and (own or not exempt)):
            return self
        return replace(self, final=self.final * (own / main) if own else 0.0)


def _between(first: float, last: float, progress: float, shape: str) -> float:
    """The value `progress` of the way from `first` to `last`, along half a cosine or a line."""
    if shape == "cosine":
        return last + (first - last) * (1 + math.cos(math.pi * progress)) / 2
    return last + (first - last) * (1 - progress)


def _in_steps(periods: float, steps_in_one: int) -> float:
    """1.1 epochs of 100 steps are 110 steps, although the product of the floats is slightly more."""
    steps = periods * steps_in_one
    return round(steps) if math.isclose(steps, round(steps)) else steps


def _require_within(settings: Any, section: str, limits: Limits) -> None:
    for option, (valid, limit) in limits.items():
        value, default = getattr(settings, option), getattr(type(settings), option)
        if value is None and default is None:
            continue
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        require(
            (is_number or isinstance(default, str)) and valid(value),
            f"--{section}.{option} must be {limit}, not {value!r}",
        )
