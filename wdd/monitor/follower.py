"""Follows each step of one optimizer, and has the meters measure it. The `on_` methods run in their order."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from wdd.monitor import findings
from wdd.monitor.checks import Checks
from wdd.monitor.hooks import StepHooks
from wdd.monitor.loop import Pace, Position
from wdd.monitor.meter import StepRecord
from wdd.monitor.reading import Decay, DecayReader, Prepared, rates
from wdd.monitor.wrappers import group_names, has_stepped, require_visible_weights, stepper_of
from wdd.optim.base import called_from

if TYPE_CHECKING:
    from wdd.monitor.tracker import Tracker


@dataclass
class _OpenStep:
    """A step whose measurements have not yet been sent to the CPU.

    Attributes:
        is_expected: The loop has announced it.
        is_entered: The optimizer's `step` has been called.
        is_started: The meters have had `before_step`.
        is_measured: The gradients have been read, if by then the step was to be logged.
    """

    record: StepRecord
    position: Position
    pace: Pace = field(default_factory=Pace)
    prepared: list[Prepared] = field(default_factory=list)
    is_expected: bool = False
    is_entered: bool = False
    is_started: bool = False
    is_measured: bool = False


class Follower:
    """Listens to the step hooks of the tracker's optimizer at `position`."""

    def __init__(self, tracker: "Tracker", position: int, state: dict[str, Any]) -> None:
        self._tracker, self._loop, self._optimizer = tracker, tracker.loop, tracker.optimizers[position]
        self.position, self.pace = position, Pace(**state.get("pace", {}))
        self._reader = DecayReader(self._optimizer, state.get("reader"))
        self._checks = Checks(self._optimizer)
        self._open: _OpenStep | None = None
        self._is_first = True
        self._has_gradients = False  # the meters hold those of the coming step
        self.hooks = StepHooks(self._optimizer, self)

    def state_dict(self) -> dict[str, Any]:
        return {"pace": self.pace._asdict(), "reader": self._reader.state_dict()}

    def read_gradients(self) -> None:
        step = self._open
        if step and step.is_measured and step.is_entered:  # a line search is calling its closure again
            return
        if self.pace.is_logged(self._loop.position(self.pace.steps), self._rates()):
            self._read_gradients()

    def expect_step(self) -> None:
        if self._open and (self._open.record.applied or not self._open.is_entered):
            self.finish(None, skipped_too=True)
        step = self._open or self._begin()
        step.is_expected = True
        self._measure(step)

    def on_entry(self) -> None:
        if self._open and self._open.is_entered:  # the loop has not finished it, or it raised
            self.finish(None, skipped_too=False)
            self._open = None
        # torch's distributed checkpoints take a step at lr 0 only to create the optimizer's state.
        if self._is_first and called_from("torch.distributed.checkpoint"):
            return
        step = self._open or self._begin()
        step.is_entered = True
        self._checks.on_entry(step.record)
        self._start_meters(step)

    def on_closure(self) -> None:
        self._checks.on_closure()

    def on_gradients(self) -> None:
        if step := self._open:
            self._checks.on_gradients(step.record)
            self._measure(step)
            step.prepared = self._reader.prepare()

    def on_exit(self) -> None:
        if not (step := self._open):
            return
        record = step.record
        record.applied = True
        self._update_pace(step)
        step.prepared = step.prepared or self._reader.prepare()  # it may never have called its closure
        record.decays = self._reader.read(step.prepared)
        # A scaler calls a fused optimizer at every step, and leaves it to skip on the device.
        if (overflowed := getattr(self._optimizer, "found_inf", None)) is not None:
            record.tensors["overflowed"] = overflowed
        for index, decay in enumerate(record.decays):
            if isinstance(decay.step.second_moment, Tensor) and decay.rule and decay.rule.needs_second_moment:
                record.tensors.setdefault("second_moments", {})[index] = decay.step.second_moment
        for meter in self._tracker.meters:
            meter.after_step(record)
        self._checks.on_exit(record, step.position.precedes_logged)

    def on_done(self, other_hooks_ran: bool) -> None:
        if self._open and other_hooks_ran:
            self._checks.after_other_hooks(self._open.record)
        if not self._loop.finishes_steps:
            self.finish(self._loop.clipping(), skipped_too=False)

    def finish(self, clipping: float | None, skipped_too: bool) -> None:
        """Send the open step to the meters if it was taken or, with `skipped_too`, only expected."""
        step = self._open
        if step is None or not (step.record.applied or (skipped_too and step.is_expected)):
            return
        self._open, self.pace, record = None, step.pace, step.record
        record.clipping = clipping
        if not record.applied:
            step.prepared = self._reader.prepare()
            record.decays = self._reader.read(step.prepared, stepped=False)
        self._tracker.transfers.send(record.tensors, partial(self._arrive, step))
        if record.due and self._loop.waits_to_log:
            self._tracker.flush()

    def _arrive(self, step: _OpenStep, tensors: dict[Any, Any]) -> None:
        """Check a step and hand it to the tracker, now that its measurements are on the CPU."""
        record, decays = step.record, step.record.decays
        record.tensors = tensors
        for index, moment in tensors.get("second_moments", {}).items():
            decays[index] = decays[index]._replace(
                step=decays[index].step._replace(second_moment=moment.item())
            )
        if "overflowed" in tensors and tensors["overflowed"].any():
            record.applied, decays = False, [decay._replace(active=False) for decay in decays]
        record.decays = decays = self._reader.settle(step.prepared, decays)
        found = []
        for index, finding in list(self._checks.refutations(record, step.prepared, self._where)):
            self._reader.refuted.add(index)
            decays[index] = Decay(None, decays[index].step, decays[index].active)
            found.append(finding)
        for index, decay in enumerate(decays):
            if decay.rule is None and decay.active and index not in self._reader.refuted:
                found.append(findings.undetermined(type(stepper_of(self._optimizer, index)[0]).__name__))
        self._tracker.receive(record, found)

    def _begin(self) -> _OpenStep:
        position = self._loop.position(self.pace.steps)
        if self._is_first:
            require_visible_weights(self._optimizer)  # the model may have been sharded since the start
            self._is_first = False
            has_begun = bool(self.pace.steps) or self._loop.has_begun(self._optimizer)
            self._tracker.begin(has_begun)
            self._reader.started_late = has_begun or has_stepped(self._optimizer)
            if has_begun and not self.pace.steps:
                self.pace = Pace(start=position.step)
        opens_epoch = position.epoch is None or position.epoch != self.pace.epoch
        record = StepRecord(position.step, self.position, self.pace.steps_per_epoch(position), opens_epoch)
        self._open = _OpenStep(record, position)
        self._update_pace(self._open)
        return self._open

    def _update_pace(self, step: _OpenStep) -> None:
        """Hooks may set lr and λ up to the last moment, so this is done more than once in a step."""
        now = self._rates()
        if now != step.pace.rates:
            step.pace = self.pace.next(step.position, now)
            step.record.due |= self.pace.is_logged(step.position, now)
            step.record.rates_changed = step.pace.changed

    def _start_meters(self, step: _OpenStep) -> None:
        if step.record.due and not step.is_started:
            step.is_started = True
            for meter in self._tracker.meters:
                meter.before_step(step.record)

    def _measure(self, step: _OpenStep) -> None:
        if step.is_measured:
            return
        self._update_pace(step)
        if step.record.due:
            self._start_meters(step)
            if not self._has_gradients:
                self._read_gradients()
            for meter in self._tracker.meters:
                meter.before_update(step.record)
        step.is_measured, self._has_gradients = True, False

    def _read_gradients(self) -> None:
        self._has_gradients = True
        for meter in self._tracker.meters:
            meter.read_gradients(self._optimizer, self._loop.gradient_scale(self._optimizer))

    def _rates(self) -> list[float]:
        return [rate for group in self._optimizer.param_groups for rate in rates(group)]

    def _where(self, index: int) -> str:
        return findings.in_group(group_names(self._tracker.optimizers), (self.position, index))
