"""From settings to training, validation and test images."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import platformdirs
import torch

from wdd.data.cache import load_decoded
from wdd.data.memory import require_host_memory
from wdd.data.settings import DataSettings
from wdd.data.split import Split, stratified
from wdd.errors import require


@dataclass(frozen=True, eq=False)
class ImageData:
    """A data set. `fingerprint` covers all of the source's decoded pixels and labels, before any subset."""

    train: Split
    val: Split | None
    test: Split
    classes: list[str]
    fingerprint: str


def load_data(settings: DataSettings) -> ImageData:
    """Load `settings.source`, decoding it only if the cache has no current copy."""
    cache_dir = settings.cache_dir or os.environ.get("WDD_CACHE_DIR") or platformdirs.user_cache_dir("wdd")
    cache_dir = os.path.expanduser(cache_dir)  # noqa: PTH111 (Path's raises on ~unknown)
    whole = load_decoded(settings.source, settings.image_size, Path(cache_dir))
    require_host_memory(
        whole.train.images.nbytes + whole.test.images.nbytes, f"--data.source {settings.source}"
    )
    side = min(whole.train.images.shape[1:3])
    require(
        settings.crop_padding < side,
        f"--data.crop_padding must be below the images' side of {side} pixels, not {settings.crop_padding}: "
        "a crop could miss the image.",
    )
    held_out = _hold_out(whole.train, settings.val_size)
    return ImageData(
        train=_subset(whole.train, ~held_out, settings.train_size, "train_size"),
        val=_subset(whole.train, held_out, None, "val_size") if settings.val_size else None,
        test=_subset(whole.test, np.ones(len(whole.test), dtype=bool), settings.test_size, "test_size"),
        classes=whole.classes,
        fingerprint=whole.fingerprint,
    )


def _hold_out(train: Split, size: int) -> np.ndarray:
    if size == 0:
        return np.zeros(len(train), dtype=bool)
    labels = train.labels.numpy()
    counts = np.bincount(labels)
    _require_size(size, np.count_nonzero(counts > 1), len(labels) - len(counts), "val_size")
    return stratified(labels, size, hold_out=True)


def _subset(split: Split, allowed: np.ndarray, size: int | None, flag: str) -> Split:
    places = np.flatnonzero(allowed)
    if size is not None:
        labels = split.labels.numpy()[places]
        _require_size(size, np.count_nonzero(np.bincount(labels)), len(places), flag)
        places = places[stratified(labels, size)]
    if len(places) == len(split):
        return split
    index = torch.from_numpy(places)
    return Split(split.images.index_select(0, index), split.labels[index])


def _require_size(size: int, classes: int | np.integer, available: int, flag: str) -> None:
    require(
        size <= available, f"--data.{flag} is {size:,}, but only {available:,} images are available for it."
    )
    require(size >= classes, f"--data.{flag} is {size:,}, too few to cover the {classes:,} classes.")
