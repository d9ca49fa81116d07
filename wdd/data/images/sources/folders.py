"""Images in train/CLASS/ and test/CLASS/."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from wdd.data.cache import file_states
from wdd.data.images.sources.source import (
    SPLIT_NAMES,
    TEST_NAMES,
    TRAIN_NAMES,
    Encoded,
    RawData,
    RawSplit,
    Source,
    files_below,
    is_folder,
    listed_split,
    plain_name,
    require_same_classes,
    visible,
)
from wdd.errors import require

# A file with such a name is refused if it cannot be decoded. Any other is read only if it holds an image.
_IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl", ".jp2", ".j2k", ".tga"),
)


class _Listing(NamedTuple):
    """A split's folder, the files of each class in it, and the files that lie in no class."""

    folder: str
    by_class: dict[str, list[str]]
    loose: list[str]

    @property
    def files(self) -> list[str]:
        return [path for paths in self.by_class.values() for path in paths]


def find(folder: Path, entries: list[os.DirEntry[str]]) -> Iterator[Source]:
    splits: dict[str, str] = {}
    for entry in entries:
        if (name := entry.name.lower()) in SPLIT_NAMES and is_folder(entry):
            require(name not in splits, f"{splits.get(name)} and {entry.path} are the same split. Keep one.")
            splits[name] = entry.path
    trains, tests = (
        filter(_has_images, (_list(splits[name]) for name in names if name in splits))
        for names in (TRAIN_NAMES, TEST_NAMES)
    )
    train = next(trains, None)
    if train is None:
        return
    # A competition's unlabelled images often lie in one folder, such as test/images/, which is no class.
    labelled = (each for each in tests if len(each.by_class) > 1 or each.by_class.keys() & train.by_class)
    test = next(labelled, None)
    require(test, f"{folder} has training images, but none in test/CLASS/ or val/CLASS/.")
    assert test is not None
    unused = [f"{path}/" for path in splits.values() if path not in (train.folder, test.folder)]
    yield Source(
        str(folder),
        file_states(train.files + test.files),
        partial(_read, train, test),
        ignored=unused + train.loose + test.loose,
    )


def _list(folder: str) -> _Listing:
    listing = _Listing(folder, {}, [])
    for entry in visible(folder):
        if is_folder(entry):
            name = plain_name(entry)
            require(
                name not in listing.by_class, f"{folder} has two folders for the class {name!r}. Keep one."
            )
            listing.by_class[name] = list(files_below(entry.path))
        else:
            listing.loose.append(entry.path)
    return listing


def _has_images(listing: _Listing) -> bool:
    return any(map(_has_image_suffix, listing.files)) or any(map(_is_image, listing.files))


def _has_image_suffix(path: str) -> bool:
    return path.lower().endswith(_IMAGE_SUFFIXES)


def _is_image(path: str) -> bool:
    if _has_image_suffix(path):
        return True
    from wdd.data.images.pixels import holds_image

    return holds_image(path)


def _read(train: _Listing, test: _Listing) -> RawData:
    others = {path for path in train.files + test.files if not _is_image(path)}
    splits = _split(train, others), _split(test, others)
    require_same_classes(train.by_class, test.by_class, (train.folder, test.folder))
    return RawData(*splits, list(train.by_class), left_out=sorted(others))


def _split(listing: _Listing, others: set[str]) -> RawSplit:
    images, labels = [], []
    for label, (name, paths) in enumerate(listing.by_class.items()):
        of_class = [Encoded(path) for path in paths if path not in others]
        require(of_class, f"Class {name!r} is empty: {Path(listing.folder, name)} holds no image.")
        images += of_class
        labels += [label] * len(of_class)
    return listed_split(images, labels)
