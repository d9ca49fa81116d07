"""Images in train/CLASS/ and test/CLASS/."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from wdd.data.sources.source import (
    SPLIT_NAMES,
    TEST_NAMES,
    TRAIN_NAMES,
    Encoded,
    RawData,
    RawSplit,
    Source,
    file_states,
    files_below,
    is_folder,
    listed_split,
    plain_name,
    require_same_classes,
    visible,
)
from wdd.errors import require

_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
    # These are not decoded. They are listed so that they are refused, not passed over as stray files.
    *(".heic", ".heif", ".jxl", ".jp2", ".j2k", ".tga"),
)

ByClass = dict[str, list[str]]


def find(folder: Path, entries: list[os.DirEntry[str]]) -> Iterator[Source]:
    subfolders = {
        entry.name.lower(): entry.path
        for entry in entries
        if entry.name.lower() in SPLIT_NAMES and is_folder(entry)
    }
    train_folder, train = _first_labelled(subfolders, TRAIN_NAMES)
    if not train:
        return
    test_folder, test = _first_labelled(subfolders, TEST_NAMES)
    require(test, f"{folder} has training images, but none in test/CLASS/ or val/CLASS/.")
    for place, by_class in ((train_folder, train), (test_folder, test)):
        for name, paths in by_class.items():
            require(paths, f"Class {name!r} is empty: {Path(place, name)} holds no image.")
    require_same_classes(train, test, (train_folder, test_folder))
    paths = [path for by_class in (train, test) for paths in by_class.values() for path in paths]
    yield Source(str(folder), file_states(paths), partial(_read, train, test))


def _first_labelled(subfolders: dict[str, str], names: tuple[str, ...]) -> tuple[str, ByClass]:
    """A test folder with no classes in it, as competitions have, gives way to the validation folder."""
    for folder in (subfolders[name] for name in names if name in subfolders):
        by_class = _list_classes(folder)
        if any(by_class.values()):
            return folder, by_class
    return "", {}


def _list_classes(folder: str) -> ByClass:
    by_class: ByClass = {}
    for entry in filter(is_folder, visible(folder)):
        name = plain_name(entry)
        require(name not in by_class, f"{folder} has two folders for the class {name!r}. Keep one.")
        by_class[name] = list(files_below(entry.path, _SUFFIXES))
    return by_class


def _read(train: ByClass, test: ByClass) -> RawData:
    return RawData(_split(train), _split(test), list(train))


def _split(by_class: ByClass) -> RawSplit:
    images = [Encoded(path) for paths in by_class.values() for path in paths]
    return listed_split(images, [label for label, paths in enumerate(by_class.values()) for _ in paths])
