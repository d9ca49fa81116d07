"""The monitor of lr and the decay/* tags."""

import math
from collections import Counter
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from wdd.callbacks import findings
from wdd.callbacks.monitor import Monitor, StepRecord, Values
from wdd.monitor.reading import Decay, rates

GroupKey = tuple[int, int]  # the optimizer's position, and the group's in it


class _Label(NamedTuple):
    name: str
    trained_weights: int


class WeightDecayMonitor(Monitor):
    """Logs the learning rate and the weight decay that each optimizer step really applies, and prints what is
    wrong with it.

    Args:
        prefix: Put before every tag.
    """

    def __init__(self, prefix: str = "") -> None:
        super().__init__(prefix)
        self._labels: dict[GroupKey, _Label] = {}
        self._labelled: tuple[int, ...] = ()

    def _fresh_state(self) -> dict[str, Any]:
        return super()._fresh_state() | {"groups": {}, "saw_every_step": True}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._labelled = ()
        if trainer.global_step and not self._state["paces"]:
            self._state["saw_every_step"] = False
            message = "The checkpoint was saved without this monitor, so decay/kept is unknown and left out."
            self._report("late_start", message, trainer.global_step)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # Not within the step, where `toggle_optimizer` freezes the other optimizers' weights.
        shape = (trainer.current_epoch, *(len(optimizer.param_groups) for optimizer in trainer.optimizers))
        if shape != self._labelled:
            self._labels, self._labelled = _label_groups(trainer.optimizers), shape

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._catch_up()
        if trainer.fast_dev_run or not self._labels:  # type: ignore[attr-defined]
            return
        main = self._main_group()
        for key in self._labels:
            for kind, message in findings.at_end(self._history(key), self._subject(key), is_main=key == main):
                self._report(kind, message, trainer.global_step - 1)

    def _before_step(self, record: StepRecord, optimizer: Optimizer) -> None:
        if (record.optimizer, len(record.decays) - 1) not in self._labels:  # added within the batch
            self._labels = _label_groups(self._trainer.optimizers)

    def _receive(self, record: StepRecord, measured: dict[str, Any]) -> None:
        values: Values = {}
        main = self._main_group()
        for index, decay in enumerate(record.decays):
            key = record.optimizer, index
            history = self._history(key)
            if record.applied and decay.active:
                for kind, message in findings.after_step(history, decay, self._subject(key)):
                    self._report(kind, message, record.index)
            own = self._values(decay, history["kept"], self._steps_per_epoch(record))
            if key == main:
                values |= own
            if len(self._labels) > 1:
                values |= {f"{tag}/{self._labels[key].name}": value for tag, value in own.items()}
        self._publish(values, record)

    def _history(self, key: GroupKey) -> findings.History:
        histories = self._state["groups"].setdefault(key[0], {})
        if key[1] not in histories:
            histories[key[1]] = findings.new_history(kept=1.0 if self._state["saw_every_step"] else None)
        return histories[key[1]]

    def _subject(self, key: GroupKey) -> findings.Subject:
        optimizer = self._trainer.optimizers[key[0]]
        name = self._labels[key].name if len(self._labels) > 1 else None
        return findings.Subject(optimizer, optimizer.param_groups[key[1]], name)

    def _main_group(self) -> GroupKey | None:
        """The decayed group with the most weights."""

        def rank(key: GroupKey) -> tuple[bool, int]:
            weights = self._labels[key].trained_weights
            _, weight_decay = rates(self._trainer.optimizers[key[0]].param_groups[key[1]])
            return bool(weights and weight_decay), weights

        return max(self._labels, key=rank, default=None)

    @staticmethod
    def _values(decay: Decay, kept: float | None, steps_per_epoch: float | None) -> Values:
        shrink, effective = (decay.per_step, decay.effective) if decay.active else (None, None)
        timescale = 1 / shrink if shrink else None
        return {
            "lr": None if math.isnan(decay.step.lr) else decay.step.lr,
            "decay/per_step": shrink,
            "decay/effective": None if effective == math.inf else effective,
            "decay/kept": None if decay.rule is None or decay.rule.in_gradient else kept,
            "decay/timescale_steps": timescale,
            "decay/timescale_epochs": timescale / steps_per_epoch if timescale and steps_per_epoch else None,
        }

    def _steps_per_epoch(self, record: StepRecord) -> float | None:
        batches = self._trainer.num_training_batches
        if batches == math.inf:
            return None
        if self._trainer.lightning_module.automatic_optimization:
            return math.ceil(batches / self._trainer.accumulate_grad_batches)
        # Only the steps so far tell how often a manual optimizer steps.
        share = record.pace["steps"] / record.pace["batches"]
        return batches * share if self._state["saw_every_step"] else None


def _label_groups(optimizers: list[Optimizer]) -> dict[GroupKey, _Label]:
    groups = {(i, j): group for i, each in enumerate(optimizers) for j, group in enumerate(each.param_groups)}
    uses = Counter(group.get("name") for group in groups.values())
    labels = {}
    for (i, j), group in groups.items():
        place = f"optimizer{i}_group{j}" if len(optimizers) > 1 else f"group{j}"
        name = group.get("name")
        name = place if name is None else str(name) if uses[name] == 1 else f"{name}_{place}"
        labels[i, j] = _Label(name, sum(param.numel() for param in group["params"] if param.requires_grad))
    return labels
