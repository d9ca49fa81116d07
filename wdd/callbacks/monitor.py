"""What the monitors share: following the optimizer steps, choosing which to log, and writing."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import Tensor
from torch.optim import Optimizer

from wdd.callbacks import dashboard
from wdd.callbacks.scaling import loss_scale
from wdd.callbacks.transfer import Transfers
from wdd.errors import require
from wdd.monitor.reading import Decay, DecayReader, rates

Values = dict[str, float | None]


@dataclass
class StepRecord:
    """One step of one optimizer.

    Attributes:
        index: The trainer's `global_step` before it.
        optimizer: The optimizer's position in `trainer.optimizers`.
        pace: That optimizer's progress, for the next step to compare with.
        due: Whether it is logged.
        decays: Each parameter group's decay.
        applied: False if a float16 scaler skipped it.
        tensors: What was measured on the device.
    """

    index: int
    optimizer: int
    pace: dict[str, Any]
    due: bool
    decays: list[Decay]
    applied: bool = True
    tensors: dict[str, Tensor] = field(default_factory=dict)


class Monitor(Callback, ABC):
    """Follows every optimizer step. The state changes only once a step is complete, so that any checkpoint
    holds whole steps.

    Attributes:
        latest: The latest value of each tag.
    """

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix + "/" if prefix[-1:].isalnum() else prefix
        self.latest: dict[str, float] = {}
        self._state = self._fresh_state()
        self._transfers = Transfers()
        self._readers: dict[Optimizer, DecayReader] = {}
        self._open: StepRecord | None = None

    def _fresh_state(self) -> dict[str, Any]:
        """The state before the first step, in primitives only."""
        return {"paces": {}, "reported": []}

    def _before_step(self, record: StepRecord, optimizer: Optimizer) -> None:
        """Add to `record.tensors` while the weights are still the old ones."""

    def _after_step(self, record: StepRecord) -> None:
        """Add to `record.tensors` once the weights are the new ones."""

    @abstractmethod
    def _receive(self, record: StepRecord, measured: dict[str, Any]) -> None:
        """Account for a step, whose tensors have reached the host as `measured`."""

    @property
    def state_key(self) -> str:
        return self._generate_state_key(prefix=self.prefix)

    def state_dict(self) -> dict[str, Any]:
        self._catch_up()
        return copy.deepcopy(self._state | {"latest": self.latest})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = copy.deepcopy(state_dict)
        self.latest = self._state.pop("latest")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        is_sharded = isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy)
        require(
            stage != "fit" or not is_sharded,
            f"{type(self).__name__} cannot run under {type(trainer.strategy).__name__}: each rank sees "
            "only a shard of the weights and gradients. Use one device or DDP, or remove the monitor.",
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer = trainer
        self._open = None
        if trainer.global_step == 0:
            self._state, self.latest = self._fresh_state(), {}
        self._readers = self._monitors[0]._readers  # one probe serves them all
        if self is self._monitors[0]:
            dashboard.write_layout(trainer, [monitor.prefix for monitor in self._monitors])

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if self._open and self._open.index == trainer.global_step:
            return  # a line search is running the closure again
        if not optimizer.param_groups:
            return  # Lightning's stand-in for no optimizer
        self._close_step()
        position = trainer.optimizers.index(optimizer)
        if optimizer not in self._readers:
            self._readers[optimizer] = DecayReader(optimizer)
        pace, due = self._next_pace(position)
        record = StepRecord(trainer.global_step, position, pace, due, self._readers[optimizer].read())
        if (scale := loss_scale(trainer)) is not None:
            record.tensors["loss_scale"] = scale
        self._before_step(record, optimizer)
        self._open = record

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # With a scaler, Lightning counts the step of a batch that returned no loss, but does not take it.
        if self._open and "loss_scale" in self._open.tensors and pl_module.automatic_optimization:
            self._open.applied = bool(outputs)
        self._close_step()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._catch_up()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._catch_up()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":  # the monitor may outlive the run, or be pickled
            self._readers, self._open = {}, None
            vars(self).pop("_trainer", None)

    @property
    def _monitors(self) -> list["Monitor"]:
        callbacks = self._trainer.callbacks  # type: ignore[attr-defined]
        return [callback for callback in callbacks if isinstance(callback, Monitor)]

    def _next_pace(self, position: int) -> tuple[dict[str, Any], bool]:
        """An optimizer's progress after its coming step, and whether that step is logged."""
        trainer = self._trainer
        now = [rate for group in trainer.optimizers[position].param_groups for rate in rates(group)]
        start = {"steps": trainer.global_step if len(trainer.optimizers) == 1 else 0, "rates": now}
        last = self._state["paces"].get(position, start)
        pace = {
            "steps": last["steps"] + 1,
            "batches": trainer.fit_loop.total_batch_idx + 1,
            "epoch": trainer.current_epoch,
            "opens_epoch": trainer.current_epoch != last.get("epoch"),
            "rates": now,
            "changed": now != last["rates"],
        }
        interval = trainer.log_every_n_steps  # type: ignore[attr-defined]
        due = (
            pace["opens_epoch"]
            or (interval > 0 and pace["steps"] % interval == 0)
            or (pace["changed"] and not last.get("changed"))  # a schedule by step keeps to the interval
        )
        return pace, due

    def _close_step(self) -> None:
        record = self._open
        if record is None or record.index == self._trainer.global_step:
            return
        self._open = None
        self._state["paces"][record.optimizer] = record.pace
        if (scale := loss_scale(self._trainer)) is not None:
            record.tensors["skipped"] = scale < record.tensors.pop("loss_scale")
        moment = self._readers[self._trainer.optimizers[record.optimizer]].second_moment()
        if isinstance(moment, Tensor):
            record.tensors["second_moment"] = moment
        self._after_step(record)
        self._transfers.send(record.tensors, partial(self._complete, record, moment))

    def _catch_up(self) -> None:
        self._close_step()
        self._transfers.wait()

    def _complete(self, record: StepRecord, moment: Any, measured: dict[str, Any]) -> None:
        record.applied = record.applied and not measured.get("skipped")
        if moment is not None and record.applied:
            moment = measured.get("second_moment", moment)
            record.decays = [d._replace(step=d.step._replace(second_moment=moment)) for d in record.decays]
        if any(decay.rule is None and decay.active for decay in record.decays) and self is self._monitors[0]:
            name = type(self._trainer.optimizers[record.optimizer]).__name__
            self._report(
                f"undetermined/{name}",
                f"The weight decay of {name} cannot be determined: a small copy of it neither shrinks every "
                "weight by one share nor adds an L2 term to the gradient, or cannot step alone. The tags "
                "that need it are left out; lr and the gradient and weight norms are still logged.",
                record.index,
            )
        self._receive(record, measured)

    def _publish(self, values: Values, record: StepRecord) -> None:
        """Update `latest`, and log if the step is due. None stands for a value that this step lacks."""
        present = {}
        for tag, value in values.items():
            if value is None:
                self.latest.pop(self.prefix + tag, None)
            else:
                present[self.prefix + tag] = value
        self.latest.update(present)
        if present and record.due and self._trainer.is_global_zero:
            for logger in self._trainer.loggers:
                logger.log_metrics(dict(present), step=record.index)

    def _report(self, kind: str, message: str, step: int) -> None:
        """Print a finding and keep it in TensorBoard, once for each kind."""
        if kind in self._state["reported"]:
            return
        self._state["reported"].append(kind)
        if self._trainer.is_global_zero:
            print(f"wdd, step {step}: {message}")
            dashboard.write_text(self._trainer, f"{self.prefix}findings/{kind}", message, step)
