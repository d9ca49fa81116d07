"""Work out what `--data.source` names. Finding a source only lists files, and imports no decoder."""

import os
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from wdd.data.cache import user_path
from wdd.data.images.sources import folders, parquet, published
from wdd.data.images.sources.source import Source, visible
from wdd.data.settings import NAMED_SOURCES
from wdd.errors import InputError, require

__all__ = ["Source", "find_source"]

# Deep enough for the Hugging Face cache's snapshots/HASH/plain_text/.
_SEARCH_DEPTH = 3
_SEARCH_FOLDERS = 1000
_FINDERS = (published.find_cifar, published.find_idx, parquet.find, folders.find)


def find_source(name: str, downloads: Path) -> Source:
    """A known name wins over a folder of that name, which is reached as ./NAME."""
    if name in NAMED_SOURCES:
        return Source(name, [], partial(published.read_named, name, downloads))
    try:
        return _find_local(name)
    except OSError as error:
        raise InputError(f"--data.source {name}: cannot read {error.filename}: {error.strerror}.") from error


def _find_local(name: str) -> Source:
    path = Path(os.path.realpath(user_path(name)))
    require(
        path.exists(),
        f"--data.source {name} is neither a folder nor one of {', '.join(NAMED_SOURCES)}.",
    )
    if path.name in published.ARCHIVES:
        return published.from_archive(path)
    require(path.is_dir(), f"--data.source {name} is a file. Give the folder that holds both splits.")
    found = list(_search(path))
    require(
        found,
        f"--data.source {name} holds no data set. It needs one of:\n"
        "  Parquet files named train.parquet and test.parquet, or numbered: train-0.parquet and so on\n"
        "  images in train/CLASS/ and test/CLASS/\n"
        "  torchvision's files for CIFAR-10, CIFAR-100 or (Fashion-)MNIST",
    )
    names = [
        f"--data.source {name} holds several data sets. Give one that is alone in its folder:",
        *(f"{one.name} ({Path(one.states[0].path).name})" for one in found),
    ]
    require(len(found) == 1, "\n  ".join(names))
    return found[0]


def _search(root: Path) -> Iterator[Source]:
    """The data set in `root`, or else those in the folders below it."""
    pending = [(root, 0)]
    # The loop also visits the folders that it appends.
    for folder, depth in islice(pending, _SEARCH_FOLDERS):
        entries = visible(folder)
        found = [source for find in _FINDERS for source in find(folder, entries)]
        yield from found
        # An archive may lie beside other data sets' folders, as in a torchvision root.
        if depth < _SEARCH_DEPTH and all(source.name != str(folder) for source in found):
            below = [entry for entry in entries if entry.is_dir() and os.access(entry, os.R_OK | os.X_OK)]
            pending += [(Path(entry), depth + 1) for entry in below]
