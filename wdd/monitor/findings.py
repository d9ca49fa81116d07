"""What can be wrong with a group's weight decay, in plain words."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from wdd.decay.rules import Step
from wdd.decay.wording import count
from wdd.monitor.meter import Finding
from wdd.monitor.probe import FittedRule
from wdd.monitor.reading import Decay, Measured

EXPLOSION = 10  # times the effective factor at the highest lr
WEAK, LONG_ENOUGH = 0.01, 1000  # the share removed over a whole run, of at least this many steps
ERASING_TIMESCALE, ERASED = 100, 0.1  # steps, and the share kept


class Subject(NamedTuple):
    """A parameter group.

    Attributes:
        optimizer: The name of its optimizer's class.
        where: " in group …", or nothing where it is the only one.
        dtypes: The types of its trained weights.
        loses_small_decay: Whether the optimizer loses a d (found at this `Step`) that a type cannot resolve.
    """

    optimizer: str
    where: str
    dtypes: frozenset[torch.dtype]
    loses_small_decay: Callable[[torch.dtype, Step, float], bool]


@dataclass
class Tally:
    """What one group's steps so far add up to.

    Attributes:
        kept: ∏(1 − d), or None once a step had no one share.
        removed: The sum of d, which stays exact where 1 − kept would not.
        at_highest_lr: Λ and λ at the highest lr so far.
        strongest: The largest d, with its lr and λ.
        was_decayed: λ or d has been other than 0.
        lost_below: The d under which this group's decay has been found lost to rounding.
    """

    kept: float | None
    steps: int = 0
    removed: float = 0.0
    highest_lr: float = 0.0
    at_highest_lr: tuple[float | None, float] = (None, 0.0)
    strongest: tuple[float, float, float] = (0.0, 0.0, 0.0)
    was_decayed: bool = False
    lost_below: float = 0.0


def after_step(tally: Tally, decay: Decay, subject: Subject) -> Iterator[Finding]:
    """Add a step to `tally`, and yield what it shows."""
    shrink, effective, step = decay.share_lost, decay.effective, decay.step
    # Warm-up is over when lr falls, or stays at the peak that the optimizer or its scheduler declares.
    is_warm = step.lr < tally.highest_lr or step.lr == tally.highest_lr >= step.peak_lr
    tally.steps += 1
    tally.was_decayed |= bool(step.weight_decay or shrink)
    if step.lr >= tally.highest_lr:
        tally.highest_lr, tally.at_highest_lr = step.lr, (effective, step.weight_decay)
    elif effective and step.lr > 0 and effective > EXPLOSION * (tally.at_highest_lr[0] or math.inf):
        yield from _explosion(tally, decay, effective, subject)
    if shrink is None:
        tally.kept = None
        yield from _no_single_share(decay, subject)
        return
    if tally.kept is not None:
        tally.kept *= 1 - shrink
    tally.removed += shrink
    # An optimizer that tunes its own step size, as Prodigy does, has a warm-up that lr does not show.
    has_peaked = is_warm and shrink <= tally.strongest[0] and not isinstance(decay.rule, Measured)
    if shrink > tally.strongest[0]:
        tally.strongest = shrink, step.lr, step.weight_decay
    if shrink <= 0:
        yield from _wrong_way(tally, decay, shrink, subject)
        return
    if (math.exp(-tally.removed) if tally.kept is None else tally.kept) < ERASED:
        yield from _erasure(shrink, subject)
    for dtype in subject.dtypes:
        if shrink >= _true_from(dtype):
            continue
        # Every warm-up and annealing passes under float32's resolution, and loses next to nothing there.
        if dtype.itemsize <= 2:
            yield from _rounding(tally, dtype, (shrink, step.lr, step.weight_decay), subject)
        elif has_peaked:
            yield from _rounding(tally, dtype, tally.strongest, subject)


def after_outside_change(tally: Tally, subject: Subject) -> Iterator[Finding]:
    if tally.kept is not None:
        tally.kept = None
        yield (
            "outside_change",
            f"Something besides the optimizer has changed or replaced the weights{subject.where}: a hook, a "
            "callback, the training loop or another optimizer. So the share that they keep is unknown, and "
            "decay/kept is left out.",
        )


def at_end(tally: Tally, subject: Subject, is_main: bool) -> Iterator[Finding]:
    """What only the whole run shows. No earlier step can tell, since any schedule may still rise."""
    if tally.steps < LONG_ENOUGH:  # a trial, which may not even have left its warm-up
        return
    for dtype in subject.dtypes:
        yield from _rounding(tally, dtype, tally.strongest, subject)
    removed = -math.expm1(-tally.removed)
    if is_main and tally.kept is not None and 0 < removed < WEAK:
        yield (
            "too_weak",
            f"Weight decay{subject.where} was too weak to matter: over {count(tally.steps, 'step')} it came "
            f"to {100 * removed:.2g}% of the weights' size. If this was the whole run, weight_decay would "
            f"have to be about {-math.log(0.9) / tally.removed:,.0f} times as large to remove a tenth.",
        )


@cache
def resolution(dtype: torch.dtype) -> float:
    """The d under which multiplying by 1 − d can leave a weight of this type as it was."""
    return torch.finfo(dtype).eps / 2


def _true_from(dtype: torch.dtype) -> float:
    """The d under which rounding falsifies the share kept.

    Just above the resolution, a weight loses up to a third more than d. In float32 that is too little to see.
    """
    return resolution(dtype) * (4 if dtype.itemsize <= 2 else 1)


def _explosion(tally: Tally, decay: Decay, effective: float, subject: Subject) -> Iterator[Finding]:
    start, start_decay = tally.at_highest_lr
    if not (start and start_decay):
        return
    # A rise that comes from a higher λ is deliberate.
    if round(effective / start / max(1, decay.step.weight_decay / start_decay), 6) <= EXPLOSION:
        return
    if decay.rule and decay.rule.needs_second_moment:
        cause = (
            "the gradients' second moment, by whose root this rule divides, has fallen. Lower weight_decay."
        )
    elif tally.highest_lr >= EXPLOSION * decay.step.lr:
        cause = (
            f"lr has fallen to {decay.step.lr:.3g} and the decay has not fallen with it. Scale the decay "
            "with the schedule (decay=decoupled, as in torch's AdamW), or give the schedule a floor."
        )
    else:  # the rule or the optimizer raises it by its own design
        return
    yield (
        "exploding",
        f"The effective weight decay{subject.where} is exploding: d/lr is {effective:.3g}, "
        f"{effective / start:,.1f} times its value at the highest lr, because {cause}",
    )


def _no_single_share(decay: Decay, subject: Subject) -> Iterator[Finding]:
    if decay.per_step and (decay.cautious or decay.anchored):
        how = (
            "acts only on some elements at each step"
            if decay.cautious
            else "pulls toward the initial weights"
        )
        yield (
            "no_single_share",
            f"Weight decay{subject.where} {how}, as you chose. So the weights keep no one share of their "
            "size, and decay/kept is left out.",
        )


def _wrong_way(tally: Tally, decay: Decay, shrink: float, subject: Subject) -> Iterator[Finding]:
    if decay.step.weight_decay and isinstance(decay.rule, FittedRule) and decay.rule.scale == 0:
        yield (
            "ignored",
            f"weight_decay is {decay.step.weight_decay:g}{subject.where}, but {subject.optimizer} is not "
            "applying it: the weights move just as they would without. Unless it starts its decay later, "
            "check how it takes the setting, or wrap it in wdd.Decayed.",
        )
    elif shrink < 0 and tally.removed < -1e-9:
        yield (
            "wrong_sign",
            f"Weight decay{subject.where} has the wrong sign: at weight_decay {decay.step.weight_decay:g}, a "
            f"step of {subject.optimizer} grows every weight by {-100 * shrink:.3g}%.",
        )


def _erasure(shrink: float, subject: Subject) -> Iterator[Finding]:
    if round(shrink * ERASING_TIMESCALE, 6) >= 1:
        yield (
            "too_strong",
            f"Weight decay{subject.where} is strong enough to erase the weights: each step removes "
            f"{100 * shrink:.3g}% of them, so they hold only what the last {1 / shrink:.3g} steps taught. "
            "Lower weight_decay; `wdd explain` converts a value that was meant for another rule or library.",
        )


def _rounding(
    tally: Tally, dtype: torch.dtype, point: tuple[float, float, float], subject: Subject
) -> Iterator[Finding]:
    shrink, lr, weight_decay = point
    is_small = 0 < shrink < _true_from(dtype) and tally.lost_below < _true_from(dtype)
    if is_small and subject.loses_small_decay(dtype, Step(weight_decay, lr, lr), shrink):
        tally.kept, tally.lost_below = None, _true_from(dtype)
        is_lost = shrink < resolution(dtype)
        yield (
            "lost_to_rounding",
            f"Weight decay{subject.where} is {'lost to' if is_lost else 'distorted by'} rounding: a step "
            f"should remove {shrink:.3g} of each weight, but {str(dtype).removeprefix('torch.')} resolves "
            f"only {resolution(dtype):.2g}, so {subject.optimizer} "
            f"{'does not apply it' if is_lost else 'removes more or less than that'}. Use wdd.Adam, wdd.SGD "
            "or wdd.Decayed, which carry small decay over, or keep the weights in a wider type. Its decay/ "
            "tags are left out.",
        )
