"""Sorting runs into experiments, methods and cells, so that only seeds are ever averaged."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from wdd.config.flags import Flags
from wdd.decay.rules import Rule
from wdd.decay.settings import rule_of
from wdd.errors import require
from wdd.report.grid import DIVERGED_ERROR, LR, WEIGHT_DECAY, Cell, Experiment, Method, Run
from wdd.report.wording import describe, one_line
from wdd.runs.tables import Runs

METRICS = {
    "final": "final test error",
    "lowest": "lowest test error (epoch selected on the test set)",
}
_SEED = "seed_everything"
_POWER_RULE = ("wdd.PowerRule", "wdd.decay.rules.PowerRule")
# More data or more steps make another experiment, not a better-tuned one.
_NEVER_AXES = ("optimizer.decay.", "data.train_size", "data.test_size", "data.val_size", "trainer.max_")

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class _Entry:
    """A run that has ended or, with `run` None, is planned."""

    study: str
    name: str
    seed: int
    settings: Flags
    data: Flags
    run: Run | None


def find_experiments(runs: Runs, metric: str = "final") -> list[Experiment]:
    """The experiments among `runs`, those with the most runs first."""
    require(metric in METRICS, f"metric must be one of {', '.join(METRICS)}, not {metric!r}")
    flags = runs.flags
    ended = [_entry(row, flags, metric) for row in runs.summary.to_dict("records")]
    planned = {row["run"]: _entry(row, flags, None) for row in runs.planned.to_dict("records")}
    done = set(runs.summary["run"])
    experiments = []
    for study, entries in _group(ended, lambda entry: entry.study).items():
        plan = {folder: entry for folder, entry in planned.items() if entry.study == study}
        pending = [entry for folder, entry in plan.items() if folder not in done]
        title = {"": "plain fits", ".": runs.root.resolve().name}.get(study, study)
        experiments += _split(one_line(title), entries, pending, _axes(entries, list(plan.values())))
    return sorted(experiments, key=lambda experiment: -len(experiment.runs))


def _entry(row: dict[Any, Any], flags: list[str], metric: str | None) -> _Entry:
    row = {key: value for key, value in row.items() if value is not None and value == value}  # nor NaN
    # A list of numbers has a column for each element. 1 and 1.0 are one setting, as are rounded twins.
    settings = {
        flag: float(f"{value:.12g}") if type(value) in (int, float) else value
        for flag in flags
        if flag != _SEED and (value := row.get(flag)) is not None and not isinstance(value, tuple)
    }
    run, data = None, {}
    if metric:
        error = row.get(f"{metric}_test_error", math.nan)
        diverged = row["status"] == "diverged" or math.isnan(error)
        val_error = row.get("final_val_error")
        if diverged:
            error = val_error = DIVERGED_ERROR
        run = Run(row["run"], diverged, error, val_error, row.get("decay_kept"))
        data = {"fingerprint": row["data_fingerprint"], "trainer.precision": row["precision"]}
    return _Entry(row["study"], one_line(row["name"]), int(row.get(_SEED, 0)), settings, data, run)


def _axes(ended: list[_Entry], planned: list[_Entry]) -> list[str]:
    """lr, λ, and the numbers that vary under one name: any in a sweep's plan, otherwise the optimizer's."""
    varied = _varied_numbers(planned) | {flag for flag in _varied_numbers(ended) if _is_optimizers(flag)}
    return [
        LR,
        WEIGHT_DECAY,
        *sorted(f for f in varied - {LR, WEIGHT_DECAY} if not f.startswith(_NEVER_AXES)),
    ]


def _varied_numbers(entries: list[_Entry]) -> set[str]:
    values = defaultdict(set)
    for entry in entries:
        for flag, value in entry.settings.items():
            if isinstance(value, float):
                values[entry.name, flag].add(value)
    return {flag for (_, flag), seen in values.items() if len(seen) > 1}


def _is_optimizers(flag: str) -> bool:
    return flag.partition(".")[0] == "optimizer"


def _point(entry: _Entry, axes: list[str]) -> dict[str, float]:
    return {flag: value for flag in axes if isinstance(value := entry.settings.get(flag), float)}


def _fixed(entry: _Entry, axes: list[str], *, optimizers: bool) -> Flags:
    """The optimizer's settings, or all the others, that are no axis."""
    point = _point(entry, axes)
    return {f: v for f, v in entry.settings.items() if f not in point and _is_optimizers(f) == optimizers}


def _split(title: str, ended: list[_Entry], pending: list[_Entry], axes: list[str]) -> list[Experiment]:
    """One experiment for each recipe, data set and precision of a study."""

    def recipe(entry: _Entry) -> Flags:
        return _fixed(entry, axes, optimizers=False)

    awaited = _group(pending, lambda entry: _key(recipe(entry)))
    groups = list(_group(ended, lambda entry: _key(recipe(entry) | entry.data)).values())
    recipes = [recipe(entries[0]) | entries[0].data for entries in groups]
    experiments = []
    for entries, shared, own in zip(groups, recipes, _differences(recipes), strict=True):
        methods = _methods(entries + awaited.get(_key(recipe(entries[0])), []), axes)
        counted = sum(len(cell.runs) for method in methods for cell in method.cells)
        own_title = f"{title} ({describe(own)})" if own else title
        experiments.append(Experiment(own_title, shared, methods, repeats=len(entries) - counted))
    return experiments


def _methods(entries: list[_Entry], axes: list[str]) -> list[Method]:
    groups = list(_group(entries, lambda entry: _key(_fixed(entry, axes, optimizers=True))).values())
    methods = []
    for members in groups:
        settings = _fixed(members[0], axes, optimizers=True)
        names = sorted({entry.name for entry in members})
        label = " / ".join(names) if len(names) < 3 else f"{names[0]} and {len(names) - 1} other names"
        methods.append(Method(label, settings, _rule(settings), _cells(members, axes)))
    for label, namesakes in _group(methods, lambda method: method.label).items():
        for method, own in zip(namesakes, _differences([m.settings for m in namesakes]), strict=True):
            method.label = f"{label} ({describe(own)})" if own else label
    return sorted(methods, key=lambda method: method.label)


def _cells(entries: list[_Entry], axes: list[str]) -> list[Cell]:
    cells = []
    for point, members in sorted(_group(entries, lambda entry: tuple(_point(entry, axes).items())).items()):
        cell = Cell(dict(point))
        for entry in sorted(members, key=lambda entry: entry.seed):
            if entry.run:
                cell.runs.setdefault(entry.seed, entry.run)  # a repeat is no second seed
        cell.pending = {entry.seed for entry in members} - cell.runs.keys()
        cells.append(cell)
    return cells


def _rule(settings: Flags) -> Rule | None:
    """None for a user's own class: `rule_of` would import it, and the folder may be a stranger's."""
    decay = str(settings.get("optimizer.decay"))
    return rule_of(settings) if decay.isidentifier() or decay in _POWER_RULE else None


def _differences(settings: Sequence[Flags]) -> list[Flags]:
    """Of each of `settings`, the flags on which they do not all agree."""
    flags = {flag for each in settings for flag in each}
    differing = {flag for flag in flags if len({_key(each.get(flag)) for each in settings}) > 1}
    return [{flag: value for flag, value in each.items() if flag in differing} for each in settings]


def _key(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _group(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> dict[Any, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
