"""Numbers as people read them."""

import math


def line(label: str, text: str) -> str:
    """One line of a two-column summary."""
    return f"{label:11}{text}"


def number(value: float) -> str:
    """Four significant digits.

    >>> [number(value) for value in (1e-5, 0.01, 40.5312, 4053.2, 98765.4, 2.5e11)]
    ['1e-5', '0.01', '40.53', '4,053', '98,765', '2.5e11']
    """
    if math.isinf(value):
        return "∞"
    if 1000 <= value < 1e7:
        return f"{value:,.0f}"
    digits, _, exponent = (f"{value:.3e}" if 0 < value < 1e-3 else f"{value:.4g}").partition("e")
    return f"{float(digits):g}e{int(exponent)}" if exponent else digits


def share(value: float) -> str:
    """A percentage that reads as 0% or 100% only if it is.

    >>> [share(value) for value in (1.0, 0.9999951, 0.90665, 0.04978, 3e-7)]
    ['100%', '99.9995%', '90.665%', '4.98%', '3e-5%']
    """
    if 0.9999 < value < 1:
        decimals = min(14, math.ceil(-math.log10(100 * (1 - value))))
        return f"{value:.{decimals}%}"
    return f"{100 * value:.5g}%" if value >= 0.1 else f"{number(float(f'{100 * value:.3g}'))}%"


def count(amount: float, noun: str) -> str:
    """An amount of something.

    >>> count(1, "epoch"), count(9800, "step")
    ('1 epoch', '9,800 steps')
    """
    return f"{number(amount)} {noun}{'' if amount == 1 else 's'}"
