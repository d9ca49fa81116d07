"""What every kind of source gives, and the file listing that they share."""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wdd.data.cache import FileState
from wdd.errors import InputError, require

TRAIN_NAMES = ("train", "training")
# In order of preference.
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
SPLIT_NAMES = (*TRAIN_NAMES, *TEST_NAMES)
SAMPLE_SIZE = 64

_SYSTEM_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir"}


class Encoded(NamedTuple):
    """An image file's bytes, or ready pixels, or None where `name` is the path to read."""

    name: str
    content: bytes | np.ndarray | None = None


class RawSplit(NamedTuple):
    """`images()` goes through the images in the labels' order. `sample` has a few, to choose a size by."""

    labels: np.ndarray
    images: Callable[[], Iterable[Encoded]]
    sample: Sequence[Encoded]


class RawData(NamedTuple):
    """`left_out` has the paths that turned out, on reading, to be no part of the data."""

    train: RawSplit
    test: RawSplit
    classes: list[str]
    left_out: Sequence[str] = ()


class Source(NamedTuple):
    """A source that is found but unread.

    Attributes:
        states: The size and times of every file that `read` depends on.
        ignored: The paths beside them that a user might expect to be read, and that are not.
    """

    name: str
    states: list[FileState]
    read: Callable[[], RawData]
    ignored: Sequence[str] = ()


def plain_name(entry: os.DirEntry[str]) -> str:
    """The name in one spelling: macOS stores é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", entry.name)


def visible(folder: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    """A folder's entries without the hidden ones, in the same order on every machine."""
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if entry.name[0] != "." and entry.name not in _SYSTEM_FOLDERS]
    return sorted(kept, key=plain_name)


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Refuse a broken link, which may stand for a folder of data on a disk that is not mounted."""
    if entry.is_symlink():
        require(Path(entry).exists(), f"{entry.path} is a broken link. Mend it or remove it.")
    return entry.is_dir()


def files_below(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(folder)
    require(real not in above, f"{folder} is a link to a folder that contains it.")
    for entry in visible(folder):
        if is_folder(entry):
            yield from files_below(entry.path, (*above, real))
        else:
            yield entry.path


def listed_split(images: Sequence[Encoded], labels: Sequence[int] | np.ndarray) -> RawSplit:
    sample = images[:: len(images) // SAMPLE_SIZE + 1]
    return RawSplit(np.asarray(labels, dtype=np.int64), lambda: images, sample)


def array_split(images: np.ndarray, labels: Sequence[int] | np.ndarray) -> RawSplit:
    return listed_split([Encoded(f"Image {place}", pixels) for place, pixels in enumerate(images)], labels)


def require_same_classes(
    first: Iterable[object], second: Iterable[object], places: tuple[object, object]
) -> None:
    one, other = set(first), set(second)
    differences = [
        f"only in {place}: {', '.join(sorted(map(repr, only))[:5])}{', ...' * (len(only) > 5)}"
        for place, only in zip(places, (one - other, other - one), strict=True)
        if only
    ]
    if differences:
        raise InputError("\n  ".join(["The classes in --data.source differ:", *differences]))
