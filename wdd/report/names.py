"""What methods are called (a label for programs, a title for readers), and what sets two apart."""

from collections import Counter
from collections.abc import Mapping
from functools import cache

from wdd.config.files import SHIPPED
from wdd.decay.rules import RULES
from wdd.report.grid import Method
from wdd.report.sorting import differences, group
from wdd.report.wording import describe, one_line, setting, symbol

_KNOWN = {
    ("Adam", "l2"): "Adam with L2",
    ("Adam", "decoupled"): "AdamW",
    ("Adam", "corrected"): "AdamC",
    ("Adam", "scheduled"): "AdamS",
    ("SGD", "l2"): "SGD with L2",
    ("SGD", "decoupled"): "SGDW",
}
_MEANINGS = {
    "l2": "added to the gradient",
    "decoupled": "falls with lr",
    "fixed": "stays at full strength as lr falls",
    "absolute": "removes λ of each weight at every step",
    "independent": "follows the schedule, whatever the peak lr",
    "corrected": "falls with the square of lr",
    "scheduled": "falls with lr, and grows as the gradients shrink",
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
    """A name such as "AdamW" in place of a shipped config's. None if the user named the method."""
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


def what_differs(method: Method, baseline: Method, explain_rules: bool = False) -> str:
    """As in "decay is fixed, not decoupled; λ is 0.1 to 3, not 0.1"."""
    own, other = differences([method.constants, baseline.constants])
    flags = dict.fromkeys([*own, *other, *method.axes, *baseline.axes])
    if "optimizer" in flags:  # an argument that only one of two classes takes goes without saying
        lone = {flag for flag in own.keys() ^ other.keys() if flag.startswith("optimizer.")}
        flags = dict.fromkeys(flag for flag in flags if flag not in lone - {*method.axes, *baseline.axes})
    if any(flag.startswith("groups.") for flag in flags):  # these say more than the list of their names
        flags.pop("groups", None)

    def shown(side: Method, flag: str) -> str:
        if flag in side.axes:
            values = [cell.point[flag] for cell in side.cells if flag in cell.point]
            return f"{setting(min(values))} to {setting(max(values))}"
        text = setting(side.constants.get(flag))
        if flag == "optimizer" and (inner := side.constants.get("optimizer.optimizer")):
            return f"{text}({setting(inner)})"
        if flag == "optimizer.decay" and explain_rules and text in _MEANINGS:
            return f"{text} ({_MEANINGS[text]})"
        return text

    pairs = ((flag, shown(method, flag), shown(baseline, flag)) for flag in flags)
    return "; ".join(f"{one_line(symbol(flag))} is {a}, not {b}" for flag, a, b in pairs if a != b)


@cache
def _shipped_names() -> frozenset[str]:
    return frozenset(path.stem for path in SHIPPED.glob("*.yaml"))
