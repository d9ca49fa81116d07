"""What `wdd explain` finds out about a forecast, as text and as JSON."""

import math
import textwrap
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from wdd.decay.convert import convert_weight_decay, weight_decay_for
from wdd.decay.forecast import Forecast
from wdd.decay.rounding import EPSILON, realised_share
from wdd.decay.rules import TABLE, Rule
from wdd.decay.wording import count, line, number, share
from wdd.errors import InputError

_SYMBOLS = (
    line("symbols", "d is the share of each weight that a step removes, and λ′ is d at the peak lr"),
    line("", "λ is weight_decay, α the peak lr, s is lr/α, and the effective factor is d/lr"),
)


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
        groups: The forecast of each of the user's groups, or why it has none.
        new_steps_per_epoch: The steps in an epoch, or in a run that has none, at the sizes to move to.
        sgd_momentum: The momentum μ, if the optimizer is SGD.
    """

    run: Forecast
    groups: dict[str, Forecast | str]
    new_steps_per_epoch: float | None
    sgd_momentum: float | None

    @cached_property
    def matches(self) -> dict[str, Match]:
        return {name: _match(self.run, row.rule) for name, row in TABLE.items()}

    @cached_property
    def realised(self) -> dict[str, float | None]:
        """The share of the decay that torch's own optimizers apply to weights of each type."""
        return {dtype: realised_share(self.run, epsilon) for dtype, epsilon in EPSILON.items()}

    @cached_property
    def transfers(self) -> dict[str, float | None]:
        """The λ that keeps the timescale in epochs, or as a share of a run that has none, at the same lr."""
        steps = self.run.steps_per_epoch or self.run.total_steps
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
        return {
            **_facts(self.run),
            "schedule": asdict(self.run.schedule),
            "realised_by_stock": self.realised,
            "new_steps_per_epoch": self.new_steps_per_epoch,
            "weight_decay_keeping_timescale": self.transfers,
            "matches": {
                name: {
                    "weight_decay": other and other.weight_decay,
                    "exact": exact,
                    "kept": other and other.kept,
                    "paper": TABLE[name].paper or None,
                    "libraries": TABLE[name].libraries,
                }
                for name, (other, exact) in self.matches.items()
            },
            "groups": {
                name: {"kept": None, "why_unknown": group} if isinstance(group, str) else _facts(group)
                for name, group in self.groups.items()
            },
        }

    def lines(self, notes: list[str]) -> list[str]:
        """The summary, `notes`, what the symbols mean, each group, and the table of matches."""
        run = self.run
        texts = {"run": self._run()}
        if run.timescale_steps:
            texts["timescale"] = f"{self._timescale(run.timescale_steps)}: 1/d at the peak lr"
            texts["transfer"] = self._transfer()
            texts["rounding"] = self._rounding()
        if run.rule.in_gradient and run.weight_decay and self.sgd_momentum is not None:
            steady = number(run.weight_decay / (1 - self.sgd_momentum))
            texts["SGD"] = (
                f"with momentum, l2 settles near the shrink of decoupled at λ/(1 − μ) = {steady}"
                if self.sgd_momentum
                else "without momentum, l2 is exactly decoupled at the same λ"
            )
        lines = [*run.lines(), *(line(label, text) for label, text in texts.items()), *notes, *_SYMBOLS]
        for name, group in self.groups.items():
            if isinstance(group, str):
                lines += ["", line("group", name), line("kept", f"not known: {group}")]
            else:
                lines += ["", line("group", f"{name}, with peak lr {number(group.lr)}"), *group.lines()]
        return [*lines, "", *self._table()] if run.weight_decay else lines

    def _run(self) -> str:
        run, schedule = self.run, self.run.schedule
        epochs = f"{run.steps_per_epoch:,} an epoch" if run.steps_per_epoch else "with no epochs"
        by_step = " by step" * schedule.falls_back_to_steps(run.steps_per_epoch, run.total_steps)
        return (
            f"{count(run.total_steps, 'step')}, {epochs}; "
            f"{schedule.shape} schedule{by_step} with peak lr {number(run.lr)}"
        )

    def _timescale(self, steps: float) -> str:
        if epochs := self.run.timescale_epochs:
            return f"{count(epochs, 'epoch')} ({count(steps, 'step')})"
        return f"{count(steps, 'step')} ({number(steps / self.run.total_steps)} times the run)"

    def _transfer(self) -> str:
        values = ["no λ" if value is None else f"λ = {number(value)}" for value in self.transfers.values()]
        keeps, period = (
            ("that timescale", "an epoch") if self.run.steps_per_epoch else ("that ratio", "a run")
        )
        if self.new_steps_per_epoch:
            return f"{values[0]} keeps {keeps} at {count(self.new_steps_per_epoch, 'step')} {period}"
        return f"{values[0]} keeps {keeps} at twice the batch size, {values[1]} at twice the data"

    def _rounding(self) -> str:
        shares = {dtype: f"{part:.0%}" if part else "none" for dtype, part in self.realised.items()}
        return (
            f"torch applies {shares['float32']} of the decay to float32 weights, "
            f"{shares['bfloat16']} to bfloat16; wdd applies all"
        )

    def _table(self) -> list[str]:
        rows = [("as rule", "λ", "match", "kept", "paper", "used by")]
        for name, (other, exact) in self.matches.items():
            weight_decay = number(other.weight_decay) if other else "-"
            kept = "-" if other is None or other.kept is None else share(other.kept)
            match = "exact" if exact else "at peak" if other else "none"
            rows.append(
                (name, weight_decay, match, kept, TABLE[name].paper, ", ".join(TABLE[name].libraries))
            )
        widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
        wrap = partial(textwrap.wrap, width=99, subsequent_indent=" " * sum(widths[:-1]))
        table = [text for row in rows for text in wrap("".join(map(str.ljust, row, widths)))]
        legend = {
            "at peak": "the same d at the peak lr only: no λ matches at every step",
            "none": "no λ matches, as when one of the two rules depends on the gradients",
        }
        used = {row[2] for row in rows}
        return [*table, "", *(line(match, text) for match, text in legend.items() if match in used)]


def _facts(run: Forecast) -> dict[str, Any]:
    names = (
        *("lr", "weight_decay", "cautious_decay", "decay_toward", "epochs", "steps_per_epoch", "total_steps"),
        *("peak_per_step", "kept", "why_unknown", "product", "effective_first", "effective_last"),
        *("timescale_steps", "timescale_epochs"),
    )
    return {
        "decay": run.rule.name,
        "equation": run.rule.equation,
        **{name: None if getattr(run, name) == math.inf else getattr(run, name) for name in names},
        "decay_schedule": asdict(run.decay_schedule),
    }


def _match(run: Forecast, rule: Rule) -> Match:
    if rule == run.rule:
        return Match(run, exact=True)
    convert = partial(convert_weight_decay, source=run.rule, target=rule, lr=run.lr)
    moving = run.decay_schedule
    try:
        moving = replace(moving, final=moving.final and convert(moving.final))
        other = replace(run, rule=rule, weight_decay=convert(run.weight_decay), decay_schedule=moving)
        _ = other.points  # working them out refuses any d ≥ 1
    except InputError:
        return Match(None, exact=False)
    theirs = (rule.per_step(other.step(point.step, point.lr)) for point in run.points)
    return Match(other, all(map(math.isclose, (point.per_step or 0 for point in run.points), theirs)))
