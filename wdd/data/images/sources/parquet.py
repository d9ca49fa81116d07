"""Find a data set's Parquet shards, and check that none is missing or there twice."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from wdd.data.cache import file_states
from wdd.data.images.sources.source import (
    SPLIT_NAMES,
    TEST_NAMES,
    TRAIN_NAMES,
    RawData,
    Source,
    files_below,
    is_folder,
    visible,
)
from wdd.errors import InputError, require

_SPLIT = "|".join(SPLIT_NAMES)
# train.parquet, train-00000-of-00003-HASH.parquet, pets_train_1.parquet
_SHARD = re.compile(rf"(?P<prefix>.*?[-_.])??(?P<split>{_SPLIT})([-_.]\d.*)?\.parquet", re.IGNORECASE)
# train_part2.parquet and test2.parquet, but not another of Hugging Face's splits: train_extra-00000-of-00001
_LIKE_A_SHARD = re.compile(rf"(.*[-_.])?({_SPLIT})(?!_\w+-\d+-of-)[^a-z].*parquet", re.IGNORECASE)
# A shard's number: 2 in train-00002-of-00003, in Spark's part-00002-UUID, and in train_2.
_NUMBER = re.compile(r"\d+(?=-of-\d)|(?<=^part-)\d+(?=-)|(?<![^-_.])\d+$")
_TOTAL = re.compile(r"\d-of-(\d+)")


def find(folder: Path, entries: list[os.DirEntry[str]]) -> Iterator[Source]:
    shards: dict[str, list[Path]] = defaultdict(list)
    by_prefix, ignored = {}, []
    for entry in entries:
        # Spark and Dask write a folder named train.parquet.
        if (split := entry.name.lower().removesuffix(".parquet")) in SPLIT_NAMES and is_folder(entry):
            if any(map(_is_parquet, visible(entry))):
                shards[split] += map(Path, filter(_is_parquet, files_below(entry.path)))
        elif match := _SHARD.fullmatch(entry.name):
            shards[match["split"].lower()].append(Path(entry))
            by_prefix[match["prefix"]] = entry.path
        elif _is_parquet(entry):
            ignored.append(entry.path)
    if not shards:
        return
    require(
        len(by_prefix) < 2, f"These files seem to be of different data sets: {', '.join(by_prefix.values())}."
    )
    for path in ignored:
        require(
            not _LIKE_A_SHARD.fullmatch(Path(path).name),
            f"{path} may or may not be part of a split. Move it away, or number the split's files, as in "
            "train-0.parquet and train-1.parquet.",
        )
    trains, tests = (
        [sorted(shards[name], key=_by_number) for name in names if name in shards]
        for names in (TRAIN_NAMES, TEST_NAMES)
    )
    require(trains, f"{folder} has Parquet files, but no train-*.parquet.")
    require(tests, f"{folder} has Parquet files, but no test-*.parquet or validation-*.parquet.")
    states = file_states(path for paths in (trains[0], *tests) for path in paths)
    ignored += [str(path) for paths in trains[1:] for path in paths]
    yield Source(str(folder), states, partial(_read, trains[0], tests), ignored)


def _is_parquet(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(".parquet")


def _by_number(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def _read(train: list[Path], tests: list[list[Path]]) -> RawData:
    from wdd.data.images.sources.parquet_tables import read_tables

    # Most writers count from 0, and some from 1.
    first = 0 if any(_number(shards[0]) == 0 for shards in (train, *tests)) else 1
    return read_tables(train, tests, partial(_require_complete, first=first))


def _number(shard: Path) -> int | None:
    match = _NUMBER.search(shard.stem)
    return int(match[0]) if match else None


def _require_complete(shards: list[Path], first: int) -> None:
    """Refuse a split whose file names show a gap, or rows that may be there twice."""
    # The shards of one series agree in their folder, their total and all that precedes their number.
    series = {
        (shard.parent, *_TOTAL.findall(shard.stem), _series_name(shard)): str(shard) for shard in shards
    }
    require(
        len(series) == 1,
        f"These files are not shards of one series: {', '.join(list(series.values())[:3])}. Keep one copy of "
        "the split, numbered as train-0.parquet and train-1.parquet are.",
    )
    total = _TOTAL.search(shards[0].stem)
    # The number in a lone train_50000.parquet counts images. That in train/0002.parquet counts shards.
    is_whole = len(shards) == 1 and not total and not re.search(r"(?<!\d)0\d", shards[0].stem)
    if is_whole or _number(shards[0]) is None:
        return
    numbers = [_number(shard) for shard in shards]
    for place in range(max(len(shards), int(total[1]) if total else 0)):
        if 0 < place < len(shards) and numbers[place] == numbers[place - 1]:
            raise InputError(f"{shards[place]} repeats the shard {shards[place - 1]}. Remove one.")
        require(
            numbers[place : place + 1] == [first + place],
            f"Shard {first + place} is missing beside {shards[0]}. Copy or download it again, or number the "
            "files with no gap.",
        )


def _series_name(shard: Path) -> str | None:
    if match := _NUMBER.search(shard.stem):
        return shard.stem[: match.start()]
    # Files with no numbers make up a split only in a folder that is named for it.
    return None if shard.parent.name.lower().removesuffix(".parquet") in SPLIT_NAMES else shard.name
