"""Labelled images, and the fixed subsets of them."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from wdd.data.order import seeded
from wdd.data.settings import PerChannel


@dataclass(frozen=True, eq=False)
class Split:
    """Labelled images on the host.

    Attributes:
        images: uint8, NHWC with 1 or 3 channels.
        labels: int64.
        mean: With `std`, how the batches that are made of these images are normalised.
    """

    images: Tensor
    labels: Tensor
    mean: PerChannel = 0.5
    std: PerChannel = 0.5

    def __len__(self) -> int:
        return len(self.labels)


def stratified(labels: np.ndarray, size: int, *, hold_out: bool = False) -> np.ndarray:
    """Mark `size` random places: one of each class first, then in the classes' proportions.

    The choice depends on the labels alone, and a larger one contains a smaller one.
    With `hold_out`, the last image of a class is taken only when nothing else is left.

    >>> labels = np.array([0, 0, 0, 0, 0, 0, 1, 1])
    >>> labels[stratified(labels, 2)].tolist(), labels[stratified(labels, 4)].tolist()
    ([0, 1], [0, 0, 0, 1])
    """
    shuffled = seeded(0).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    ends = np.cumsum(counts)
    # Images are taken in order of `turn`: the share of an image's class that comes before it.
    turn = np.empty(len(labels))
    turn[by_class] = (np.arange(len(labels)) - np.repeat(ends - counts, counts)) / np.repeat(counts, counts)
    if hold_out:
        turn[by_class[ends[counts > 0] - 1]] = np.inf
    chosen = np.zeros(len(labels), dtype=bool)
    chosen[shuffled[np.argsort(turn[shuffled], kind="stable")[:size]]] = True
    return chosen
