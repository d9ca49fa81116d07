"""What methods are called: a label for programs, and a title for readers."""

from collections.abc import Mapping
from functools import cache

from wdd.config.files import SHIPPED
from wdd.decay.rules import RULES
from wdd.report.grid import Method
from wdd.report.sorting import differences, group
from wdd.report.wording import describe, one_line

_KNOWN = {
    ("Adam", "l2"): "Adam with L2",
    ("Adam", "decoupled"): "AdamW",
    ("Adam", "corrected"): "AdamC",
    ("Adam", "scheduled"): "AdamS",
    ("SGD", "l2"): "SGD with L2",
    ("SGD", "decoupled"): "SGDW",
}


def name_methods(methods: list[Method], chosen: Mapping[str, str]) -> None:
    """Set each method's label and title. `chosen` has the user's own titles, by label or name."""
    labels = [" / ".join(m.names) if len(m.names) < 3 else f"{m.names[0]} and others" for m in methods]
    for method, label in zip(methods, _told_apart(methods, labels), strict=True):
        method.label = label
    titles = [
        one_line(next((chosen[name] for name in (m.label, *m.names) if name in chosen), _title(m) or label))
        for m, label in zip(methods, labels, strict=True)
    ]
    titles = _told_apart(methods, titles)
    for title, namesakes in group(zip(methods, titles, strict=True), lambda pair: pair[1]).items():
        for method, _ in namesakes:
            method.title = title if len(namesakes) == 1 else method.label


def _title(method: Method) -> str | None:
    """A name that the user gave is kept. One that is only a shipped config's gives way to what was run."""
    if not _shipped_names().issuperset(method.names):
        return None
    if method.rule is None:
        path = method.settings.get("optimizer.decay") or method.settings.get("optimizer")
        return one_line(path).rpartition(".")[2]
    rule = method.rule.name
    if known := _KNOWN.get((method.family, rule)):
        return known
    decay = f"{rule} decay" if rule in RULES else method.rule.equation
    return (
        decay[0].upper() + decay[1:]
        if method.family == "Adam" and rule in RULES
        else f"{method.family} with {decay}"
    )


def _told_apart(methods: list[Method], names: list[str]) -> list[str]:
    """The names, with the settings that differ added to any that several methods share."""
    unique = list(names)
    for name, places in group(range(len(names)), names.__getitem__).items():
        for at, own in zip(places, differences([methods[at].settings for at in places]), strict=True):
            unique[at] = f"{name} ({describe(own)})" if own else name
    return unique


@cache
def _shipped_names() -> frozenset[str]:
    return frozenset(path.stem for path in SHIPPED.glob("*.yaml"))
