"""Settings, lists and users' names as the page, the figures and the terminal show them."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from wdd.decay.wording import number

MISSING = "–"
_LONGEST_FILE_NAME = 28
_SYMBOLS = {"optimizer.weight_decay": "λ", "optimizer.betas.0": "β₁", "optimizer.betas.1": "β₂"}


def symbol(flag: str) -> str:
    """A flag's short name."""
    return _SYMBOLS.get(flag, flag.removeprefix("optimizer."))


def setting(value: Any) -> str:
    """A flag's value. A callback is shown as the call that builds it.

    >>> setting([{"class_path": "my.Pruning", "init_args": {"share": 0.5}}]), setting(None)
    ('Pruning(share = 0.5)', 'none')
    """
    if isinstance(value, list):
        return ", ".join(map(setting, value))
    if isinstance(value, dict) and "class_path" in value:
        return f"{setting(value['class_path']).rpartition('.')[2]}({describe(value.get('init_args') or {})})"
    if isinstance(value, float):
        return number(value)
    return "none" if value is None else one_line(value)


def describe(settings: Mapping[str, Any]) -> str:
    """Settings in one line.

    >>> describe({"optimizer.lr": 0.001, "optimizer.weight_decay": 0.1, "schedule.shape": "step"})
    'lr = 0.001, λ = 0.1, schedule.shape = step'
    """
    return ", ".join(f"{one_line(symbol(flag))} = {setting(value)}" for flag, value in settings.items())


def listed(items: Iterable[str]) -> str:
    """A list in prose.

    >>> listed(["a"]), listed(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def one_line(text: object) -> str:
    """A user's text, without the characters that a terminal would act on."""
    return "".join(character if character.isprintable() else " " for character in str(text))


def signed(value: float, digits: str = ".2f") -> str:
    """A difference. One that rounds to 0 has no sign.

    >>> signed(0.5), signed(-0.5), signed(-0.001)
    ('+0.50', '−0.50', '0.00')
    """
    if math.isnan(value):
        return MISSING
    size = format(abs(value), digits)
    return size if float(size) == 0 else f"{'+' if value > 0 else '−'}{size}"


def file_name(text: str) -> str:
    """A short name that a shell, a URL and LaTeX all take as it is.

    >>> file_name("../My study (v1.2)")
    'my_study_v1_2'
    """
    return re.sub(r"[^a-z0-9]+", "_", text.lower())[-_LONGEST_FILE_NAME:].strip("_") or "study"
