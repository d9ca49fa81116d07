"""What can be wrong with a group's weight decay, and every message that the monitor prints about it.

The messages are for people who have not read the paper, so they use no symbols.
"""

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

EXPLOSION = 10  # d/lr is exploding once it is this many times its value at the highest lr
WEAK, LONG_ENOUGH = 0.01, 1000  # too weak: it removes under this share in a run of at least this many steps
# Too strong: 1/d is at most this many steps, and under this share is left.
ERASING_TIMESCALE, ERASED = 100, 0.1

_LEFT_OUT = "The tags that depend on the decay are left out."


class Subject(NamedTuple):
    """What the findings need to know about a parameter group.

    Attributes:
        optimizer: The name of its optimizer's class.
        where: " in group …", or nothing where it is the only one.
        dtypes: The types of its trained weights.
        loses_small_decay: Whether the optimizer rounds a small d away in a type, given a `Step` and its d.
    """

    optimizer: str
    where: str
    dtypes: frozenset[torch.dtype]
    loses_small_decay: Callable[[torch.dtype, Step, float], bool]


@dataclass
class Tally:
    """What one group's steps so far add up to.

    Attributes:
        kept: ∏(1 − d), or None once a step has not shrunk all weights by one known share.
        steps: The steps at which the group had a gradient.
        removed: The sum of d, which stays exact where 1 − kept would not.
        highest_lr: The highest lr so far.
        at_highest_lr: Λ and λ at that lr.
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
        if shrink >= smallest_faithful_decay(dtype):
            continue
        # A warm-up or an annealing always takes d under float32's resolution for a few steps, which is
        # harmless. So for wide types, only the run's largest d is judged.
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
            "callback, the training loop or another optimizer. So it is unknown how much of the starting "
            "weights remains, and decay/kept is left out.",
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
            f"Weight decay{subject.where} was too weak to matter: over {count(tally.steps, 'step')} it "
            f"shrank the weights by {100 * removed:.2g}% in all. If this was the whole run, weight_decay "
            f"would have to be about {-math.log(0.9) / tally.removed:,.0f} times as large to shrink "
            "them by 10%.",
        )


def late_start() -> Finding:
    return (
        "late_start",
        "The run began without this monitor, or the monitor's state was not restored with the checkpoint. "
        "It has missed the earlier steps, so decay/kept is unknown and left out.",
    )


def undetermined(optimizer: str) -> Finding:
    return (
        f"undetermined/{optimizer}",
        f"The weight decay of {optimizer} cannot be determined. wdd tried a copy of it on small test "
        "weights: either the copy could not run, or its decay neither shrinks all weights by the same share "
        f"nor adds an L2 term to the gradient. {_LEFT_OUT} Training is not affected.",
    )


def contradicted(optimizer: str, where: str, real: float, predicted: float) -> Finding:
    return (
        "contradicted",
        f"{optimizer} does not decay the real weights{where} as it does the small test weights on which wdd "
        f"measured it: one tensor lost {abs(round(real, 6)):.3g} of its size in a step, where "
        f"{predicted:.3g} was predicted. It may exempt some parameters, or have changed its decay during the "
        f"run. {_LEFT_OUT}",
    )


def outside_decay(where: str, shrink: float) -> Finding:
    return (
        "outside_decay",
        f"Something besides the optimizer shrinks the weights{where}: they lost {100 * shrink:.3g}% in a "
        "hook, a callback or the training loop. If that is your weight decay, apply it with wdd.Decayed "
        f"instead, so that the monitor can measure it. {_LEFT_OUT}",
    )


def listed_twice(where: str) -> Finding:
    return (
        "listed_twice",
        f"A parameter is listed twice{where}, so each step updates and decays it twice. Give it to the "
        f"optimizer once; `model.parameters()` lists even tied weights only once. {_LEFT_OUT}",
    )


def in_group(names: dict[tuple[int, int], str], key: tuple[int, int]) -> str:
    """The words by which a message names one of `group_names`. A run's only group needs none."""
    return f" in group {names[key]}" if len(names) > 1 else ""


@cache
def smallest_faithful_decay(dtype: torch.dtype) -> float:
    """The d under which rounding to this type changes how much the weights really shrink.

    Just above the resolution, a weight loses up to a third more than d. In float32 that is too little to see.
    """
    return _resolution(dtype) * (4 if dtype.itemsize <= 2 else 1)


def _resolution(dtype: torch.dtype) -> float:
    """The d under which multiplying by 1 − d leaves some weights as they were. Under half of it, all are."""
    return torch.finfo(dtype).eps / 2


def _explosion(tally: Tally, decay: Decay, effective: float, subject: Subject) -> Iterator[Finding]:
    start, start_decay = tally.at_highest_lr
    if not (start and start_decay):
        return
    # A rise that comes from a higher λ is deliberate.
    if round(effective / start / max(1, decay.step.weight_decay / start_decay), 6) <= EXPLOSION:
        return
    if decay.rule and decay.rule.needs_second_moment:
        cause = (
            "the gradients' second moment (Adam's running mean of their squares) has fallen, and this rule "
            "divides the decay by its root. Lower weight_decay."
        )
    elif tally.highest_lr >= EXPLOSION * decay.step.lr:
        cause = (
            f"lr has fallen to {decay.step.lr:.3g} and the decay has not fallen with it. Use a decay that "
            "follows the schedule (decay=decoupled in wdd, or torch's AdamW), or keep lr from falling so far."
        )
    else:  # the rule or the optimizer raises it by its own design
        return
    yield (
        "exploding",
        f"The effective weight decay{subject.where} is exploding: relative to lr, the decay is now "
        f"{effective / start:,.1f} times as strong as at the highest lr (decay/effective is "
        f"{effective:.3g}), because {cause}",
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
            f"Weight decay{subject.where} {how}, as you chose. That is no fault, but the weights do not all "
            "shrink by the same share, so decay/kept is left out.",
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
            f"{100 * shrink:.3g}% of them, so they remember only about the last {1 / shrink:.3g} steps of "
            "training. Lower weight_decay. If its value comes from another library, which may scale it "
            "differently, `wdd explain` converts it.",
        )


def _rounding(
    tally: Tally, dtype: torch.dtype, point: tuple[float, float, float], subject: Subject
) -> Iterator[Finding]:
    shrink, lr, weight_decay = point
    limit = smallest_faithful_decay(dtype)
    is_news = 0 < shrink < limit and tally.lost_below < limit
    if is_news and subject.loses_small_decay(dtype, Step(weight_decay, lr, lr), shrink):
        tally.kept, tally.lost_below = None, limit
        is_lost = shrink < _resolution(dtype) / 2
        yield (
            "lost_to_rounding",
            f"Weight decay{subject.where} is {'lost to' if is_lost else 'distorted by'} rounding: a step "
            f"should remove {shrink:.3g} of each weight's size, but {str(dtype).removeprefix('torch.')} "
            f"resolves only about {_resolution(dtype):.2g} of it, so {subject.optimizer} "
            f"{'does not apply the decay' if is_lost else 'removes more or less than it should'}. Use "
            "wdd.Adam, wdd.SGD or wdd.Decayed, which add up small decay until it is large enough to apply, "
            "or keep the weights in a more precise dtype. The group's decay/ tags are left out.",
        )
