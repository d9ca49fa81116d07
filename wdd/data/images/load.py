"""From settings to training, validation and test images."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from wdd.data.base import Data, Place
from wdd.data.cache import cache_folder
from wdd.data.images.batches import EvalBatches, TrainBatches
from wdd.data.images.cache import Decoded, load_decoded, require_room_for_pixels
from wdd.data.images.sources import Source
from wdd.data.images.split import Split, stratified
from wdd.data.settings import ImageSettings, steps_per_epoch
from wdd.errors import require


class ImageData(Data):
    """Labelled images. The `fingerprint` covers all of the source's decoded pixels and labels.

    Attributes:
        train: With `val` and `test`, the splits after any subset is taken. `val` may be None.
        classes: The name of each label.
    """

    def __init__(self, settings: ImageSettings, source: Source, whole: Decoded) -> None:
        self.settings, self.classes = settings, whole.classes
        train, test = (
            replace(each, mean=settings.mean, std=settings.std) for each in (whole.train, whole.test)
        )
        is_val = _hold_out(train, settings.val_size)
        self.train = _subset(train, ~is_val, settings.train_size, "train_size")
        self.val = _subset(train, is_val, None, "val_size") if settings.val_size else None
        self.test = _subset(test, np.ones(len(test), dtype=bool), settings.test_size, "test_size")
        self._held_out = {"test": self.test} | ({"val": self.val} if self.val else {})

        self.fingerprint = whole.fingerprint
        self.batches_per_epoch = steps_per_epoch(len(self.train), settings.batch_size)
        self.num_outputs = len(self.classes)
        self.held_out_sizes = {name: len(split) for name, split in self._held_out.items()}
        self.summary = self._summary(source, whole)
        self.facts = {
            "classes": list(self.classes),
            "image_size": list(self.train.images.shape[1:3]),
            "train_examples": len(self.train),
            **{f"{name}_examples": size for name, size in self.held_out_sizes.items()},
        }

    def train_batches(self, seed: int, place: Place) -> TrainBatches:
        return TrainBatches(self.train, self.settings, seed=seed, **place._asdict())

    def held_out_batches(self, place: Place, split: str = "test") -> EvalBatches:
        return EvalBatches(self._held_out[split], self.settings.batch_size, **place._asdict())

    def _summary(self, source: Source, whole: Decoded) -> dict[str, str]:
        height, width = self.train.images.shape[1:3]
        val = f", {len(self.val):,} validation" if self.val else ""
        unused = len(whole.train) + len(whole.test) - len(self.train) - sum(self.held_out_sizes.values())
        files = len({state.path for state in source.states} - set(whole.left_out))
        read = [f"{files:,} file{'s' * (files > 1)} from {source.name}"] if files else []
        left_out = [f"{unused:,} images beyond --data.train_size and --data.test_size"] if unused else []
        if paths := [*source.ignored, *whole.left_out]:
            names = ", ".join(path.removeprefix(source.name + os.sep) for path in paths[:3])
            left_out.append(names + f" and {len(paths) - 3:,} more" * (len(paths) > 3))
        lines = {
            "data": f"{len(self.train):,} training{val} and {len(self.test):,} test images of "
            f"{height}×{width}, {len(self.classes)} classes",
            "read": "; ".join(read + whole.notes),
            "left out": "; ".join(left_out),
        }
        # A file's name may hold control characters, or bytes that no terminal can print.
        return {
            label: "".join(each if each.isprintable() else "?" for each in line)
            for label, line in lines.items()
            if line
        }


def load_images(settings: ImageSettings, facts: Mapping[str, Any] | None = None) -> ImageData:
    """Load `settings.source`, decoding it only if the cache has no current copy.

    Given the `facts` of a run, the classes must be that run's, and the size defaults to its size.
    """
    facts, subject = facts or {}, f"--data.source {settings.source}"
    size = (settings.image_size,) * 2 if settings.image_size else facts.get("image_size")
    with cache_folder(settings.cache_dir) as cache:
        source, whole = load_decoded(settings.source, size and tuple(size), cache)
    require(
        facts.get("classes", whole.classes) == whole.classes, f"{subject} has other classes than the run."
    )
    require_room_for_pixels(whole.train.images.nbytes + whole.test.images.nbytes, subject)
    side = min(whole.train.images.shape[1:3])
    require(
        settings.crop_padding < side,
        f"--data.crop_padding must be below the images' side of {side} pixels, not {settings.crop_padding}: "
        "a crop could miss the image.",
    )
    return ImageData(settings, source, whole)


def _hold_out(train: Split, size: int) -> np.ndarray:
    """Mark the validation images. Every class keeps at least one image to train on."""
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
    return replace(split, images=split.images.index_select(0, index), labels=split.labels[index])


def _require_size(size: int, classes: int | np.integer, available: int, flag: str) -> None:
    require(
        size <= available, f"--data.{flag} is {size:,}, but only {available:,} images are available for it."
    )
    require(size >= classes, f"--data.{flag} is {size:,}, too few to cover the {classes:,} classes.")
