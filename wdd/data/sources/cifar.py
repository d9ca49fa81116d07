"""CIFAR's own files. They are pickles, so only bytes with the published checksum are ever loaded."""

import hashlib
import io
import os
import pickle
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wdd.data.sources.source import RawData, RawSplit, Source, array_split, file_states
from wdd.errors import InputError, require

# By torchvision's class, which has the checksums but is slow to import.
_FILES = {
    "CIFAR10": ("batches.meta", "test_batch", *(f"data_batch_{number}" for number in range(1, 6))),
    "CIFAR100": ("meta", "test", "train"),
}
_FOLDERS = {"CIFAR10": "cifar-10-batches-py", "CIFAR100": "cifar-100-python"}
ARCHIVES = {"cifar-10-python.tar.gz": "CIFAR10", "cifar-100-python.tar.gz": "CIFAR100"}


def find(folder: Path, entries: list[os.DirEntry[str]]) -> Iterator[Source]:
    files = {entry.name for entry in entries if entry.is_file()}
    for dataset, names in _FILES.items():
        if len(files.intersection(names)) >= 2:
            yield Source(
                str(folder),
                file_states(folder / name for name in names),
                partial(_read_folder, dataset, folder),
            )
    for archive, dataset in ARCHIVES.items():
        if archive in files and not (folder / _FOLDERS[dataset]).is_dir():
            yield from_archive(folder / archive)


def from_archive(path: Path) -> Source:
    return Source(str(path), file_states([path]), partial(_read_archive, ARCHIVES[path.name], path))


def published(dataset: str) -> Any:
    """torchvision's class for a data set, for its addresses, checksums and class names."""
    from torchvision import datasets

    return getattr(datasets, dataset)


def _read_folder(dataset: str, folder: Path) -> RawData:
    return _read(dataset, lambda name, md5: _verified(folder / name, md5))


def _read_archive(dataset: str, path: Path) -> RawData:
    with tarfile.open(fileobj=io.BytesIO(_verified(path, published(dataset).tgz_md5))) as archive:
        files = {
            Path(member.name).name: file.read() for member in archive if (file := archive.extractfile(member))
        }
    return _read(dataset, lambda name, _: files.pop(name))


def _verified(path: Path, md5: str) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    require(
        hashlib.md5(content, usedforsecurity=False).hexdigest() == md5,
        f"{path} does not have the published checksum, and is not loaded: a pickle can run code.\n"
        "Download it again. For images of your own, use Parquet files or train/CLASS/ folders.",
    )
    return content


def _read(dataset: str, verified: Callable[[str, str], bytes]) -> RawData:
    about = published(dataset)

    def unpickle(name: str, md5: str) -> dict[str, Any]:
        return pickle.loads(verified(name, md5), encoding="latin1")

    def split(files: list[list[str]]) -> RawSplit:
        parts = [unpickle(*file) for file in files]
        images = np.concatenate([part["data"] for part in parts]).reshape(-1, 3, 32, 32)
        labels = np.concatenate([part.get("labels") or part["fine_labels"] for part in parts])
        return array_split(images.transpose(0, 2, 3, 1), labels)

    classes = unpickle(about.meta["filename"], about.meta["md5"])[about.meta["key"]]
    return RawData(split(about.train_list), split(about.test_list), classes)
