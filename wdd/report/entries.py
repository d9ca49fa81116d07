"""What a report reads of each run, ended or only planned. A "format 1" run is one that wdd 0.1.0 stored."""

import math
from dataclasses import dataclass
from typing import Any

from wdd.config.flags import Flags
from wdd.decay.wording import count
from wdd.errors import require
from wdd.report.grid import LR, WEIGHT_DECAY, WRAPPED_LR
from wdd.report.metric import Metric
from wdd.report.wording import one_line
from wdd.runs.identity import FORMAT_1_MATHEMATICS
from wdd.runs.tables import Runs

_SEED = "seed_everything"

_Row = dict[Any, Any]


@dataclass(frozen=True)
class Ending:
    """How a run ended. A number that it did not log is NaN.

    Attributes:
        score: Its value of `metric`.
        ranking: Its value of `metric.ranking`.
        validation: The same on the validation split.
        kept: The share of each weight that its decay alone would have left, if that is known.
        classes: How many classes or tokens its network chose among, or 0 if it recorded none.
        code: The digest of each file of the user's that it ran. None for format 1, which has no record.
        harmless_edits: The files whose edits the user has declared harmless.
        old_mathematics: Whether it is a format 1 run that this release would train differently.
    """

    metric: Metric
    diverged: bool
    score: float
    ranking: float
    validation: float
    kept: float | None
    classes: int
    counts_steps: bool
    length: str
    task: str
    source: str
    fingerprint: str
    code: dict[str, str] | None
    harmless_edits: list[str]
    old_mathematics: bool


@dataclass(frozen=True, eq=False)
class Entry:
    """A run. It is `planned` if its sweep's latest launch lists it, and has no `ending` until it ends."""

    folder: str
    study: str
    name: str
    seed: int
    settings: Flags
    planned: bool
    ending: Ending | None


def read_entries(runs: Runs, metric: str) -> list[Entry]:
    """An entry for each run, with the planned ones first and in their plan's order."""
    if metric not in ("final", "lowest"):
        choices = one_line(", ".join(["final", "lowest", *runs.last_logged]))
        require(metric in runs.last_logged, f"no run logged the metric {metric!r}; choose from {choices}")
    planned, ended = (
        {row["run"]: _known(row) for row in table.to_dict("records")}
        for table in (runs.planned, runs.summary)
    )
    flags = [flag for flag in runs.flags if flag not in (_SEED, FORMAT_1_MATHEMATICS)]
    entries = []
    for folder, row in (planned | ended).items():
        # A list of numbers has a column for each element. 1 and 1.0 are one setting, as are two floats that
        # differ only by rounding.
        settings = {
            LR if flag == WRAPPED_LR else flag: float(f"{value:.12g}")
            if type(value) in (int, float)
            else value
            for flag in flags
            if (value := row.get(flag)) is not None and not isinstance(value, tuple)
        }
        if "ranks" in flags:  # a run records them only if there are several
            settings.setdefault("ranks", 1.0)
        if "precision" in row:
            settings["trainer.precision"] = row["precision"]
        name = one_line(planned.get(folder, row)["name"])  # an arm may have been renamed since the run
        ending = _ending(row, runs, Metric(metric, row["metric"])) if folder in ended else None
        seed = int(row.get(_SEED, 0))
        entries.append(Entry(folder, row["study"], name, seed, settings, folder in planned, ending))
    return entries


def _known(row: _Row) -> _Row:
    """Without the Nones and NaNs that pandas puts where a run has no such column."""
    return {key: value for key, value in row.items() if value is not None and value == value}


def _ending(row: _Row, runs: Runs, metric: Metric) -> Ending:
    def logged(tag: str) -> float:
        return runs.last_logged.get(tag, {}).get(row["run"], math.nan)

    def score(of: Metric) -> float:
        return logged(of.tag) if of.option == of.tag else row.get(f"{of.option}_test_metric", math.nan)

    split, _, name = metric.ranking.tag.partition("/")
    validation = math.nan
    if split == "test":
        validation = row.get("final_val_error", math.nan) if name == "error" else logged(f"val/{name}")
    diverged = row["status"] == "diverged" or not math.isfinite(row.get("final_test_metric", math.nan))
    diverged |= score(metric.ranking) == math.inf
    epochs, facts = row["steps"] / row["steps_per_epoch"], row["data_facts"]
    return Ending(
        metric=metric,
        diverged=diverged,
        score=score(metric),
        ranking=score(metric.ranking),
        validation=validation,
        kept=None if diverged else _kept(row),
        classes=len(facts.get("classes", ())) or facts.get("vocab_size", 0),
        counts_steps=row["counts_steps"],
        length=count(row["steps"], "step") if row["counts_steps"] else count(epochs, "epoch"),
        task=row["task"],
        source=one_line(row["data_source"]),
        fingerprint=row["data_fingerprint"],
        code=row.get("code"),
        harmless_edits=[edit["file"] for edit in row["harmless_edits"]],
        old_mathematics=FORMAT_1_MATHEMATICS in row,
    )


def _decays_apart(row: _Row, group: str) -> bool:
    """Whether a group decays, and at a rate that may not be the main group's."""
    if f"{group}.weight_decay" in row:
        return bool(row[f"{group}.weight_decay"])
    return row.get(f"{group}.lr_scale", 1) != 1 or f"{group}.optimizer" in row


def _kept(row: _Row) -> float | None:
    """The share of a weight that the run's decay kept, if one figure says it for all the decayed weights."""
    if any(_decays_apart(row, f"groups.{name}") for name in row.get("groups", ())):
        return None
    # An L2 run records no share. If its λ is 0, and no schedule or callback can raise that, it kept all.
    stays_0 = (
        row.get(WEIGHT_DECAY) == 0 and not row.get("decay_schedule.final") and "trainer.callbacks" not in row
    )
    return row.get("decay_kept", 1.0 if stays_0 else None)
