"""Read labels and encoded images from Parquet shards."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from wdd.data.images.sources.source import SAMPLE_SIZE, Encoded, RawData, RawSplit, require_same_classes
from wdd.errors import InputError, require

_IMAGE_COLUMNS = ("img", "image")
_LABEL_COLUMNS = ("label", "fine_label", "labels")
_ROWS_AT_ONCE = 64


class _Shard(NamedTuple):
    path: Path
    image_column: str
    labels: list[Any]
    classes: list[str] | None


def read_tables(
    train_paths: list[Path], test_candidates: list[list[Path]], check: Callable[[list[Path]], None]
) -> RawData:
    """The test split is the first candidate with labels. `check` vets a split's file names first."""
    check(train_paths)
    train = [_read_shard(path) for path in train_paths]
    for paths in test_candidates:
        check(paths)
        test = [_read_shard(path) for path in paths]
        # The Hub marks a test split whose labels are withheld with -1.
        if _labels(test) - {-1, None}:
            break
    for shards in (train, test):
        require(_labels(shards), f"{shards[0].path} has no rows.")
    for shard in train + test:
        if None in shard.labels:
            raise InputError(f"{shard.path}, row {shard.labels.index(None)} has no label.")
    classes = _declared_classes(train + test) or _inferred_classes(train, test)
    unused = [str(path) for others in test_candidates if others is not paths for path in others]
    return RawData(_split(train, classes), _split(test, classes), classes, unused)


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # The buffer keeps a large row group from being read whole.
        with (
            path.open("rb") as file,
            pq.ParquetFile(
                file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            ) as table,
        ):
            yield table
    except InputError:
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(
            f"{path} cannot be read as Parquet: {str(error).strip()}\n"
            "Copy or download it again (in a Git clone: git lfs pull)."
        ) from error


def _read_shard(path: Path) -> _Shard:
    with _opened(path) as table:
        schema = table.schema_arrow
        features = _features(schema)
        image = _column(path, schema.names, features, _IMAGE_COLUMNS, "Image")
        label = _column(path, schema.names, features, _LABEL_COLUMNS, "ClassLabel")
        labels = table.read([label]).column(0).to_pylist()
        if len(labels) != table.metadata.num_rows:
            raise ValueError(f"it has {len(labels):,} labels for {table.metadata.num_rows:,} rows")
    for row, value in enumerate(labels):
        if not isinstance(value, int | str | None):
            raise InputError(f"{path}, row {row}: a label must be an integer or a name, not {value!r:.40}.")
    labels = [None if isinstance(value, str) and not value.strip() else value for value in labels]
    return _Shard(path, image, labels, features.get(label, {}).get("names"))


def _features(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """What Hugging Face's metadata says of each column."""
    match json.loads((schema.metadata or {}).get(b"huggingface", "{}")):
        case {"info": {"features": dict(features)}}:
            return {column: about for column, about in features.items() if isinstance(about, dict)}
    return {}


def _column(
    path: Path, columns: list[str], features: dict[str, Any], usual: tuple[str, ...], kind: str
) -> str:
    """The column with a usual name, or else the only one that the metadata declares to be of this kind."""
    named = [column for name in usual for column in columns if column.lower() == name]
    declared = [column for column in columns if features.get(column, {}).get("_type") == kind]
    require(
        named or len(declared) == 1,
        f"{path} needs a column named {' or '.join(usual)}, but has {', '.join(columns)}.",
    )
    return (named or declared)[0]


def _labels(shards: list[_Shard]) -> set[Any]:
    return {label for shard in shards for label in shard.labels}


def _declared_classes(shards: list[_Shard]) -> list[str] | None:
    declared = [(shard.path, shard.classes) for shard in shards if shard.classes]
    if not declared:
        return None
    first, classes = declared[0]
    for path, others in declared[1:]:
        require_same_classes(classes, others, (first, path))
        require(others == classes, f"The classes in {first} and {path} differ in order.")
    return classes


def _inferred_classes(train: list[_Shard], test: list[_Shard]) -> list[str]:
    labels = _labels(train)
    require_same_classes(labels, _labels(test), (train[0].path, test[0].path))
    if any(isinstance(label, str) for label in labels):
        return sorted(map(str, labels))
    return [str(number) for number in range(len(labels))]


def _split(shards: list[_Shard], classes: list[str]) -> RawSplit:
    numbers: dict[int | str, int] = {name: number for number, name in enumerate(classes)}
    numbers.update({number: number for number in range(len(classes))})
    last = len(classes) - 1
    for shard in shards:
        for row, label in enumerate(shard.labels):
            if label not in numbers:
                cause = (
                    "is not among the class names in the metadata"
                    if isinstance(label, str)
                    else f"is out of range. With {len(classes)} classes, labels run from 0 to {last}"
                )
                raise InputError(f"{shard.path}, row {row}: label {label!r} {cause}.")
    labels = np.array([numbers[label] for shard in shards for label in shard.labels])
    # The first rows, which do not depend on how the split is cut into shards.
    return RawSplit(labels, lambda: _images(shards), list(islice(_images(shards), SAMPLE_SIZE)))


def _images(shards: list[_Shard]) -> Iterator[Encoded]:
    for shard in shards:
        with _opened(shard.path) as table:
            batches = table.iter_batches(_ROWS_AT_ONCE, columns=[shard.image_column], use_threads=False)
            cells = chain.from_iterable(batch.column(0).to_pylist() for batch in batches)
            for row, cell in zip(range(len(shard.labels)), cells, strict=True):
                name = f"The image in {shard.path}, row {row}"
                content = cell.get("bytes") if isinstance(cell, dict) else cell
                require(
                    isinstance(content, bytes), f"{name} is missing: the column must hold image files' bytes."
                )
                yield Encoded(name, content)
