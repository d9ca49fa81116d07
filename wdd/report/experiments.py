"""Building experiments, methods and cells from runs, so that only seeds are ever averaged."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from wdd.config.flags import Flags
from wdd.config.optimizer import OptimizerConfig
from wdd.decay.rules import Rule
from wdd.decay.wording import count
from wdd.errors import require
from wdd.report.entries import Ending, Entry, read_entries
from wdd.report.grid import Cell, Experiment, Method, Run
from wdd.report.metric import Metric
from wdd.report.names import name_methods
from wdd.report.sorting import DATA, Comparable, comparable_sets, differences, find_axes, group, key, run_key
from wdd.report.wording import describe, listed, one_line
from wdd.runs.tables import Runs

_POWER_RULE = ("wdd.PowerRule", "wdd.decay.rules.PowerRule")
_DIGEST_SHOWN = 16


@dataclass(frozen=True, kw_only=True)
class Question:
    """What the user asks of a report.

    Attributes:
        method: The one method to compare with the baseline, in place of all.
        labels: Titles to show in place of methods' names.
    """

    metric: str = "final"
    margin: float | None = None
    baseline: str | None = None
    method: str | None = None
    labels: dict[str, str] = field(default_factory=dict)


def find_experiments(runs: Runs, question: Question) -> list[Experiment]:
    """The experiments among `runs`: the largest first, but a sweep's latest launch before earlier ones."""
    found = []
    for study, entries in group(read_entries(runs, question.metric), lambda entry: entry.study).items():
        name = one_line({"": "plain fits", ".": runs.root.resolve().name}.get(study, study))
        axes = find_axes(entries)
        sets = list(comparable_sets(entries, axes))
        for comparable, apart in zip(sets, _what_sets_apart(sets), strict=True):
            experiment = _experiment(name, apart, comparable.entries, axes, question)
            latest = sum(entry.planned or not study for entry in comparable.entries if entry.ending)
            found.append(((-latest, -len(experiment.runs)), experiment))
    experiments = [experiment for _, experiment in sorted(found, key=lambda pair: pair[0])]
    for name in filter(None, (question.baseline, question.method, *question.labels)):
        labels = dict.fromkeys(method.label for each in experiments for method in each.methods)
        require(
            any(experiment.called(name) for experiment in experiments),
            f"no method is called {name!r}; choose from {', '.join(labels)}",
        )
    return experiments


def _what_sets_apart(sets: list[Comparable]) -> Iterator[str]:
    """For each of a study's sets of comparable runs, the conditions, data and code that the others lack."""
    facts = []
    for comparable in sets:
        ending = next(entry.ending for entry in comparable.entries if entry.ending)
        origin = {name: version[:_DIGEST_SHOWN] for name, version in comparable.origin.items()}
        if DATA in origin:
            origin[DATA] = f"{ending.source} {origin[DATA][:8]}"
        facts.append(comparable.conditions | origin)
    return map(describe, differences(facts))


def _experiment(
    study: str, apart: str, entries: list[Entry], axes: list[str], question: Question
) -> Experiment:
    endings = [entry.ending for entry in entries if entry.ending]
    finished = [ending for ending in endings if not ending.diverged]
    metric = replace(endings[0].metric, errors_are_shares=not any(ending.ranking > 1 for ending in finished))
    worst_score = metric.of_diverged(e.score for e in finished if math.isfinite(e.score))
    guides = (value for ending in finished for value in (ending.ranking, ending.validation))
    worst_guide = metric.ranking.of_diverged(filter(math.isfinite, guides))

    def method_key(entry: Entry) -> str:
        # In a sweep each name is a method. Outside one a name may be only a note, so it sets a run apart only
        # if the user asks for it.
        is_arm = entry.study or entry.name in (question.baseline, question.method)
        return key([entry.name if is_arm else "", _split(entry, axes)[1]])

    methods = [
        _method(own, axes, metric, worst_score, worst_guide) for own in group(entries, method_key).values()
    ]
    name_methods(methods, question.labels)
    best = min((method.best for method in methods), key=lambda cell: cell.rank)
    lengths = {ending.length for ending in finished}
    length = lengths.pop() if len(lengths) == 1 else count(len(endings), "run")
    setup = f"{length} on {endings[0].source}"
    clock = "step" if any(ending.counts_steps for ending in endings) else "epoch"
    experiment = Experiment(
        study, methods, metric.with_margin(question.margin, best.score), apart, setup, clock
    )
    experiment.notices = list(_notices(experiment, entries, worst_score))
    return experiment


def _split(entry: Entry, axes: list[str]) -> tuple[dict[str, float], Flags]:
    """A run's place on the axes, and its other settings."""
    point = {flag: value for flag in axes if isinstance(value := entry.settings.get(flag), float)}
    return point, {flag: value for flag, value in entry.settings.items() if flag not in point}


def _is_scored(ending: Ending) -> bool:
    return ending.diverged or math.isfinite(ending.score)


def _method(
    entries: list[Entry], axes: list[str], metric: Metric, worst_score: float, worst_guide: float
) -> Method:
    finished = [entry.ending for entry in entries if entry.ending and not entry.ending.diverged]
    has_validation = bool(finished) and all(math.isfinite(ending.validation) for ending in finished)

    def run(folder: str, ending: Ending) -> Run:
        if ending.diverged:
            return Run(folder, True, worst_score, worst_guide, worst_guide)
        guide = ending.validation if has_validation else ending.ranking
        at_chance = ending.classes > 1 and metric.is_chance(ending.score, ending.classes)
        return Run(folder, False, ending.score, ending.ranking, guide, ending.kept, at_chance)

    cells = []
    for point, members in sorted(group(entries, lambda entry: tuple(_split(entry, axes)[0].items())).items()):
        cell = Cell(dict(point))
        for entry in sorted(members, key=lambda entry: entry.seed):
            if entry.ending and _is_scored(entry.ending):
                cell.runs.setdefault(entry.seed, run(entry.folder, entry.ending))  # a repeat is no new seed
        cell.pending = {entry.seed for entry in members if not entry.ending} - cell.runs.keys()
        cells.append(cell)
    settings = _split(entries[0], axes)[1]
    ranking = metric.ranking
    chosen_on = f"validation {ranking.tag.partition('/')[2]}" if has_validation else ranking.name
    return Method(
        sorted({entry.name for entry in entries}), settings, _rule(settings), cells, one_line(chosen_on)
    )


def _rule(settings: Flags) -> Rule | None:
    """None for a user's own class: reading its rule would import it, and the folder may be a stranger's."""
    decay = str(settings.get("optimizer.decay"))
    return OptimizerConfig.read(settings).rule if decay.isidentifier() or decay in _POWER_RULE else None


def _notices(experiment: Experiment, entries: list[Entry], worst_score: float) -> Iterator[str]:
    metric, used = experiment.metric, {run.folder for run in experiment.runs}
    endings = {entry.folder: entry.ending for entry in entries if entry.ending}
    if experiment.pending:
        yield f"These results are provisional: the study still awaits {count(experiment.pending, 'run')}."
    if metric.option == "lowest":
        yield "Each run is scored at its best moment. That is selected on the test set, so it is optimistic."
    if diverged := sum(run.diverged for run in experiment.runs):
        yield f"{count(diverged, 'run')} diverged."
        if metric.lower_is_better and diverged < len(used):
            yield f"Each counts as {metric.value(worst_score)} {metric.name}, so that it ranks last."
    if unscored := [folder for folder, ending in endings.items() if not _is_scored(ending)]:
        yield f"Left out, with no finite {metric.name} logged: {_some(unscored)}."
    if repeats := [folder for folder, ending in endings.items() if _is_scored(ending) and folder not in used]:
        alike = group(entries, run_key).values()
        scores = ([entry.ending.score for entry in same if entry.ending] for same in alike)
        spread = max((max(some) - min(some) for some in scores if some), default=0)
        yield f"Left out, since a repeat of a run is no new seed: {_some(repeats)}."
        if 0 < spread < math.inf:
            yield f"Repeats differ in {metric.name} by up to {metric.amount(spread)}."
    if edited := sorted({one_line(file) for ending in endings.values() for file in ending.harmless_edits}):
        yield f"Some runs predate an edit to {listed(edited)} that was declared harmless."
    files = sorted({one_line(file) for ending in endings.values() for file in ending.code or ()})
    if files and (unrecorded := [folder for folder, ending in endings.items() if ending.code is None]):
        yield (
            f"wdd 0.1.0 kept no record of your code, so check that {listed(files)} did not change after it "
            f"trained {_some(unrecorded)}."
        )


def _some(folders: list[str]) -> str:
    return f"{count(len(folders), 'run')} ({one_line(folders[0])}{', …' if folders[1:] else ''})"
