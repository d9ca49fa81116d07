"""Checks the predicted decay against a sample of the real weights, at logged steps.

The samples are copied to the CPU with the step's other measurements, and are compared there.
"""

from collections.abc import Callable, Iterator
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

from wdd.monitor import findings
from wdd.monitor.meter import Finding, StepRecord
from wdd.monitor.probe import FittedRule, none_if_it_raises, share_removed
from wdd.monitor.reading import Decay, Prepared
from wdd.monitor.samples import largest_trained
from wdd.monitor.shards import local_part
from wdd.monitor.wrappers import device_of, is_torchs, is_wdds, stepper_of
from wdd.optim.twin import Settings, Twin, is_plain, isolated, silenced, wrapped_by

_FIRST_REPLAYS, _LATER_REPLAYS = 16, 4  # how many tensors the first check replays, and each later one
_WATCHED = 4  # how many tensors of each group are watched for a change from outside the optimizer
_WHOLE = 2**12  # a tensor of up to this many elements is replayed whole; of a larger one, only a corner


class Checks:
    """The checks of one optimizer. A step calls the methods above `refutations` in their order here."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._outside, self._replay = _OutsideCheck(optimizer), _ReplayCheck(optimizer)
        self._is_on, self._has_run = False, False  # the first step is checked, and then every logged one
        self._sizes: list[int] = []
        self._with_repeats: list[int] = []  # the groups that list a parameter twice
        self._first_params: dict[int, int] = {}  # each group's first parameter's id, to notice a new group

    def on_entry(self, record: StepRecord) -> None:
        for index, group in enumerate(self._optimizer.param_groups):
            for param in group["params"][:1]:
                if self._first_params.get(index, id(param)) != id(param):
                    record.disturbed.add(index)
                self._first_params[index] = id(param)
        self._compare(record)  # with the weights after the previous step, if they were sampled
        self._is_on, self._has_run = record.due or not self._has_run, True
        if self._is_on:
            self._outside.choose_tensors()
            record.notes[self], record.tensors["replays"] = self._replay.before_step()

    def on_closure(self) -> None:
        if self._is_on:
            self._outside.mark()

    def on_gradients(self, record: StepRecord) -> None:
        if self._is_on:
            self._compare(record)
            self._replay.add_gradients(record.notes[self], record.tensors["replays"])

    def on_exit(self, record: StepRecord, precedes_logged: bool) -> None:
        if self._is_on:
            self._replay.add_results(record.notes[self], record.tensors["replays"])
        if self._is_on or precedes_logged:
            self._outside.mark()

    def after_other_hooks(self, record: StepRecord) -> None:
        if self._is_on:
            self._compare(record)
            self._outside.mark()

    def refutations(
        self, record: StepRecord, prepared: list[Prepared], where: Callable[[int], str]
    ) -> Iterator[tuple[int, Finding]]:
        """Each group whose real weights do not follow `record.decays`, with the finding.

        A group that other code has changed, but not simply shrunk, is only added to `record.disturbed`.
        """
        groups = self._optimizer.param_groups[: len(record.decays)]
        if self._sizes != (sizes := [len(group["params"]) for group in groups]):
            self._sizes = sizes
            self._with_repeats = [i for i, group in enumerate(groups) if len(set(group["params"])) < sizes[i]]
        for index in self._with_repeats:
            if record.decays[index].step.weight_decay:
                yield index, findings.listed_twice(where(index))
        for index, shrink in _OutsideCheck.changes(record.tensors.get("outside", [])):
            if shrink is None or index >= len(groups):
                record.disturbed.add(index)
            else:
                yield index, findings.outside_decay(where(index), shrink)
        if not (record.applied and record.notes.get(self)):
            return
        for index, extra in self._replay.disagreements(
            record.notes[self], record.tensors["replays"], prepared, record.decays
        ):
            name = type(stepper_of(self._optimizer, index)[0]).__name__
            predicted = record.decays[index].per_step or 0
            yield index, findings.contradicted(name, where(index), predicted + extra, predicted)

    def _compare(self, record: StepRecord) -> None:
        if stretch := self._outside.compare():
            record.tensors.setdefault("outside", []).append(stretch)


# A sample of the weights before other code ran, joined to the same sample afterwards. Then, for each group,
# its number of elements in the sample and its dtype's epsilon.
_Stretch = tuple[Tensor, list[int], list[float]]


class _OutsideCheck:
    """Notices a change that the optimizer did not make: one in a hook, a callback or the training loop.

    `mark` samples the weights before other code runs, and `compare` samples them again afterwards.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._params: list[list[Tensor]] = []
        self._marked: Tensor | None = None

    def choose_tensors(self) -> None:
        device = device_of(self._optimizer)
        self._params = [
            [param for param in largest_trained(group, _WATCHED) if param.device == device]
            for group in self._optimizer.param_groups
        ]

    def mark(self) -> None:
        self._marked = torch.cat([piece for group in self._pieces() for piece in group] or [torch.zeros(0)])

    def compare(self) -> _Stretch | None:
        """Both samples, if `mark` has been called since the last time.

        They are joined in one tensor to keep this cheap: it also runs at steps that are not logged.
        """
        marked, self._marked = self._marked, None
        if marked is None:
            return None
        groups = self._pieces()
        precisions = [max((torch.finfo(each.dtype).eps for each in group), default=0.0) for group in groups]
        sizes = [sum(map(len, group)) for group in groups]
        return torch.cat([marked, *chain.from_iterable(groups)]), sizes, precisions

    def _pieces(self) -> list[list[Tensor]]:
        return [[_spread(local_part(param).detach()) for param in params] for params in self._params]

    @staticmethod
    def changes(stretches: list[_Stretch]) -> Iterator[tuple[int, float | None]]:
        """Each group that changed by more than rounding, and the share lost if all changes were shrinks."""
        for both, sizes, precisions in stretches:
            before, after = both.to(torch.promote_types(both.dtype, torch.float64)).tensor_split(2)
            if len(both) != 2 * sum(sizes) or torch.equal(before, after):  # a weight may have been resized
                continue
            for index, (then, now) in enumerate(zip(before.split(sizes), after.split(sizes), strict=True)):
                shrink = share_removed(then.abs(), now.abs())
                if (now.abs() <= then.abs()).all() and shrink > precisions[index] / 4:
                    yield index, shrink
                elif (now - then).norm() > 8 * precisions[index] * then.norm():
                    yield index, None


def _spread(weight: Tensor) -> Tensor:
    """A view of about 128 elements, from all over the tensor's memory."""
    stride = weight.numel() // 128 + 1
    return weight.as_strided((weight.numel() // stride,), (stride,))


class _Replay(NamedTuple):
    group: int
    param: Tensor
    corner: tuple[slice, ...]
    settings: Settings


class _ReplayCheck:
    """Notices an optimizer that decays some real weights differently from its twins, as by exempting them.

    A twin gets a piece of a real weight, with its state and gradient, and repeats the step without decay.
    What the real piece lost beyond that is the decay. wdd's and torch's optimizers treat all weights alike.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._replayed = 0
        self._twins: dict[tuple[Any, ...], Twin] = {}

    def before_step(self) -> tuple[list[_Replay], list[dict[str, Any]]]:
        """Choose the next few tensors in turn, and copy a piece of each with its state."""
        candidates = self._candidates()
        count = min(len(candidates), _LATER_REPLAYS if self._replayed else _FIRST_REPLAYS)
        chosen = [
            candidates[turn % len(candidates)] for turn in range(self._replayed, self._replayed + count)
        ]
        self._replayed += count
        taken = [each for index, param in chosen if (each := self._take(index, param))]
        return [replay for replay, _ in taken], [copies for _, copies in taken]

    @staticmethod
    def add_gradients(replays: list[_Replay], copies: list[dict[str, Any]]) -> None:
        for replay, own in zip(replays, copies, strict=True):
            gradient = replay.param.grad
            if gradient is not None and not gradient.is_sparse:
                own["gradient"] = local_part(gradient)[replay.corner].clone()

    @staticmethod
    def add_results(replays: list[_Replay], copies: list[dict[str, Any]]) -> None:
        for replay, own in zip(replays, copies, strict=True):
            own["after"] = local_part(replay.param).detach()[replay.corner].clone()

    def disagreements(
        self,
        replays: list[_Replay],
        copies: list[dict[str, Any]],
        prepared: list[Prepared],
        decays: list[Decay],
    ) -> Iterator[tuple[int, float]]:
        """Each group of which a weight lost another share than predicted, and the difference."""
        for replay, own in zip(replays, copies, strict=True):
            decay, probed = decays[replay.group], prepared[replay.group].probed
            if probed is None or decay.rule is None or "gradient" not in own:
                continue
            # Where d depends on earlier steps, the twin repeats the step with its decay, and the two must
            # simply agree.
            is_direct = isinstance(decay.rule, FittedRule) or (probed.steady and probed.rule is None)
            shrink = decay.per_step if is_direct and decay.step.weight_decay else None
            weight_decay = decay.step.weight_decay if shrink is None else 0.0
            repeated = self._repeat(replay, own, decay.step.lr, weight_decay)
            if repeated is not None and (
                extra := _extra_shrink(own["before"], own["after"], repeated, shrink or 0.0)
            ):
                yield replay.group, extra

    def _candidates(self) -> list[tuple[int, Tensor]]:
        """The trained tensors, ordered so that every group, type and number of dimensions comes up early."""
        kinds: dict[tuple[Any, ...], list[tuple[int, Tensor]]] = {}
        for index in range(len(self._optimizer.param_groups)):
            stepper, position = stepper_of(self._optimizer, index)
            if not (is_wdds(stepper) or is_torchs(stepper) or wrapped_by(stepper)):
                for param in stepper.param_groups[position]["params"]:
                    if param.requires_grad and param.is_floating_point():
                        kinds.setdefault((index, param.dtype, param.ndim), []).append((index, param))
        return [each for turn in zip_longest(*kinds.values()) for each in turn if each]

    @none_if_it_raises  # quantised state, for one, cannot be cut
    def _take(self, index: int, param: Tensor) -> tuple[_Replay, dict[str, Any]] | None:
        stepper, weight = stepper_of(self._optimizer, index)[0], local_part(param).detach()
        corner = () if weight.numel() <= _WHOLE else (slice(32),) * min(2, weight.ndim)
        state = getattr(stepper, "state", {}).get(param, {})
        others = [each for each in tree_leaves(state) if getattr(each, "shape", None) != param.shape]
        if not all(each.numel() <= _WHOLE if isinstance(each, Tensor) else is_plain(each) for each in others):
            return None

        def piece(value: Tensor) -> Tensor:
            return local_part(value).detach()[corner if value.shape == param.shape else ()].clone()

        settings = Settings.of(stepper, self._optimizer.param_groups[index], (bool, int, float, str))
        copies = {"before": piece(param), "state": tree_map_only(Tensor, piece, dict(state))}
        return _Replay(index, param, corner, settings), copies

    @none_if_it_raises
    def _repeat(self, replay: _Replay, copies: dict[str, Any], lr: float, weight_decay: float) -> Tensor:
        before: Tensor = copies["before"]
        key = replay.group, before.dtype, before.shape
        if key not in self._twins:
            with silenced():
                stepper = stepper_of(self._optimizer, replay.group)[0]
                self._twins[key] = Twin(stepper, self._optimizer.param_groups[replay.group], before, lr=lr)
        twin = self._twins[key]
        twin.weight.data.copy_(before)
        twin.optimizer.state[twin.weight] = copies["state"]
        twin.adopt(replay.settings, lr=lr, weight_decay=weight_decay)
        with isolated():
            return twin.step(copies["gradient"])


def _extra_shrink(before: Tensor, real: Tensor, repeated: Tensor, shrink: float) -> float:
    """The share by which `real` is smaller than `repeated` less its decay, or 0 if that is not clear.

    A twin of a piece cannot always repeat the update, as when it is scaled by a norm of the whole. So only a
    difference that is plainly a multiple of the weights counts.
    """
    resolution = torch.finfo(before.dtype).eps
    before, real, repeated = (each.double().flatten() for each in (before, real, repeated))
    update, weights, missing = repeated - before, before, repeated - shrink * before - real
    if update.any():
        weights, missing = (
            each - update * (each @ update) / (update @ update) for each in (weights, missing)
        )
    if len(before) < 8 or not weights.norm() > 0.1 * before.norm():
        return 0.0
    extra = (missing @ weights / (weights @ weights)).item()
    unexplained = ((missing - extra * weights).norm() / weights.norm()).item()
    return extra if abs(extra) > 10 * unexplained + 4 * resolution + 0.01 * abs(shrink) else 0.0
