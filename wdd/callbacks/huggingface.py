"""The monitor as a callback of Hugging Face's Trainer."""

import inspect
import math
from typing import Any

from transformers.trainer_callback import (
    CallbackHandler,
    DefaultFlowCallback,
    ExportableState,
    TrainerCallback,
)

from wdd.errors import require
from wdd.monitor import dashboard, formats
from wdd.monitor.decay import DecayMeter
from wdd.monitor.loop import Loop, Position
from wdd.monitor.norms import NormMeter
from wdd.monitor.tracker import Tracker
from wdd.monitor.wrappers import hidden_weights, unwrap


class HuggingFaceMonitor(TrainerCallback, ExportableState):
    """Adds the weight decay and the norms to everything that the Trainer logs, and prints what is wrong.

    Args:
        prefix: Put before every tag.
        per_layer: Also log each parameter's norms, relative update and angle. A logged step then holds a
            copy of the weights.
    """

    def __init__(self, prefix: str = "", per_layer: bool = False) -> None:
        self._arguments = {"prefix": prefix, "per_layer": per_layer}
        self._meters = [DecayMeter(prefix), NormMeter(prefix, per_layer)]
        self._tracker: Tracker | None = None
        self._steps: dict[str, Any] | None = None  # the tracker's state, while there is no tracker

    @property
    def latest(self) -> dict[str, float]:
        """The latest value of each tag."""
        if self._tracker:
            self._tracker.flush()
        return self._meters[0].latest | self._meters[1].latest

    def state(self) -> dict[str, Any]:
        """What the Trainer keeps in a checkpoint's trainer_state.json."""
        self._finish_step()
        steps = self._tracker.state_dict() if self._tracker else self._steps
        saved = formats.packed(steps, [meter.state_dict() for meter in self._meters])
        return {"args": self._arguments, "attributes": {}, "wdd": saved}

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        require(not args.deepspeed, hidden_weights("DeepSpeed"))
        self._stop()
        handler = _calling_handler()
        # Move ahead of the Trainer's loggers, which would otherwise not see the tags that `on_log` adds.
        others = [callback for callback in handler.callbacks if callback is not self]
        place = 1 if others and isinstance(others[0], DefaultFlowCallback) else 0
        handler.callbacks = [*others[:place], self, *others[place:]]
        self._steps = None
        for meter in self._meters:
            meter.reset()
        # The Trainer reads a checkpoint's callback states, but hands them over only if it is asked to.
        saved = state.stateful_callbacks.setdefault(type(self).__name__, self.state())
        mine = [
            each
            for each in (saved if isinstance(saved, list) else [saved])
            if each["args"]["prefix"] == self._arguments["prefix"]
        ]
        if state.global_step and mine:
            self._steps, meters = formats.unpacked(mine[-1]["wdd"])
            for meter, own in zip(self._meters, meters, strict=True):
                meter.load_state_dict(own)
        self._loop = _TrainerLoop(args, state, handler)
        self._loop.scaler = getattr(parts["optimizer"], "scaler", None)
        self._tracker = Tracker(
            self._loop, [unwrap(parts["optimizer"])], parts["model"], self._meters, self._steps
        )
        self._tracker.write_dashboard()

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._finish_step()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._tracker:
            self._tracker.expect_step(self._tracker.optimizers[0])

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # A logged step stays open until `on_log`, which brings the norm of the gradients before clipping.
        if not (control.should_log or self._loop.logs_at_epoch_end(state.global_step)):
            self._finish_step()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **parts: Any) -> None:
        if not self._tracker:
            return
        self._finish_step(logs.get("grad_norm"))
        self._tracker.flush()
        if tags := self._loop.unlogged.pop(state.global_step, None):
            logs.update(tags)
            if state.log_history and state.log_history[-1].get("step") == state.global_step:
                state.log_history[-1].update(tags)

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self._tracker:
            self._finish_step()
            self._tracker.end()
        self._stop()

    def _finish_step(self, unclipped_norm: float | None = None) -> None:
        """The Trainer clips before any callback sees the gradients, and only its log says by how much."""
        if not self._tracker:
            return
        limit, clipping = self._loop.args.max_grad_norm, None
        if not limit or limit <= 0:
            clipping = 1.0
        elif unclipped_norm is not None and math.isfinite(unclipped_norm):
            clipping = min(1.0, limit / (float(unclipped_norm) + 1e-6))  # as in `clip_grad_norm_`
        self._tracker.finish_steps(clipping)

    def _stop(self) -> None:
        if self._tracker:
            self._tracker.close()
            self._steps, self._tracker = self._tracker.state_dict(), None
            del self._loop


class _TrainerLoop(Loop):
    """The Trainer decides when to log, so tags wait for it.

    Attributes:
        unlogged: The tags of the latest measured step, by its number, until the Trainer logs them.
    """

    first_step = 1
    finishes_steps = True

    def __init__(self, args: Any, state: Any, handler: Any) -> None:
        self.args, self._state, self._handler = args, state, handler
        self.is_main = state.is_world_process_zero
        self.unlogged: dict[int, dict[str, float]] = {}
        try:
            self._epoch_length = math.ceil(len(handler.train_dataloader) / args.gradient_accumulation_steps)
        except TypeError:  # a stream has no length
            self._epoch_length = 0

    def logs_at_epoch_end(self, steps: int) -> bool:
        """Whether the Trainer logs by epoch, and one may end after this many steps."""
        ends_epoch = (
            not self._epoch_length or steps % self._epoch_length == 0 or steps == self._state.max_steps
        )
        return self.args.logging_strategy == "epoch" and ends_epoch

    def position(self, steps_seen: int) -> Position:
        step = self._state.global_step
        interval = int(self._state.logging_steps) if self.args.logging_strategy == "steps" else 0
        is_logged = step + 1 == self._state.max_steps or (
            bool(self._epoch_length) and self.logs_at_epoch_end(step + 1)
        )
        return Position(step, interval, epoch_length=self._epoch_length or None, is_logged=is_logged)

    def log(self, tags: dict[str, float], step: int) -> None:
        has_mlflow = any("MLflow" in type(callback).__name__ for callback in self._handler.callbacks)
        self.unlogged = {step: dashboard.for_mlflow(tags) if has_mlflow else tags}

    def writers(self) -> list[Any]:
        return [writer for each in self._handler.callbacks if (writer := getattr(each, "tb_writer", None))]


def _calling_handler() -> CallbackHandler:
    """The Trainer's list of callbacks. A callback gets no reference to it, so it is found on the stack."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), CallbackHandler):
        frame = frame.f_back
    require(frame, "HuggingFaceMonitor must be given to a Trainer, as one of its callbacks")
    return frame.f_locals["self"]  # type: ignore[union-attr]
