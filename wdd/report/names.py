"""What methods are called: a label for programs, and a title for readers."""

from collections import Counter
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
    """Set each method's label and titles. `chosen` has the user's own titles, by any of a method's names."""
    names = [" / ".join(m.names) if len(m.names) < 3 else f"{m.names[0]} and others" for m in methods]
    labels = _told_apart(methods, names, names)
    known = _told_apart(methods, [_title(m) or name for m, name in zip(methods, names, strict=True)], labels)
    titles = []
    for method, label, known_as in zip(methods, labels, known, strict=True):
        method.label, method.known_as = label, known_as
        own = [chosen[name] for name in (label, known_as, *method.names) if name in chosen]
        titles.append(one_line(own[0]) if own else known_as)
    for method, title in zip(methods, _told_apart(methods, titles, labels), strict=True):
        method.title = title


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


def _told_apart(methods: list[Method], names: list[str], fallbacks: list[str]) -> list[str]:
    """The names, with the settings that differ added to shared ones. Any still shared take their fallback."""
    longer = list(names)
    for name, places in group(range(len(names)), names.__getitem__).items():
        for at, own in zip(places, differences([methods[at].settings for at in places]), strict=True):
            longer[at] = f"{name} ({describe(own)})" if own else name
    uses = Counter(longer)
    return [name if uses[name] == 1 else fallback for name, fallback in zip(longer, fallbacks, strict=True)]


@cache
def _shipped_names() -> frozenset[str]:
    return frozenset(path.stem for path in SHIPPED.glob("*.yaml"))
