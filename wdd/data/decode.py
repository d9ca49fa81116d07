"""Turn a source into one block of pixels for each split."""

import hashlib
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from wdd.data.memory import require_disk, require_host_memory
from wdd.data.pixels import Shape, read_pixels, read_shape
from wdd.data.sources.source import RawSplit, Source
from wdd.data.split import Split
from wdd.errors import require

LARGEST_DEFAULT_SIDE = 128
# Pillow releases the GIL only while it unpacks pixels, so threads slow smaller images down.
_THREADED_PIXELS = 96 * 96
_CHUNK = 64


class _Misfit(Exception):
    """An image has another size than the sample's, or colour where the sample had none."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = Shape(*shape)


def decode(source: Source, image_size: int | None, cache: Path) -> tuple[Split, Split, list[str], str]:
    """Return the training and test splits, the class names and the fingerprint."""
    raw = source.read()
    _check_labels(raw.train, raw.test, raw.classes, source.name)
    sample = [read_shape(image) for image in raw.train.sample]
    threaded = statistics.median(shape.height * shape.width for shape in sample) >= _THREADED_PIXELS
    seen = set(sample)
    # A misfit settles the size or the channels for good, so this starts over at most twice.
    while True:
        side = image_size or _default_side(sample, seen)
        height, width = (side, side) if side else sample[0][:2]
        shape = Shape(height, width, max(shape.channels for shape in seen))
        count = len(raw.train.labels) + len(raw.test.labels)
        size = count * height * width * shape.channels
        require_host_memory(size, f"--data.source {source.name} ({count:,} images of {height}×{width})")
        require_disk(size, cache)
        try:
            train, test = (_decode_split(split, shape, side, threaded) for split in (raw.train, raw.test))
        except _Misfit as misfit:
            seen.add(misfit.shape)
        else:
            return train, test, raw.classes, _fingerprint(train, test)


def _check_labels(train: RawSplit, test: RawSplit, classes: list[str], name: str) -> None:
    require(len(train.labels) and len(test.labels), f"--data.source {name} needs training and test images.")
    require(len(classes) >= 2, f"--data.source {name} needs at least 2 classes, but has only {classes}.")
    for label, count in zip(classes, np.bincount(train.labels, minlength=len(classes)), strict=True):
        require(count, f"--data.source {name}: class {label!r} is empty: it has no training image.")


def _default_side(sample: list[Shape], seen: set[Shape]) -> int | None:
    if len({shape[:2] for shape in seen}) == 1:
        return None
    return min(statistics.median_low(min(shape[:2]) for shape in sample), LARGEST_DEFAULT_SIDE)


def _decode_split(raw: RawSplit, shape: Shape, side: int | None, threaded: bool) -> Split:
    block = np.empty((len(raw.labels), *shape), dtype=np.uint8)
    read = partial(read_pixels, side=side)
    images, done = iter(raw.images()), 0
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        while chunk := list(islice(images, _CHUNK)):
            for pixels in pool.map(read, chunk) if threaded else map(read, chunk):
                if pixels.shape[:2] != shape[:2] or pixels.shape[2] > shape.channels:
                    raise _Misfit(pixels.shape)
                block[done] = pixels
                done += 1
    assert done == len(block), "every label has an image"
    return Split(torch.from_numpy(block), torch.from_numpy(raw.labels.astype(np.int64)))


def _fingerprint(*splits: Split) -> str:
    digest = hashlib.sha256()
    for split in splits:
        digest.update(np.array(split.images.shape, dtype="<i8").data)
        digest.update(split.images.numpy().data)
        digest.update(split.labels.numpy().astype("<i8").data)
    return digest.hexdigest()[:16]
