"""Refuse data on which a run would finish with a meaningless score, whatever format it came in."""

import numpy as np

from wdd.data.images.sources.source import RawData
from wdd.data.images.split import Split
from wdd.errors import require

# Images that span fewer of the 256 shades count as blank. 12-bit values in a 16-bit file do.
_FEWEST_SHADES = 16
# Real data sets have a few duplicates, so fewer than this are allowed even if they are most of a class.
_FEWEST_COPIES = 5
_WHY_BLANK = (
    "Usual causes are values of 8 or 12 bits in a 16-bit file, and white drawings on a transparent ground, "
    "which is laid over white. Save the images with 8 bits, the full range and a ground of their own."
)


def check_labels(raw: RawData, subject: str) -> None:
    require(len(raw.train.labels) and len(raw.test.labels), f"{subject} needs training and test images.")
    require(len(raw.classes) >= 2, f"{subject} needs at least 2 classes, but has only {raw.classes}.")
    counts = np.bincount(raw.train.labels, minlength=len(raw.classes))
    for name, count in zip(raw.classes, counts, strict=True):
        require(count, f"{subject}: class {name!r} is empty: it has no training image.")


def check_pixels(train: Split, test: Split, classes: list[str], subject: str) -> list[str]:
    """Refuse blank images, and copies that would make the score meaningless. Return notes on milder cases."""
    blank = sum(
        _count_blank(split, classes, f"{subject}: the decoded {name} images")
        for name, split in (("training", train), ("test", test))
    )
    trained_on, tested_on = (
        np.array([hash(image.tobytes()) for image in split.images.numpy()]) for split in (train, test)
    )
    is_repeated = np.isin(tested_on, trained_on)
    overlap = f"{is_repeated.sum():,} of the {len(test):,} test images are also training images"
    leaked = _class_of_mostly(is_repeated, test, classes, _FEWEST_COPIES)
    where = "" if leaked is None else f" (most of those in the class {leaked!r})"
    require(
        max(is_repeated.mean(), np.isin(trained_on, tested_on).mean()) <= 0.5 and leaked is None,
        f"{subject}: {overlap}{where}, so the test error would be a training error. Give a test split of its "
        "own.",
    )
    pairs = np.unique(np.stack([trained_on, train.labels.numpy()], axis=1), axis=0)
    pictures, labels_of_each = np.unique(pairs[:, 0], return_counts=True)
    copied = _class_of_mostly(
        np.isin(trained_on, pictures[labels_of_each > 1]), train, classes, _FEWEST_COPIES
    )
    require(
        copied is None, f"{subject}: most training images of the class {copied!r} are in another class too."
    )
    notes = [f"blank images: {blank:,}"] if blank else []
    return [*notes, overlap] if is_repeated.any() else notes


def _count_blank(split: Split, classes: list[str], subject: str) -> int:
    """Count the images that are all one shade of grey. Refuse a split or class that is mostly blank."""
    values, labels = split.images.numpy().reshape(len(split), -1), split.labels.numpy()
    darkest, lightest = values.min(axis=1), values.max(axis=1)
    # Each class's typical range, so that a few sound images do not hide that the rest are blank.
    by_class = np.split(np.argsort(labels), np.cumsum(np.bincount(labels))[:-1])
    low = min(np.median(darkest[places]) for places in by_class if len(places))
    high = max(np.median(lightest[places]) for places in by_class if len(places))
    require(
        high - low >= _FEWEST_SHADES,
        f"{subject} are blank: most run only from {low:.0f} to {high:.0f}, of 255.\n{_WHY_BLANK}",
    )
    # In a set of plain colour swatches, a black or a white one is as good as any other.
    if all((image == image[0, 0]).all() for image in split.images.numpy()):
        return 0
    is_blank = darkest == lightest
    name = _class_of_mostly(is_blank, split, classes)
    require(name is None, f"{subject} of the class {name!r} are mostly blank.\n{_WHY_BLANK}")
    return int(is_blank.sum())


def _class_of_mostly(marked: np.ndarray, split: Split, classes: list[str], fewest: int = 1) -> str | None:
    """The first class, if any, in which over half of the images, and at least `fewest`, are marked."""
    counts = np.bincount(split.labels.numpy(), weights=marked)
    found = np.flatnonzero((2 * counts > np.bincount(split.labels.numpy())) & (counts >= fewest))
    return classes[found[0]] if len(found) else None
