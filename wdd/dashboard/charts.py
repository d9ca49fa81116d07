"""What the tab shows: which tags go in which chart, and which runs are drawn together."""

import re
from collections.abc import Iterable
from typing import NamedTuple

_LENGTHS_APART = 4
_MONITORED = re.compile(r"(decay/effective|weight_norm/total)$")
_HELD_OUT = r"(?<![a-z])(test|val|valid|validation|eval|dev)((?![a-z])|loss|acc|error)"
# Hugging Face's Trainer logs the whole run's mean as train/train_loss, which would look like a late rise.
_NOT_TRAINING_LOSS = f"{_HELD_OUT}|grad_norm/|loss_scale|train/train_loss$"
_OF_ONE_LAYER = re.compile(r"(?<![a-z_])layers/")


class Chart(NamedTuple):
    """Tags are found by patterns, since loggers add prefixes and users name their own losses."""

    title: str
    patterns: tuple[str, ...]  # in order of preference
    logarithmic: bool = False
    beside: str | None = None  # tags that are drawn too, but do not set the axis

    def tags(self, logged: Iterable[str]) -> list[str]:
        """The tags of one run that the chart is about.

        >>> CHARTS[2].tags(["train_loss", "val_loss", "grad_norm/loss"])
        ['train_loss']
        """
        return next((found for pattern in self.patterns if (found := _matching(pattern, logged))), [])

    def side_tags(self, logged: Iterable[str]) -> list[str]:
        return _matching(self.beside, logged) if self.beside else []


CHARTS = (
    Chart("Effective decay factor: decay per step ÷ learning rate", ("decay/effective$",), logarithmic=True),
    Chart(
        "Gradient norm with the decay, and Theorem 1's bound",
        ("grad_norm/regularized$",),
        logarithmic=True,
        beside="theorem1/bound$",
    ),
    Chart("Training loss", (f"^(?!.*({_NOT_TRAINING_LOSS})).*loss",), logarithmic=True),
    Chart("Learning rate", ("(?<![a-z])lr$",)),
    Chart("Norm of the weights", ("weight_norm/total$",)),
    Chart(
        "Held-out score",
        (f"^(?=.*{_HELD_OUT}).*(error|(?<![a-z])acc(uracy)?(?![a-z]))", f"^(?=.*{_HELD_OUT}).*loss"),
    ),
    Chart("Share of the weights that decay alone keeps", ("decay/kept$",), logarithmic=True),
    Chart("Size of the decay ÷ size of the update", ("decay/to_update$",), logarithmic=True),
    Chart("Gradient norm of the loss alone", ("grad_norm/loss$",), logarithmic=True),
)


class Run(NamedTuple):
    name: str
    tags: list[str]
    last_step: int
    last_written: float

    @property
    def is_monitored(self) -> bool:
        return any(_MONITORED.search(tag) for tag in self.tags)


def by_length(runs: Iterable[Run]) -> list[list[Run]]:
    """Groups of runs of similar length, since a short run beside a long one would be a sliver.

    The group that was written to last comes first, and so does that run within it.
    """
    groups: list[list[Run]] = []
    for run in sorted(runs, key=lambda run: -run.last_step):
        if not groups or run.last_step * _LENGTHS_APART < groups[-1][0].last_step:
            groups.append([])
        groups[-1].append(run)
    latest_first = [sorted(group, key=lambda run: -run.last_written) for group in groups]
    return sorted(latest_first, key=lambda group: -group[0].last_written)


def _matching(pattern: str, tags: Iterable[str]) -> list[str]:
    return sorted(tag for tag in tags if re.search(pattern, tag, re.I) and not _OF_ONE_LAYER.search(tag))
