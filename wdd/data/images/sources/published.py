"""Published data sets: torchvision's files for CIFAR and the MNIST family, and scikit-learn's digits."""

import gzip
import os
import re
import struct
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from wdd.data.cache import checksum_of, download, file_states
from wdd.data.images.sources.source import RawData, RawSplit, Source, array_split, require_same_classes
from wdd.data.images.split import stratified
from wdd.errors import InputError, require

# torchvision knows these names too, but it is slow to import, and finding a source must be quick.
_CIFAR_FILES = {
    "CIFAR10": ("batches.meta", "test_batch", *(f"data_batch_{number}" for number in range(1, 6))),
    "CIFAR100": ("meta", "test", "train"),
}
_CIFAR_FOLDERS = {"CIFAR10": "cifar-10-batches-py", "CIFAR100": "cifar-100-python"}
ARCHIVES = {"cifar-10-python.tar.gz": "CIFAR10", "cifar-100-python.tar.gz": "CIFAR100"}

_IDX_FILE = re.compile(r"((?:train|t10k)-(?:images|labels))[-.]idx[13]-ubyte(\.gz)?")
_IDX_PARTS = ("train-images", "train-labels", "t10k-images", "t10k-labels")
_IDX_OF_BYTES = 0x800

_DIGITS_TEST_SIZE = 360
_DIGITS_WHITE = 16
_WITHOUT_NETWORK = (
    "To use a local copy, give --data.source FOLDER, where FOLDER is a torchvision root, or holds Hugging "
    "Face Parquet files or the downloaded files.\n--data.source digits needs no network."
)


def read_named(name: str, downloads: Path) -> RawData:
    if name == "digits":
        return _read_digits()
    fetch = partial(download, folder=downloads / name, advice=_WITHOUT_NETWORK)
    if name == "fashion_mnist":
        fashion = _torchvision("FashionMNIST")
        return _read_idx([fetch(fashion.mirrors[0] + file, md5) for file, md5 in fashion.resources])
    cifar = _torchvision(name.upper())
    return _read_archive(fetch(cifar.url, cifar.tgz_md5))


def find_cifar(folder: Path, entries: list[os.DirEntry[str]]) -> Iterator[Source]:
    files = {entry.name for entry in entries if entry.is_file()}
    for dataset, names in _CIFAR_FILES.items():
        if len(files.intersection(names)) >= 2:
            states = file_states(folder / name for name in names)
            yield Source(str(folder), states, partial(_read_cifar, dataset, folder))
    for archive, dataset in ARCHIVES.items():
        if archive in files and not (folder / _CIFAR_FOLDERS[dataset]).is_dir():
            yield from_archive(folder / archive)


def from_archive(path: Path) -> Source:
    return Source(str(path), file_states([path]), partial(_read_archive, path))


def find_idx(folder: Path, entries: list[os.DirEntry[str]]) -> Iterator[Source]:
    # In reverse, so that an unpacked file wins over its .gz, as in torchvision.
    files = {
        match[1]: Path(entry)
        for entry in reversed(entries)
        if (match := _IDX_FILE.fullmatch(entry.name)) and not entry.is_dir()
    }
    if files:
        for part in _IDX_PARTS:
            require(part in files, f"{folder} is missing the file {part}-idx*-ubyte.")
        paths = [files[part] for part in _IDX_PARTS]
        yield Source(str(folder), file_states(paths), partial(_read_idx, paths))


def _torchvision(dataset: str) -> Any:
    from torchvision import datasets

    return getattr(datasets, dataset)


def _read_digits() -> RawData:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * (255 / _DIGITS_WHITE)).astype(np.uint8)
    is_test = stratified(digits.target, _DIGITS_TEST_SIZE)
    train, test = (array_split(images[part], digits.target[part]) for part in (~is_test, is_test))
    return RawData(train, test, [str(name) for name in digits.target_names])


def _read_archive(path: Path) -> RawData:
    from torchvision.datasets.utils import extract_archive

    dataset = ARCHIVES[path.name]
    _require_published(path, _torchvision(dataset).tgz_md5)
    with TemporaryDirectory() as unpacked:
        extract_archive(path, unpacked)
        return _read_cifar(dataset, Path(unpacked, _CIFAR_FOLDERS[dataset]))


def _read_cifar(dataset: str, folder: Path) -> RawData:
    cifar = _torchvision(dataset)
    # torchvision checks these too, but does not say which file is wrong.
    for name, md5 in (*cifar.train_list, *cifar.test_list, (cifar.meta["filename"], cifar.meta["md5"])):
        _require_published(folder / name, md5)
    in_any_folder = type(dataset, (cifar,), {"base_folder": ""})
    train, test = (in_any_folder(folder, train=is_train) for is_train in (True, False))
    return RawData(
        array_split(train.data, train.targets), array_split(test.data, test.targets), train.classes
    )


def _require_published(path: Path, md5: str) -> None:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    require(
        checksum_of(content, "md5") == md5,
        f"{path} does not have the published checksum, and is not loaded: a pickle can run code.\n"
        "Download it again. For images of your own, use Parquet files or train/CLASS/ folders.",
    )


def _read_idx(paths: list[Path]) -> RawData:
    """`paths` are in the order of `_IDX_PARTS`."""
    train, test = _idx_split(*paths[:2]), _idx_split(*paths[2:])
    require_same_classes(train.labels.tolist(), test.labels.tolist(), (paths[1], paths[3]))
    classes = [str(number) for number in range(train.labels.max(initial=0) + 1)]
    # The files hold no names.
    if len(classes) == 10 and any("fashion" in part.lower() for part in paths[0].parts[-3:]):
        classes = list(_torchvision("FashionMNIST").classes)
    return RawData(train, test, classes)


def _idx_split(image_file: Path, label_file: Path) -> RawSplit:
    images, labels = _idx_array(image_file, dimensions=3), _idx_array(label_file, dimensions=1)
    require(
        len(images) == len(labels),
        f"{image_file} has {len(images):,} images, but {label_file.name} has {len(labels):,} labels.",
    )
    return array_split(images, labels)


def _idx_array(path: Path, dimensions: int) -> np.ndarray:
    """torchvision's reader takes no gzipped file, and a user's folder may be read-only."""
    header = struct.Struct(f">{1 + dimensions}I")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = header.unpack_from(content)
        require(magic == _IDX_OF_BYTES + dimensions, "its header is not that of an IDX file of bytes")
        return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is corrupt or unreadable: {error}.") from error
