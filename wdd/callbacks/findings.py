"""What can be wrong with a run's weight decay, in plain words."""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypedDict

import torch
from torch.optim import Optimizer

from wdd.decay.rules import Step
from wdd.decay.wording import count
from wdd.monitor.probe import largest_weight, loses_small_decay
from wdd.monitor.reading import Decay
from wdd.optim.base import DecayOptimizer, Group

EXPLOSION = 10  # times the effective factor at the highest lr
WEAK = 0.01  # the share removed over the whole run
ERASING_TIMESCALE, ERASED = 100, 0.1  # steps, and the share kept

Finding = tuple[str, str]  # its kind, and its message


class Subject(NamedTuple):
    """A parameter group. `name` is None where it is the only one."""

    optimizer: Optimizer
    group: Group
    name: str | None

    @property
    def where(self) -> str:
        return f" in group {self.name}" if self.name else ""


class History(TypedDict):
    """What one group's steps so far add up to."""

    steps: int
    kept: float | None
    removed: float  # the sum of d, which stays exact where 1 − kept would not
    highest_lr: float
    effective_at_highest_lr: float | None
    strongest: tuple[float, float, float]  # the largest d, with its lr and λ
    rounding_judged: bool


def new_history(kept: float | None) -> History:
    return History(
        steps=0,
        kept=kept,
        removed=0.0,
        highest_lr=0.0,
        effective_at_highest_lr=None,
        strongest=(0.0, 0.0, 0.0),
        rounding_judged=False,
    )


def after_step(history: History, decay: Decay, subject: Subject) -> Iterator[Finding]:
    """Add a step to `history`, and yield what it shows."""
    shrink, effective, (weight_decay, peak_lr, lr, *_) = decay.per_step, decay.effective, decay.step
    # Warm-up is over when lr falls, or stays at the peak that the optimizer or its scheduler declares.
    is_warm = lr < history["highest_lr"] or lr == history["highest_lr"] >= peak_lr
    history["steps"] += 1
    if lr >= history["highest_lr"]:
        history["highest_lr"], history["effective_at_highest_lr"] = lr, effective
    if effective is not None and lr > 0:
        yield from _explosion(history, effective, lr, subject)
    if shrink is None:
        history["kept"] = None
        return
    if history["kept"] is not None:
        history["kept"] *= 1 - shrink
    history["removed"] += shrink
    is_steady = shrink <= history["strongest"][0]
    history["strongest"] = max(history["strongest"], (shrink, lr, weight_decay))
    yield from _erasure(history, shrink, subject)
    if is_warm and is_steady:
        yield from _rounding(history, subject)


def at_end(history: History, subject: Subject, is_main: bool) -> Iterator[Finding]:
    """What only the whole run shows. No earlier step can tell, since any schedule may still rise."""
    yield from _rounding(history, subject)
    removed = -math.expm1(-history["removed"])
    if is_main and history["kept"] is not None and 0 < removed < WEAK:
        yield (
            "too_weak",
            f"Weight decay{subject.where} was too weak to matter: over {count(history['steps'], 'step')} "
            f"it came to {100 * removed:.2g}% of the weights' size. To remove a tenth, raise weight_decay "
            f"about {-math.log(0.9) / history['removed']:,.0f} times.",
        )


def _explosion(history: History, effective: float, lr: float, subject: Subject) -> Iterator[Finding]:
    start = history["effective_at_highest_lr"]
    if start and round(effective / start, 6) > EXPLOSION:
        yield (
            "exploding",
            f"The effective weight decay{subject.where} is exploding: d/lr is {effective:.3g}, "
            f"{effective / start:,.1f} times its value at the highest lr, because lr has fallen to {lr:.3g} "
            "and the decay has not fallen with it. Scale the decay with the schedule (decay=decoupled, as in "
            "torch's AdamW), or give the schedule a floor.",
        )


def _erasure(history: History, shrink: float, subject: Subject) -> Iterator[Finding]:
    if round(shrink * ERASING_TIMESCALE, 6) >= 1 and history["removed"] > -math.log(ERASED):
        yield (
            "too_strong",
            f"Weight decay{subject.where} is strong enough to erase the weights: each step removes "
            f"{100 * shrink:.3g}% of them, so they hold only what the last {1 / shrink:.3g} steps taught. "
            "Lower weight_decay; `wdd explain` converts a value that was meant for another rule or library.",
        )


def _rounding(history: History, subject: Subject) -> Iterator[Finding]:
    shrink, lr, weight_decay = history["strongest"]
    if history["rounding_judged"] or not shrink or isinstance(subject.optimizer, DecayOptimizer):
        return
    history["rounding_judged"] = True
    dtype = largest_weight(subject.group).dtype
    resolution = torch.finfo(dtype).eps / 2
    step = Step(weight_decay, lr, lr)
    if shrink < resolution and loses_small_decay(subject.optimizer, subject.group, step, shrink):
        yield (
            "lost_to_rounding",
            f"Weight decay{subject.where} is lost to rounding: a step should remove {shrink:.3g} of each "
            f"weight, but {str(dtype).removeprefix('torch.')} resolves only {resolution:.2g}, so "
            f"{type(subject.optimizer).__name__} does not apply what decay/per_step and decay/kept show. "
            "Use wdd.Adam or wdd.SGD, which carry small decay over, or keep the weights in a wider type.",
        )
