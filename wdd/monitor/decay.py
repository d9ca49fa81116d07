"""The meter of lr and the decay/* tags."""

import math
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from wdd.decay.rules import Step
from wdd.monitor import findings
from wdd.monitor.findings import Subject, Tally
from wdd.monitor.meter import Meter, StepRecord, Values
from wdd.monitor.probe import loses_small_decay
from wdd.monitor.products import sharded_products
from wdd.monitor.reading import Decay, rates
from wdd.monitor.samples import Sample
from wdd.monitor.shards import layout_of
from wdd.monitor.wrappers import device_of, group_names, is_wdds, stepper_of

GroupKey = tuple[int, int]  # the optimizer's position, and the group's in it


class _Label(NamedTuple):
    name: str
    trained_weights: int
    subject: Subject


class DecayMeter(Meter):
    """The learning rate and the weight decay that each step really applies, and what is wrong with it."""

    def __init__(self, prefix: str = "") -> None:
        self._unread: dict[int, StepRecord] = {}  # each optimizer's last step, if not yet in `latest`
        super().__init__(prefix)

    @property
    def latest(self) -> dict[str, float]:
        self._catch_up()
        return self._latest

    def attach(self, optimizers: list[Optimizer], model: nn.Module | None) -> None:
        self._catch_up()
        super().attach(optimizers, model)
        self._labels: dict[GroupKey, _Label] = {}
        self._loses: dict[tuple[Optimizer, torch.dtype], bool] = {}
        for position in range(len(optimizers)):
            self._label(position)

    def _fresh_state(self) -> dict[str, Any]:
        return {"groups": {}, "saw_every_step": True}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "groups": {key: asdict(each) for key, each in self._state["groups"].items()}
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._state["groups"] = {key: Tally(**each) for key, each in state["groups"].items()}

    def begin(self, is_late: bool) -> None:
        if is_late and not self._state["groups"]:
            self._state["saw_every_step"] = False
            self.findings.append(findings.late_start())

    def before_step(self, record: StepRecord) -> None:
        self._label(record.optimizer)  # weights may have been frozen or thawed
        groups = enumerate(self._optimizers[record.optimizer].param_groups)
        samples = {
            index: Sample(group, tensors=64, elements=2**16)
            for index, group in groups
            if rates(group)[1] or "weight_decay" not in group  # some optimizers have another name for λ
        }
        record.notes[self] = {
            i: (each, [view.clone() for view in each.views()]) for i, each in samples.items()
        }

    def before_update(self, record: StepRecord) -> None:
        for sample, old in record.notes.get(self, {}).values():
            old[:] = [
                each if param.grad is not None else None
                for param, each in zip(sample.params, old, strict=True)
            ]

    def after_step(self, record: StepRecord) -> None:
        for index, (sample, old) in record.notes.pop(self, {}).items():
            pairs = [
                (layout_of(param), (before, after - before))
                for param, before, after in zip(sample.params, old, sample.views(), strict=True)
                if before is not None
            ]
            device = device_of(self._optimizers[record.optimizer])
            record.tensors.setdefault(self, {})[index] = sharded_products(pairs, device)

    def receive(self, record: StepRecord) -> Values:
        count = len(record.decays)
        if (record.optimizer, count - 1) not in self._labels or (record.optimizer, count) in self._labels:
            self._label(record.optimizer)  # a group has been added or removed
        for index, decay in enumerate(record.decays):
            key = record.optimizer, index
            if index in record.disturbed:
                self.findings += findings.after_outside_change(self._tally(key), self._labels[key].subject)
            if decay.active:
                self.findings += findings.after_step(self._tally(key), decay, self._labels[key].subject)
        self._unread[record.optimizer] = record
        return self._tags(self._unread.pop(record.optimizer)) if record.due else {}

    def _catch_up(self) -> None:
        """The tags of a step that is not logged are worked out only if somebody asks for them."""
        while self._unread:
            self.publish(self._tags(self._unread.popitem()[1]))

    def _tags(self, record: StepRecord) -> Values:
        values: Values = {}
        main, changes = self._main_group(), record.tensors.get(self, {})
        for index, decay in enumerate(record.decays):
            key = record.optimizer, index
            tally, label = self._tally(key), self._labels[key]
            own = _values(decay, tally, record.steps_per_epoch)
            if record.due or own["decay/per_step"] is None:
                shrink = decay.share_lost if index in changes and own["decay/per_step"] else None
                own["decay/to_update"] = (
                    _to_update(changes[index].tolist(), shrink, label) if shrink else None
                )
            if key == main:
                values |= own
            if len(self._labels) > 1:
                values |= {f"{tag}/{label.name}": value for tag, value in own.items()}
        return values

    def end(self) -> None:
        self._catch_up()
        main = self._main_group()
        for key, label in self._labels.items():
            self.findings += findings.at_end(self._tally(key), label.subject, is_main=key == main)

    def _tally(self, key: GroupKey) -> Tally:
        tallies, name = self._state["groups"], f"{key[0]}/{key[1]}"
        if name not in tallies:
            tallies[name] = Tally(kept=1.0 if self._state["saw_every_step"] else None)
        return tallies[name]

    def _main_group(self) -> GroupKey | None:
        """The group with the most trained weights, of those that are or were decayed."""

        def rank(key: GroupKey) -> tuple[bool, int]:
            weights, group = self._labels[key].trained_weights, self._optimizers[key[0]].param_groups[key[1]]
            return bool(weights and (self._tally(key).was_decayed or rates(group)[1])), weights

        return max(self._labels, key=rank, default=None)

    def _label(self, position: int) -> None:
        """Describe only one optimizer's groups: while it steps, Lightning may freeze the others' weights."""
        names = group_names(self._optimizers)
        if not self._labels.keys() <= names.keys():  # a group has been removed, and its tags go with it
            self._labels = {key: label for key, label in self._labels.items() if key in names}
            self._latest.clear()
        for index, group in enumerate(self._optimizers[position].param_groups):
            name, weights = names[position, index], [p.numel() for p in group["params"] if p.requires_grad]
            where = findings.in_group(names, (position, index))
            subject = describe(self._optimizers[position], index, where, self._loses)
            self._labels[position, index] = _Label(name, sum(weights), subject)


def describe(
    optimizer: Optimizer, index: int, where: str, loses: dict[tuple[Optimizer, torch.dtype], bool]
) -> Subject:
    """A group as the findings need it. `loses` caches the test for rounding, which takes many steps."""
    stepper, group = stepper_of(optimizer, index)[0], optimizer.param_groups[index]

    def is_lost(dtype: torch.dtype, step: Step, shrink: float) -> bool:
        if (stepper, dtype) not in loses:
            loses[stepper, dtype] = not is_wdds(stepper) and bool(
                loses_small_decay(stepper, group, dtype, step, shrink)
            )
        return loses[stepper, dtype]

    dtypes = frozenset(param.dtype for param in group["params"] if param.requires_grad)
    return Subject(type(stepper).__name__, where, dtypes, is_lost)


def _values(decay: Decay, tally: Tally, steps_per_epoch: float | None) -> Values:
    shrink, effective = decay.per_step, decay.effective
    if not decay.active or (shrink and 0 < shrink < tally.lost_below):
        shrink = effective = None
    timescale = 1 / shrink if shrink and shrink > 0 and not decay.cautious else None
    has_share = decay.rule is not None and (not decay.rule.in_gradient or decay.l2_share is not None)
    return {
        "lr": None if math.isnan(decay.step.lr) else decay.step.lr,
        "decay/per_step": shrink,
        "decay/effective": None if effective == math.inf else effective,
        "decay/kept": tally.kept if has_share else None,
        "decay/timescale_steps": timescale,
        "decay/timescale_epochs": timescale / steps_per_epoch if timescale and steps_per_epoch else None,
    }


def _to_update(products: list[float], shrink: float, label: _Label) -> float | None:
    """‖d·θ‖/‖lr·u‖, from ‖θ‖², θ·Δ and ‖Δ‖², where Δ = −d·θ − lr·u."""
    weights, along, change = products
    update = change + shrink * (2 * along + shrink * weights)
    # An update that is hardly above the weights' rounding cannot be told from it.
    noise = 64 * max((torch.finfo(dtype).eps for dtype in label.subject.dtypes), default=0)
    return abs(shrink) * math.sqrt(weights / update) if update > noise**2 * weights else None
