"""Turn a source into one block of pixels for each split."""

import hashlib
import os
import shutil
import statistics
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from rich.filesize import decimal

from wdd.data.images.cache import Decoded, Size, require_room_for_pixels
from wdd.data.images.checks import check_labels, check_pixels
from wdd.data.images.pixels import Shape, read_pixels, read_shape
from wdd.data.images.sources.source import RawSplit, Source
from wdd.data.images.split import Split
from wdd.errors import require

LARGEST_DEFAULT_SIDE = 128
# Pillow releases the GIL only while it unpacks pixels, so threads slow smaller images down.
_THREADED_PIXELS = 96 * 96
_CHUNK = 64


class _Misfit(Exception):
    """An image has another size than the sample's, or colour where the sample had none."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = Shape(*shape)


def decode(source: Source, size: Size | None, cache: Path) -> Decoded:
    """Decode and check all images, at `size` or else at one that suits them."""
    raw, subject = source.read(), f"--data.source {source.name}"
    check_labels(raw, subject)
    sample = [read_shape(image) for image in raw.train.sample]
    threaded = statistics.median(shape.height * shape.width for shape in sample) >= _THREADED_PIXELS
    seen = set(sample)
    # This starts over at most twice: when an image of another size turns up, and when one in colour does.
    while True:
        is_mixed = len({shape[:2] for shape in seen}) > 1
        fit_to = size or (_size_for_mixed(sample) if is_mixed else None)
        height, width = fit_to or sample[0][:2]
        shape = Shape(height, width, max(shape.channels for shape in seen))
        _require_room(len(raw.train.labels) + len(raw.test.labels), shape, subject, cache)
        try:
            train, test = (_decode_split(split, shape, fit_to, threaded) for split in (raw.train, raw.test))
            break
        except _Misfit as misfit:
            seen.add(misfit.shape)
    notes = check_pixels(train, test, raw.classes, subject)
    if is_mixed and not size:
        notes.append(f"mixed sizes, scaled and cropped to {height}×{width} (--data.image_size)")
    return Decoded(train, test, raw.classes, _fingerprint(train, test), notes, list(raw.left_out))


def _size_for_mixed(sample: list[Shape]) -> Size:
    """The size that nearly all of the sample has, or else a square of its median shorter side."""
    [(common, count)] = Counter(shape[:2] for shape in sample).most_common(1)
    if count > len(sample) / 2 and len(sample) - count <= max(1, len(sample) // 10):
        return common
    side = min(statistics.median_low(min(shape[:2]) for shape in sample), LARGEST_DEFAULT_SIDE)
    return side, side


def _require_room(count: int, shape: Shape, subject: str, cache: Path) -> None:
    size = count * shape.height * shape.width * shape.channels
    require_room_for_pixels(size, f"{subject} ({count:,} images of {shape.height}×{shape.width})")
    free = shutil.disk_usage(cache).free
    require(
        size <= free,
        f"The decoded images take {decimal(size)}, but {cache} has {decimal(free)} free.\n"
        "Give another --data.cache_dir, or a smaller --data.image_size.",
    )


def _decode_split(raw: RawSplit, shape: Shape, fit_to: Size | None, threaded: bool) -> Split:
    block = np.empty((len(raw.labels), *shape), dtype=np.uint8)
    read = partial(read_pixels, size=fit_to)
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
