"""Sums over every step of a run, from a few thousand of its steps however long it is.

s is the schedule's multiplier: the learning rate as a share of its peak.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from itertools import groupby, islice, pairwise
from typing import NamedTuple

from wdd.decay.schedules import Schedule

_BLOCKS = 2048
_LARGEST_MOVE = 1 / 16  # the most that s may change within a block
# Where lr restarts very often, the run is cut into slices, and each is estimated from a few of its cycles.
_SLICES, _CYCLES = 8, 6


class Node(NamedTuple):
    """A step that stands for `weight` steps around it."""

    step: int
    multiplier: float
    weight: float


@lru_cache(maxsize=4)
def nodes(
    schedule: Schedule, steps_per_epoch: int | None, total_steps: int, cut: int = 0, blocks: int | None = None
) -> tuple[Node, ...]:
    """Steps, in order, such that Σ weight·f(step) is the sum of f over the whole run.

    >>> [tuple(node) for node in nodes(Schedule("constant"), steps_per_epoch=10, total_steps=10**9)]
    [(0, 1.0, 1000000000.0), (999999999, 1.0, 0.0)]

    Args:
        schedule: Gives the multiplier s. Its turning points are among the nodes.
        steps_per_epoch: None for a run without epochs.
        total_steps: The length of the run.
        cut: A step at which f jumps.
        blocks: Leave this out if f depends on s alone: steps of equal s are then merged. Otherwise f is
            taken to be smooth within each of this many parts of the run.
    """
    at = cache(partial(schedule.multiplier, steps_per_epoch=steps_per_epoch, total_steps=total_steps))
    longest = total_steps // (blocks or _BLOCKS)
    weights: dict[int, float] = defaultdict(float)
    for start, stop in pairwise(sorted({0, cut, total_steps})):
        for stretch, scale in _stretches(schedule, steps_per_epoch, total_steps, range(start, stop)):
            for step, weight in _weigh(at, stretch[0], stretch[-1], longest, merges=not blocks):
                weights[step] += weight * scale
    if blocks:
        return tuple(Node(step, at(step), weight) for step, weight in weights.items())
    found = []
    for multiplier, level in groupby(weights, key=at):
        steps = list(level)
        found.append(Node(steps[0], multiplier, sum(weights[step] for step in steps)))
        if len(steps) > 1:  # only to mark where the level ends
            found.append(Node(steps[-1], multiplier, 0.0))
    return tuple(found)


def _stretches(
    schedule: Schedule, steps_per_epoch: int | None, total_steps: int, steps: range
) -> Iterator[tuple[range, float]]:
    """Parts of `steps` over which s moves one way only, each with a factor for its steps' weights.

    The factor is above 1 where a few cycles of restarts stand in for many.
    """

    def around(step: int) -> range:
        stretch = schedule.stretch(step, steps_per_epoch, total_steps)
        return range(max(stretch.start, steps.start), min(stretch.stop, steps.stop))

    def between(start: int, stop: int) -> Iterator[range]:
        while start < stop:
            yield (stretch := around(start))
            start = stretch.stop

    # Cycles that grow differ from each other, so more of them are visited.
    most = 64 if schedule.restart_growth == 1 else 512
    every = list(islice(between(steps.start, steps.stop), most + 1))
    if len(every) <= most:
        yield from ((stretch, 1.0) for stretch in every)
        return
    first, last = every[0], around(steps[-1])  # the warm-up, and a cycle that is cut short
    edges = [around(first.stop + (last.start - first.stop) * n // _SLICES).start for n in range(_SLICES + 1)]
    yield first, 1.0
    for start, stop in pairwise(sorted(set(edges))):
        middle = (start + stop) // 2
        begin = around(max(start, middle - len(around(middle)) * (_CYCLES - 1) // 2)).start
        sample = list(islice(between(begin, stop), _CYCLES))
        yield from ((stretch, (stop - start) / (sample[-1].stop - begin)) for stretch in sample)
    yield last, 1.0


def _weigh(
    at: Callable[[int], float], first: int, last: int, longest: int, merges: bool
) -> Iterator[tuple[int, float]]:
    """Steps and weights for `first` to `last` inclusive. A part that is too long or too steep is halved."""
    count, middle = last - first + 1, (first + last) // 2
    is_level = at(first) == at(last)
    # Where s jumps just once, halving finds the jump exactly.
    is_smooth = is_level or (
        abs(at(first) - at(last)) <= _LARGEST_MOVE and at(first) != at(middle) != at(last)
    )
    if count <= 2 or (is_level and merges):
        yield from ((first, count / 2), (last, count / 2))
    elif count <= longest and is_smooth:
        # Simpson's rule for whole numbers: the three weights that sum any parabola exactly.
        span, left = last - first, middle - first
        linear, square = span * count / 2, span * count * (2 * span + 1) / 6
        inner = (span * linear - square) / (left * (span - left))
        end = (linear - inner * left) / span
        yield from ((first, count - inner - end), (middle, inner), (last, end))
    else:
        yield from _weigh(at, first, middle, longest, merges)
        yield from _weigh(at, middle + 1, last, longest, merges)
