"""Sums over every step of a run, from a few thousand of its steps however long it is."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from itertools import groupby
from typing import NamedTuple

from wdd.decay.schedules import Schedule

_BLOCKS = 2048
_LARGEST_MOVE = 1 / 16


class Node(NamedTuple):
    """A step that stands for `weight` steps around it."""

    step: int
    multiplier: float
    weight: float


@lru_cache(maxsize=4)
def nodes(schedule: Schedule, steps_per_epoch: int, total_steps: int) -> tuple[Node, ...]:
    """Steps, in order, such that Σ weight·f(multiplier) is the sum of f(s) over the whole run.

    They include every step at which s turns. The sum is exact for a run of up to 6,000 steps, and
    wherever s holds still for a 2,000th of the run. Elsewhere it is Simpson's rule.

    >>> [tuple(node) for node in nodes(Schedule("constant"), steps_per_epoch=10, total_steps=10**9)]
    [(0, 1.0, 1000000000.0), (999999999, 1.0, 0.0)]
    """
    at = cache(partial(schedule.multiplier, steps_per_epoch=steps_per_epoch, total_steps=total_steps))
    weights: dict[int, float] = defaultdict(float)
    for stretch in schedule.stretches(steps_per_epoch, total_steps):
        for step, weight in _weigh(at, stretch[0], stretch[-1], total_steps // _BLOCKS):
            weights[step] += weight
    found = []
    for multiplier, level in groupby(weights, key=at):
        steps = list(level)
        found.append(Node(steps[0], multiplier, sum(weights[step] for step in steps)))
        if len(steps) > 1:  # only to mark where the level ends
            found.append(Node(steps[-1], multiplier, 0.0))
    return tuple(found)


def _weigh(at: Callable[[int], float], first: int, last: int, longest: int) -> Iterator[tuple[int, float]]:
    """Steps and weights for `first` to `last` inclusive, over which s moves one way only."""
    count, middle = last - first + 1, (first + last) // 2
    if at(first) == at(last):
        yield from ((first, count / 2), (last, count / 2))
    elif (
        3 <= count <= longest
        and abs(at(first) - at(last)) <= _LARGEST_MOVE
        and at(first) != at(middle) != at(last)  # a lone jump is cheap to find exactly
    ):
        # The three weights that sum any parabola exactly over these whole numbers.
        span, left = last - first, middle - first
        linear, square = span * count / 2, span * count * (2 * span + 1) / 6
        inner = (span * linear - square) / (left * (span - left))
        end = (linear - inner * left) / span
        yield from ((first, count - inner - end), (middle, inner), (last, end))
    else:
        yield from _weigh(at, first, middle, longest)
        yield from _weigh(at, middle + 1, last, longest)
