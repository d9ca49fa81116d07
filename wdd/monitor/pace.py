"""Which steps are logged."""

from typing import NamedTuple

from wdd.monitor.loop import Position


class Pace(NamedTuple):
    """One optimizer's latest step.

    Attributes:
        steps: How many steps it has taken, this one included.
        start: The place on the step axis at which that count began.
        step: This step's place on the axis, if known.
        epoch: Its epoch.
        rates: Each group's lr and λ.
        changed: They differ from those of the step before.
    """

    steps: int = 0
    start: int = 0
    step: int | None = None
    epoch: int | None = None
    rates: list[float] | None = None
    changed: bool = False

    def next(self, position: Position, rates: list[float]) -> "Pace":
        changed = self.rates is not None and rates != self.rates
        return Pace(self.steps + 1, self.start, position.step, position.epoch, rates, changed)

    def is_logged(self, position: Position, rates: list[float]) -> bool:
        """Whether the next step is logged."""
        previous, interval = position.step - 1 if self.step is None else self.step, position.interval
        if position.step == previous:  # it has stepped in this batch already
            return False
        return (
            not self.steps
            or position.is_logged
            or position.epoch != self.epoch
            # An optimizer that sits out some batches is logged at its first step past a multiple.
            or (interval > 0 and (position.step + 1) // interval > (previous + 1) // interval)
            or (rates != self.rates and not self.changed)  # a schedule by step keeps to the interval
        )

    def steps_per_epoch(self, position: Position) -> float | None:
        """As of the next step. Only its steps so far tell how often a manually stepped optimizer steps."""
        share = (self.steps + 1) / max(1, position.step + 1 - self.start)
        return position.epoch_length and position.epoch_length * share
