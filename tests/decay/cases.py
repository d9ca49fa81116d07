"""Schedules, rules and a real run to hold the arithmetic to."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

import wdd
from wdd.decay.schedules import Schedule

CLOSED_FORM = ("decoupled", "fixed", "absolute", "independent", "corrected")

_shared = {"warmup_epochs": st.sampled_from([0, 0.3, 1, 1.5]), "floor": st.sampled_from([0, 0.01, 0.5])}
schedules = st.one_of(
    st.builds(
        Schedule,
        shape=st.sampled_from(["cosine", "linear", "wsd"]),
        interval=st.sampled_from(["epoch", "step"]),
        **_shared,
    ),
    st.builds(
        Schedule,
        interval=st.sampled_from(["epoch", "step"]),
        restart_epochs=st.floats(1.1, 6),
        restart_growth=st.sampled_from([1, 1.5, 2]),
        **_shared,
    ),
    st.builds(
        Schedule,
        shape=st.just("step"),
        drop_epochs=st.floats(0.5, 5),
        drop_factor=st.floats(0.1, 1),
        **_shared,
    ),
    st.builds(Schedule, shape=st.just("constant"), **_shared),
)


@dataclass(frozen=True)
class Blend(wdd.Rule):
    """A user's rule: part fixed, part decoupled."""

    fixed_share: float = 0.5

    def per_step(self, step):
        return step.weight_decay * (self.fixed_share * step.peak_lr + (1 - self.fixed_share) * step.lr)


class Squared(wdd.Rule):
    """A rule that is not proportional to λ."""

    def per_step(self, step):
        return step.lr * step.weight_decay**2


def kept_by_a_run(optimizer_class, multipliers, **arguments):
    """What is left of a weight of 1 whose gradient is always 0."""
    weight = torch.ones(1, dtype=torch.float64, requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    optimizer = optimizer_class([weight], **arguments)
    for multiplier in multipliers:
        optimizer.param_groups[0]["lr"] = arguments["lr"] * multiplier
        optimizer.step()
    return weight.item()
