"""Refuse data on which a run would finish with a meaningless score, whatever format it came in."""

import numpy as np

from wdd.data.images.sources.source import RawData
from wdd.data.images.split import Split
from wdd.errors import require

# Of 256. Values of up to 12 bits, saved in a 16-bit file, span no more than this.
_FEWEST_SHADES = 16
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
    """Refuse blank images, and a test split that repeats the training split. Return notes on milder cases."""
    blank = sum(
        _count_blank(split, classes, f"{subject}: the decoded {name} images")
        for name, split in (("training", train), ("test", test))
    )
    trained_on = {hash(image.tobytes()) for image in train.images.numpy()}
    repeated = sum(hash(image.tobytes()) in trained_on for image in test.images.numpy())
    overlap = f"{repeated:,} of the {len(test):,} test images are also training images"
    require(
        repeated <= len(test) / 2,
        f"{subject}: {overlap}, so the test error would be a training error. Give a test split of its own.",
    )
    return [f"blank images: {blank:,}"] * (blank > 0) + [overlap] * (repeated > 0)


def _count_blank(split: Split, classes: list[str], subject: str) -> int:
    """A blank image is all of one shade of grey. No class may consist mostly of them."""
    values, labels = split.images.numpy().reshape(len(split), -1), split.labels.numpy()
    darkest, lightest = values.min(axis=1), values.max(axis=1)
    low, high = int(darkest.min()), int(lightest.max())
    require(
        high - low >= _FEWEST_SHADES,
        f"{subject} are blank: their values run only from {low} to {high}, of 255.\n{_WHY_BLANK}",
    )
    # In a set of plain colour swatches, a black or a white one is as good as any other.
    if all((image == image[0, 0]).all() for image in split.images.numpy()):
        return 0
    is_blank = darkest == lightest
    is_mostly_blank = 2 * np.bincount(labels, weights=is_blank) > np.bincount(labels)
    require(
        not is_mostly_blank.any(),
        f"{subject} of the class {classes[is_mostly_blank.argmax()]!r} are mostly blank.\n{_WHY_BLANK}",
    )
    return int(is_blank.sum())
