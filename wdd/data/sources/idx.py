"""The four IDX files of MNIST and its relatives, gzipped or not."""

import gzip
import os
import re
import struct
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from wdd.data.sources.cifar import published
from wdd.data.sources.source import RawData, RawSplit, Source, array_split, file_states, require_same_classes
from wdd.errors import InputError, require

_FILE = re.compile(r"((?:train|t10k)-(?:images|labels))[-.]idx[13]-ubyte(\.gz)?")
_PARTS = ("train-images", "train-labels", "t10k-images", "t10k-labels")
_UNSIGNED_BYTES = 0x800


def find(folder: Path, entries: list[os.DirEntry[str]]) -> Iterator[Source]:
    # In reverse, so that an unpacked file wins over its .gz, as in torchvision.
    files = {
        match[1]: Path(entry)
        for entry in reversed(entries)
        if (match := _FILE.fullmatch(entry.name)) and not entry.is_dir()
    }
    if files:
        for part in _PARTS:
            require(part in files, f"{folder} is missing the file {part}-idx*-ubyte.")
        paths = [files[part] for part in _PARTS]
        yield Source(str(folder), file_states(paths), partial(read, paths))


def read(paths: list[Path]) -> RawData:
    """`paths` are the training images and labels, then the test images and labels."""
    train, test = _split(*paths[:2]), _split(*paths[2:])
    require_same_classes(train.labels.tolist(), test.labels.tolist(), (paths[1], paths[3]))
    classes = [str(number) for number in range(train.labels.max(initial=0) + 1)]
    # The files hold no names.
    if len(classes) == 10 and any("fashion" in part.lower() for part in paths[0].parts[-3:]):
        classes = list(published("FashionMNIST").classes)
    return RawData(train, test, classes)


def _split(image_file: Path, label_file: Path) -> RawSplit:
    images, labels = _array(image_file, dimensions=3), _array(label_file, dimensions=1)
    require(
        len(images) == len(labels),
        f"{image_file} has {len(images):,} images, but {label_file.name} has {len(labels):,} labels.",
    )
    return array_split(images, labels)


def _array(path: Path, dimensions: int) -> np.ndarray:
    header = struct.Struct(f">{1 + dimensions}I")
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = header.unpack_from(content)
        require(magic == _UNSIGNED_BYTES + dimensions, "its header is not that of an IDX file of bytes")
        return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is corrupt or unreadable: {error}.") from error
