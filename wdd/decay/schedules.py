"""The schedule multiplier s, as a pure function of the step."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from wdd.errors import require

_LIMITS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "shape": (lambda value: value in ("cosine", "step", "constant"), "cosine, step or constant"),
    "interval": (lambda value: value in ("epoch", "step"), "epoch or step"),
    "warmup_epochs": (lambda value: 0 <= value < math.inf, "at least 0"),
    "floor": (lambda value: 0 <= value <= 1, "between 0 and 1"),
    "restart_epochs": (lambda value: 0 < value < math.inf, "above 0"),
    "restart_growth": (lambda value: 1 <= value < math.inf, "at least 1"),
    "drop_epochs": (lambda value: 0 < value < math.inf, "above 0"),
    "drop_factor": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
}
_SHAPE_OF_OPTION = {
    "restart_epochs": "cosine",
    "restart_growth": "cosine",
    "drop_epochs": "step",
    "drop_factor": "step",
}


@dataclass(frozen=True)
class Schedule:
    """Learning-rate schedule. Its length is the run's.

    >>> Schedule().multiplier(step=4900, steps_per_epoch=98, total_steps=9800)
    0.5

    Args:
        shape: cosine, step (a drop every `drop_epochs`) or constant.
        interval: Whether the cosine moves once an epoch, as in the paper, or at every step.
        warmup_epochs: Rise linearly, step by step, for this long. A cosine starts afterwards.
        floor: The lowest multiplier, as a share of the peak learning rate.
        restart_epochs: Restart the cosine after this many epochs.
        restart_growth: Make each cosine this many times as long as the one before.
        drop_epochs: Epochs between the drops of the step shape.
        drop_factor: What each drop multiplies the learning rate by.
    """

    shape: Literal["cosine", "step", "constant"] = "cosine"
    interval: Literal["epoch", "step"] = "epoch"
    warmup_epochs: float = 0.0
    floor: float = 0.0
    restart_epochs: float | None = None
    restart_growth: float = 1.0
    drop_epochs: float | None = None
    drop_factor: float = 0.1

    def __post_init__(self) -> None:
        for option, (valid, limit) in _LIMITS.items():
            value = getattr(self, option)
            if value is None and getattr(Schedule, option) is None:
                continue
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            require(
                (is_number or option in ("shape", "interval")) and valid(value),
                f"--schedule.{option} must be {limit}, not {value!r}",
            )
        for option, shape in _SHAPE_OF_OPTION.items():
            require(
                self.shape == shape or getattr(self, option) == getattr(Schedule, option),
                f"--schedule.{option} needs --schedule.shape {shape}, not {self.shape}",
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

    def require_fits(self, steps_per_epoch: int, total_steps: int) -> None:
        require(
            self.warmup_epochs * steps_per_epoch < total_steps,
            f"--schedule.warmup_epochs {self.warmup_epochs:g} is not shorter than the run",
        )

    def multiplier(self, step: int, steps_per_epoch: int, total_steps: int) -> float:
        """s for the step with this zero-based index. Past the end, a cosine stays at its floor."""
        return self._locate(step, steps_per_epoch, total_steps)[1]

    def stretches(self, steps_per_epoch: int, total_steps: int) -> Iterator[range]:
        """The run, cut after the warm-up and at each restart. Within a stretch s moves one way only.

        >>> list(Schedule(warmup_epochs=1, restart_epochs=2).stretches(steps_per_epoch=10, total_steps=45))
        [range(0, 10), range(10, 30), range(30, 45)]
        """

        def cycle(step: int) -> float:
            return self._locate(step, steps_per_epoch, total_steps)[0]

        start = 0
        while start < total_steps:
            stop = bisect_right(range(total_steps), cycle(start), lo=start, key=cycle)
            yield range(start, stop)
            start = stop

    def _locate(self, step: int, steps_per_epoch: int, total_steps: int) -> tuple[float, float]:
        """The restarts so far (−1 during the warm-up), and s."""
        warmup_steps = math.ceil(_in_steps(self.warmup_epochs, steps_per_epoch))
        if step < warmup_steps:
            return -1, (step + 1) / warmup_steps
        if self.shape == "constant":
            return 0, 1.0
        if self.drop_epochs:
            drops = step // _in_steps(self.drop_epochs, steps_per_epoch)
            return 0, max(self.floor, self.drop_factor**drops)
        if self.interval == "epoch" and step < total_steps:
            step -= step % steps_per_epoch
        restarts, progress = self._cosine_progress(
            max(0, step - warmup_steps), total_steps - warmup_steps, steps_per_epoch
        )
        return restarts, self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2

    def _cosine_progress(self, elapsed: float, length: float, steps_per_epoch: int) -> tuple[float, float]:
        if not self.restart_epochs:
            return 0, elapsed / length if elapsed < length else 1.0
        restarts, cycle = 0, _in_steps(self.restart_epochs, steps_per_epoch)
        while self.restart_growth > 1 and elapsed >= cycle:
            restarts, elapsed, cycle = restarts + 1, elapsed - cycle, cycle * self.restart_growth
        return restarts + elapsed // cycle, elapsed % cycle / cycle


def _in_steps(epochs: float, steps_per_epoch: int) -> float:
    """1.1 epochs of 100 steps are 110 steps, although the product is a hair above."""
    steps = epochs * steps_per_epoch
    return round(steps) if math.isclose(steps, round(steps)) else steps
