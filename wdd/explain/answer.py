"""What `wdd explain` finds out about a forecast, as text and as JSON."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

from wdd.decay.convert import convert_weight_decay, weight_decay_for
from wdd.decay.forecast import Forecast, forecast
from wdd.decay.rounding import EPSILON, realised_share
from wdd.decay.rules import RULES, Rule
from wdd.decay.wording import count, line, number, share
from wdd.errors import InputError

LIBRARIES = {
    "l2": ["torch Adam and SGD"],
    "decoupled": ["torch AdamW", "optax adamw", "Keras 3", "DeepSpeed", "bitsandbytes"],
    "fixed": ["the paper's Eq. 1"],
    "absolute": ["TensorFlow Addons AdamW and SGDW", "optax adafactor"],
    "independent": ["Composer DecoupledAdamW and DecoupledSGDW"],
    "corrected": ["AdamC"],
    "scheduled": ["AdamS"],
}


class Match(NamedTuple):
    """The same run under another rule, with the λ that gives the same d at the peak learning rate.

    Attributes:
        run: None where no λ does that.
        exact: Whether d is the same at every step.
    """

    run: Forecast | None
    exact: bool


@dataclass(frozen=True)
class Answer:
    """A forecast, with how it rounds and how it carries over to other rules and sizes.

    Attributes:
        run: The setting that was asked about.
        new_steps_per_epoch: An epoch's steps at the batch size or data set size to move to, if any.
        sgd_momentum: μ if the optimizer is SGD.
    """

    run: Forecast
    new_steps_per_epoch: float | None
    sgd_momentum: float | None

    @cached_property
    def matches(self) -> dict[str, Match]:
        return {name: _match(self.run, rule) for name, rule in RULES.items()}

    @cached_property
    def realised(self) -> dict[str, float | None]:
        """The share of the decay that a stock optimizer applies to weights of each type."""
        return {dtype: realised_share(self.run, epsilon) for dtype, epsilon in EPSILON.items()}

    @cached_property
    def transfers(self) -> dict[str, float | None]:
        """The λ that keeps the timescale in epochs, at the same lr."""
        steps = self.run.steps_per_epoch
        epochs = {"twice_batch_size": steps / 2, "twice_train_size": steps * 2}
        if self.new_steps_per_epoch:
            epochs = {"new_size": self.new_steps_per_epoch}
        return {name: self._keeping_timescale(steps / new_steps) for name, new_steps in epochs.items()}

    def _keeping_timescale(self, scale: float) -> float | None:
        shrink = scale * (self.run.peak_per_step or 0)
        with suppress(InputError):
            return weight_decay_for(shrink, rule=self.run.rule, lr=self.run.lr) if 0 < shrink < 1 else None
        return None

    def as_dict(self) -> dict[str, Any]:
        """Plain values. What does not exist, or is infinite, is None."""
        run = self.run
        names = (
            *("lr", "weight_decay", "epochs", "steps_per_epoch", "total_steps", "peak_per_step", "kept"),
            *("effective_first", "effective_last", "timescale_steps", "timescale_epochs"),
        )
        return {
            "decay": run.rule.name,
            "equation": run.rule.equation,
            **{name: None if getattr(run, name) == math.inf else getattr(run, name) for name in names},
            "schedule": asdict(run.schedule),
            "realised_by_stock": self.realised,
            "new_steps_per_epoch": self.new_steps_per_epoch,
            "weight_decay_keeping_timescale": self.transfers,
            "matches": {
                name: {
                    "weight_decay": other and other.weight_decay,
                    "exact": exact,
                    "kept": other and other.kept,
                    "libraries": LIBRARIES[name],
                }
                for name, (other, exact) in self.matches.items()
            },
        }

    def lines(self, notes: list[str]) -> list[str]:
        """The summary, then `notes`, then the table of matches."""
        run = self.run
        length = f"{count(run.total_steps, 'step')}, {run.steps_per_epoch:,} an epoch"
        texts = {"run": f"{length}; {run.schedule.shape} schedule with peak lr {number(run.lr)}"}
        if run.timescale_steps and run.timescale_epochs:
            timescale = f"{count(run.timescale_epochs, 'epoch')} ({count(run.timescale_steps, 'step')})"
            texts["timescale"] = f"{timescale}: 1/d at the peak lr"
            texts["transfer"] = self._transfer()
            texts["rounding"] = self._rounding()
        if run.rule.in_gradient and run.weight_decay and self.sgd_momentum is not None:
            steady = number(run.weight_decay / (1 - self.sgd_momentum))
            texts["SGD"] = (
                f"with momentum, l2 settles near the shrink of decoupled at λ/(1 − μ) = {steady}"
                if self.sgd_momentum
                else "without momentum, l2 is exactly decoupled at the same λ"
            )
        summary = [*run.lines(), *(line(label, text) for label, text in texts.items()), *notes]
        return [*summary, "", *self._table()] if run.weight_decay else summary

    def _transfer(self) -> str:
        values = ["no λ" if value is None else f"λ = {number(value)}" for value in self.transfers.values()]
        if self.new_steps_per_epoch:
            return f"{values[0]} keeps that timescale at {count(self.new_steps_per_epoch, 'step')} an epoch"
        return f"{values[0]} keeps that timescale at twice the batch size, {values[1]} at twice the data"

    def _rounding(self) -> str:
        shares = {dtype: f"{part:.0%}" if part else "none" for dtype, part in self.realised.items()}
        parts = ", ".join(f"{part} to {dtype} weights" for dtype, part in shares.items())
        return f"stock optimizers apply {parts}; wdd's carry it"

    def _table(self) -> list[str]:
        rows = [("as rule", "λ", "match", "kept", "used by")]
        for name, (other, exact) in self.matches.items():
            weight_decay = number(other.weight_decay) if other else "-"
            kept = "-" if other is None or other.kept is None else share(other.kept)
            match = "exact" if exact else "at peak" if other else "none"
            rows.append((name, weight_decay, match, kept, ", ".join(LIBRARIES[name])))
        widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
        table = ["".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        legend = {
            "at peak": "the same d at the peak lr only: no λ matches at every step",
            "none": "no λ matches, because one of the two rules depends on the gradients",
        }
        used = {row[2] for row in rows}
        return [*table, "", *(line(match, text) for match, text in legend.items() if match in used)]


def _match(run: Forecast, rule: Rule) -> Match:
    if rule == run.rule:
        return Match(run, exact=True)
    if not (rule.has_closed_form and run.rule.has_closed_form):
        return Match(None, exact=False)
    other = forecast(
        rule,
        lr=run.lr,
        weight_decay=convert_weight_decay(run.weight_decay, source=run.rule, target=rule, lr=run.lr),
        schedule=run.schedule,
        steps_per_epoch=run.steps_per_epoch,
        total_steps=run.total_steps,
    )
    pairs = zip(run.points, other.points, strict=True)
    return Match(other, all(math.isclose(one.per_step or 0, two.per_step or 0) for one, two in pairs))
