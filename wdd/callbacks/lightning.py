"""The monitor as two Lightning callbacks.

They work under both `lightning` and `pytorch_lightning`. Each package has its own classes, so strategies and
loggers are recognised by class name.
"""

import math
from typing import Any

from torch.optim import Optimizer

from wdd.errors import require
from wdd.monitor import dashboard, formats
from wdd.monitor.decay import DecayMeter
from wdd.monitor.loop import Loop, Position
from wdd.monitor.meter import Meter
from wdd.monitor.norms import NormMeter
from wdd.monitor.tracker import Tracker
from wdd.monitor.wrappers import hidden_weights, unwrap

try:
    from lightning.pytorch import Callback
except ModuleNotFoundError:
    from pytorch_lightning import Callback  # type: ignore[assignment]


class _Monitor(Callback):
    """Holds one meter. A trainer's monitors share one tracker, which the first of them drives."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._tracker: Tracker | None = None
        self._steps: dict[str, Any] | None = None  # the tracker's state, while there is no tracker
        self._led: list[_Monitor] = []  # all of the trainer's monitors, if this is the first

    @property
    def prefix(self) -> str:
        return self._meter.prefix

    @property
    def latest(self) -> dict[str, float]:
        """The latest value of each tag."""
        return self._meter.latest

    @property
    def state_key(self) -> str:
        return self._generate_state_key(prefix=self.prefix)

    def state_dict(self) -> dict[str, Any]:
        steps = self._tracker.state_dict() if self._tracker else self._steps
        return formats.packed(steps, [self._meter.state_dict()])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._steps, (own,) = formats.unpacked(state_dict)
        self._meter.load_state_dict(own)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        hides_weights = _is_a(trainer.strategy, "DeepSpeedStrategy") or _is_a(
            trainer.strategy, "FSDPStrategy"
        )
        require(stage != "fit" or not hides_weights, hidden_weights(type(trainer.strategy).__name__))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        monitors = [callback for callback in trainer.callbacks if isinstance(callback, _Monitor)]
        if self is not monitors[0]:
            return
        self._stop()
        if trainer.global_step == 0:
            for monitor in monitors:
                monitor._steps = None
                monitor._meter.reset()
        self._start(trainer, monitors).write_dashboard()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if (tracker := self._own_tracker) and tracker.optimizers != list(map(unwrap, trainer.optimizers)):
            monitors = self._led  # a callback has replaced an optimizer
            self._stop()
            self._start(trainer, monitors)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        # Manual optimization clips before it steps, so the step's hook would come too late.
        if (tracker := self._own_tracker) and not pl_module.automatic_optimization:
            for optimizer in tracker.optimizers:
                tracker.read_gradients(optimizer)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        if tracker := self._own_tracker:
            tracker.expect_step(unwrap(optimizer))

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if tracker := self._own_tracker:
            tracker.finish_steps()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if tracker := self._own_tracker:
            tracker.flush()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if (tracker := self._own_tracker) and not trainer.fast_dev_run:
            tracker.end()
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop()

    @property
    def _own_tracker(self) -> Tracker | None:
        return self._tracker if self._led else None

    def _start(self, trainer: Any, monitors: list["_Monitor"]) -> Tracker:
        saved = [monitor._steps for monitor in monitors if monitor._steps]
        # In format 1, each callback kept its own list of findings.
        state = (
            saved[0] | {"reported": sorted({kind for each in saved for kind in each["reported"]})}
            if saved
            else None
        )
        optimizers, meters = list(map(unwrap, trainer.optimizers)), [monitor._meter for monitor in monitors]
        tracker = Tracker(_LightningLoop(trainer), optimizers, trainer.lightning_module, meters, state)
        self._led = monitors
        for monitor in monitors:
            monitor._tracker = tracker
        return tracker

    def _stop(self) -> None:
        """Let go of the trainer, since a monitor may outlive the run or be pickled."""
        if tracker := self._own_tracker:
            tracker.close()
            state, monitors, self._led = tracker.state_dict(), self._led, []
            for monitor in monitors:
                monitor._tracker, monitor._steps = None, state


class WeightDecayMonitor(_Monitor):
    """Logs the learning rate and the weight decay that each optimizer step really applies, and prints what is
    wrong with it.

    Args:
        prefix: Put before every tag.
    """

    def __init__(self, prefix: str = "") -> None:
        super().__init__(DecayMeter(prefix))


class NormMonitor(_Monitor):
    """Logs the norms of the weights, of the loss's gradient, and of that gradient with the decay added.

    Args:
        prefix: Put before every tag.
        per_layer: Also log each parameter's norms, relative update and angle. A logged step then holds a
            copy of the weights.
    """

    def __init__(self, prefix: str = "", per_layer: bool = False) -> None:
        super().__init__(NormMeter(prefix, per_layer))


class _LightningLoop(Loop):
    def __init__(self, trainer: Any) -> None:
        self._trainer, self.is_main = trainer, trainer.is_global_zero
        self._began_late = trainer.global_step > 0
        self.scaler = getattr(trainer.precision_plugin, "scaler", None)

    def position(self, steps_seen: int) -> Position:
        trainer = self._trainer
        # `self.log` puts a value at the count of batches that stepped. `global_step` is that count only under
        # automatic optimization: otherwise it counts the steps of every optimizer.
        is_automatic = trainer.lightning_module.automatic_optimization
        step = trainer.global_step if is_automatic else trainer.fit_loop.total_batch_idx
        batches = trainer.num_training_batches
        length = None if batches == math.inf else math.ceil(batches / trainer.accumulate_grad_batches)
        return Position(step, trainer.log_every_n_steps, trainer.current_epoch, length)

    def has_begun(self, optimizer: Optimizer) -> bool:
        return self._began_late

    def log(self, tags: dict[str, float], step: int) -> None:
        for logger in self._trainer.loggers:
            logger.log_metrics(
                dashboard.for_mlflow(tags) if _is_a(logger, "MLFlowLogger") else dict(tags), step=step
            )

    def writers(self) -> list[Any]:
        return [logger.experiment for logger in self._trainer.loggers if _is_a(logger, "TensorBoardLogger")]


def _is_a(value: object, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(value).__mro__)
