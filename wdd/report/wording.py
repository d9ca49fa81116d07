"""Numbers and settings as the page, the figures and the terminal show them."""

import math
from collections.abc import Mapping
from typing import Any

from wdd.decay.wording import number

_SYMBOLS = {"optimizer.weight_decay": "λ", "optimizer.betas.0": "β₁", "optimizer.betas.1": "β₂"}


def symbol(flag: str) -> str:
    """A flag's short name."""
    return _SYMBOLS.get(flag, flag.removeprefix("optimizer."))


def describe(settings: Mapping[str, Any]) -> str:
    """Settings in one line.

    >>> describe({"optimizer.lr": 0.001, "optimizer.weight_decay": 0.1, "schedule.shape": "step"})
    'lr = 0.001, λ = 0.1, schedule.shape = step'
    """
    return ", ".join(
        f"{symbol(flag)} = {number(value) if isinstance(value, float) else one_line(value)}"
        for flag, value in settings.items()
    )


def one_line(text: object) -> str:
    """A user's text, without the characters that a terminal would act on."""
    return "".join(character if character.isprintable() else " " for character in str(text))


def percent(share: float | None) -> str:
    """A share, or a dash where there is none."""
    return "–" if share is None or math.isnan(share) else f"{share:.2%}".replace("-", "−")


def signed(value: float, scale: float = 100) -> str:
    """A difference, by default in percentage points."""
    return "–" if math.isnan(value) else f"{scale * value:+.2f}".replace("-", "−")


def span(interval: tuple[float, float], scale: float = 100) -> str:
    """An interval, by default in percentage points."""
    low, high = interval
    return "–" if math.isnan(low) else f"{signed(low, scale)} to {signed(high, scale)}"
