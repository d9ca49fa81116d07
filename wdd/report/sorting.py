"""Which runs of a study may be compared, and which of its settings are axes to tune."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from wdd.config.flags import Flags
from wdd.report.entries import Ending, Entry
from wdd.report.grid import LR, WEIGHT_DECAY

DATA = "data"
_MATHEMATICS = "wdd's mathematics"
_NEVER_COMPARED = ("data.train_size", "data.test_size", "data.val_size")
# More data, steps or ranks do not tune a method, and a rule's arguments make another rule.
_NEVER_AXES = (
    *_NEVER_COMPARED,
    "trainer.max_",
    "trainer.min_",
    "trainer.limit_",
    "ranks",
    "optimizer.decay.",
)

_Item = TypeVar("_Item")
_Origin = frozenset[tuple[str, str]]


class Comparable(NamedTuple):
    """Runs that may be compared.

    Attributes:
        conditions: Their values of the settings that split the study.
        origin: Their task, data and code, where the study's runs differ in those.
    """

    entries: list[Entry]
    conditions: Flags
    origin: dict[str, str]


def find_axes(entries: list[Entry]) -> list[str]:
    """The flags that methods are tuned on.

    They are lr, λ, and each number that varies among runs of the same name, if a sweep's grid varies it or it
    is an argument of the optimizer.
    """
    varied = {
        flag
        for own in group(entries, lambda entry: entry.name).values()
        for some, prefix in (([entry for entry in own if entry.planned], ""), (own, "optimizer."))
        for flag, values in _values(some).items()
        if flag.startswith(prefix) and sum(isinstance(value, float) for value in values) > 1
    }
    others = sorted(flag for flag in varied - {LR, WEIGHT_DECAY} if not flag.startswith(_NEVER_AXES))
    return [LR, WEIGHT_DECAY, *others]


def comparable_sets(entries: list[Entry], axes: list[str]) -> Iterator[Comparable]:
    """Split a study by its conditions, and then by data and code."""
    flags = _conditions(entries, axes)
    for members in group(entries, lambda entry: key([entry.settings.get(flag) for flag in flags])).values():
        conditions = {flag: members[0].settings.get(flag) for flag in flags}
        origins = _origins(members)
        ended = dict.fromkeys(origins[entry] for entry in members if entry.ending)
        # A run that uses no edited file is a fair baseline for each version of that file.
        for origin in ended:
            if not any(origin < other for other in ended):
                fitting = [entry for entry in members if origins[entry] <= origin]
                yield Comparable(fitting, conditions, dict(sorted(origin)))


def _conditions(entries: list[Entry], axes: list[str]) -> list[str]:
    """The flags that split a study into experiments, one for each value. Other differences make methods.

    Such a flag varies within an arm (the runs of one name), and has a value that every arm was run at: a
    second network for every arm, or a second launch with more epochs. A flag that a grid varies for only some
    arms, or for the only one, does not split the study: comparing its values is the point of that grid.
    """
    arms = list(group(entries, lambda entry: entry.name).values())
    values = [_values(arm) for arm in arms]
    plans = [_values(planned) for arm in arms if (planned := [entry for entry in arm if entry.planned])]

    def is_condition(flag: str) -> bool:
        taken = [arm.get(flag, {None}) for arm in values]
        gridded = sum(len(plan.get(flag, ())) > 1 for plan in plans)
        is_shared = max(map(len, taken)) > 1 and bool(set.intersection(*taken))
        return is_shared and (gridded == 0 or gridded == len(plans) > 1)

    flags = {flag for arm in values for flag in arm if flag.partition(".")[0] != "optimizer"} - set(axes)
    return sorted(flag for flag in flags if flag in _NEVER_COMPARED or is_condition(flag))


def _origins(entries: list[Entry]) -> dict[Entry, _Origin]:
    """Each run's data and code, as far as the runs disagree about them."""
    facts = {entry: _facts(entry.ending) for entry in entries if entry.ending}
    versions = group({fact for own in facts.values() for fact in own.items()}, lambda fact: fact[0])
    contested = {name for name, seen in versions.items() if len(seen) > 1}
    # If a run with no record of its code was repeated later, the reason may have been an edit to that code.
    for repeats in group(facts, run_key).values():
        codes = [entry.ending.code for entry in repeats if entry.ending]
        if None in codes:
            contested.update(*filter(None, codes))
    # A run with no record of its code may have used any version of an edited file, so it joins none.
    unrecorded = dict.fromkeys(contested - {_MATHEMATICS}, "unrecorded")
    origins = {}
    for entry, own in facts.items():
        known = unrecorded | own if entry.ending and entry.ending.code is None else own
        origins[entry] = frozenset(fact for fact in known.items() if fact[0] in contested)
    # A run still to come will have the data and code of its arm's latest runs.
    latest = group((entry for entry in origins if entry.planned), lambda entry: entry.name)
    expected = {name: frozenset.intersection(*map(origins.__getitem__, arm)) for name, arm in latest.items()}
    return {entry: origins.get(entry, expected.get(entry.name, frozenset())) for entry in entries}


def _facts(ending: Ending) -> dict[str, str]:
    facts = (ending.code or {}) | {
        DATA: ending.fingerprint,
        "task": ending.task,
        "metric": ending.metric.of_task,
    }
    if ending.old_mathematics or ending.code is not None:
        facts[_MATHEMATICS] = "as in 0.1.0" if ending.old_mathematics else "current"
    return facts


def _values(entries: list[Entry]) -> dict[str, set[Hashable]]:
    """The values that each flag takes, with None where a run lacks it."""
    flags = {flag for entry in entries for flag in entry.settings}
    return {flag: {_hashable(entry.settings.get(flag)) for entry in entries} for flag in flags}


def _hashable(value: Any) -> Hashable:
    return key(value) if isinstance(value, list | dict) else value


def differences(settings: Sequence[Flags]) -> list[Flags]:
    """Of each of `settings`, the flags on which they do not all agree."""
    flags = {flag for each in settings for flag in each}
    differing = {flag for flag in flags if len({_hashable(each.get(flag)) for each in settings}) > 1}
    return [{flag: value for flag, value in each.items() if flag in differing} for each in settings]


def run_key(entry: Entry) -> str:
    """Equal for a run and its repeats."""
    return key([entry.settings, entry.seed])


def key(value: Any) -> str:
    """Settings in a form that can be grouped by."""
    return json.dumps(value, sort_keys=True)


def group(items: Iterable[_Item], by: Callable[[_Item], Hashable]) -> dict[Any, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[by(item)].append(item)
    return groups
