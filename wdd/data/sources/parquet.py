"""Find a Hugging Face data set's Parquet shards, and check that none is missing."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

from wdd.data.sources.source import (
    SPLIT_NAMES,
    TEST_NAMES,
    TRAIN_NAMES,
    RawData,
    Source,
    file_states,
    files_below,
    is_folder,
    visible,
)
from wdd.errors import require

_SPLIT = "|".join(SPLIT_NAMES)
# train.parquet, train-00000-of-00003.parquet, train-00000-of-00003-HASH.parquet, cifar10-train.parquet
_SHARD = re.compile(rf"(?P<prefix>.*?[-_.])??(?P<split>{_SPLIT})(?P<rest>[-_.]\d.*)?\.parquet", re.IGNORECASE)
# train_part2.parquet and test2.parquet, but not a split of its own: train_extra-00000-of-00001.parquet
_LIKE_A_SHARD = re.compile(rf"(.*[-_.])?({_SPLIT})(?!_\w+-\d+-of-)[^a-z].*parquet", re.IGNORECASE)
_FIRST_NUMBER = re.compile(r"[-_.]\d+(?![^-_. ])")
_NUMBER_OF_TOTAL = re.compile(r"(\d+)-of-(\d+)")
_LAST_NUMBER = re.compile(r"(?:^|[-_.])(\d+)$")
_PADDED = re.compile(r"(?<!\d)0\d+$")


def find(folder: Path, entries: list[os.DirEntry[str]]) -> Iterator[Source]:
    shards = _shards_by_split(entries)
    if not shards:
        return
    for entry in entries:
        require(
            _SHARD.fullmatch(entry.name) or not _LIKE_A_SHARD.fullmatch(entry.name),
            f"{entry.path} may or may not be part of a split. Move it away, or number the split's files, "
            "as in train-0.parquet and train-1.parquet.",
        )
    train = [shards[name] for name in TRAIN_NAMES if name in shards]
    tests = [shards[name] for name in TEST_NAMES if name in shards]
    require(train, f"{folder} has Parquet files, but no train-*.parquet.")
    require(tests, f"{folder} has Parquet files, but no test-*.parquet or validation-*.parquet.")
    files = [path for paths in (train[0], *tests) for path in paths]
    yield Source(str(folder), file_states(files), partial(_read, train[0], tests))


def _shards_by_split(entries: list[os.DirEntry[str]]) -> dict[str, list[Path]]:
    shards: dict[str, list[Path]] = defaultdict(list)
    prefixes, whole = {}, {}
    for entry in entries:
        # Spark and Dask write a folder named train.parquet.
        if (split := entry.name.lower().removesuffix(".parquet")) in SPLIT_NAMES and is_folder(entry):
            shards[split] += _shards_in(entry.path)
        elif match := _SHARD.fullmatch(entry.name):
            split = match["split"].lower()
            shards[split].append(Path(entry))
            prefixes[match["prefix"]] = entry.path
            if not _FIRST_NUMBER.match(match["rest"] or ""):
                whole[split] = entry.path
    for split, path in whole.items():
        require(
            len(shards[split]) == 1,
            f"{path} has no shard number, but is not the split's only file. Keep one copy of the split.",
        )
    require(
        len(prefixes) < 2, f"These files seem to be of different data sets: {', '.join(prefixes.values())}."
    )
    return {split: sorted(paths, key=_by_number) for split, paths in shards.items() if paths}


def _shards_in(folder: str) -> list[Path]:
    if not any(entry.name.lower().endswith(".parquet") for entry in visible(folder)):
        return []
    shards = [Path(path) for path in files_below(folder, (".parquet",))]
    for shard in shards:
        require(shard.parent == Path(folder), f"{shard} lies below the other shards. Move it up or away.")
    return shards


def _by_number(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name)


def _read(train: list[Path], tests: list[list[Path]]) -> RawData:
    from wdd.data.sources.parquet_tables import read_tables

    # Most writers count from 0, and some from 1.
    first = 0 if any(_numbers(shards[0])[0] == 0 for shards in (train, *tests)) else 1
    return read_tables(_complete(train, first), (_complete(shards, first) for shards in tests))


def _numbers(shard: Path) -> tuple[int | None, int | None]:
    """The shard's number and the number of shards, where its name gives them."""
    if match := _NUMBER_OF_TOTAL.search(shard.stem):
        return int(match[1]), int(match[2])
    match = _LAST_NUMBER.search(shard.stem)
    return int(match[1]) if match else None, None


def _complete(shards: list[Path], first: int) -> list[Path]:
    """Refuse a split whose file names show a gap, or rows that are there twice."""
    numbers, totals = zip(*map(_numbers, shards), strict=True)
    require(
        len({(number is None, total) for number, total in zip(numbers, totals, strict=True)}) == 1,
        f"{shards[0].parent} mixes different copies of a split, from {shards[0].name} to {shards[-1].name}. "
        "Keep one copy.",
    )
    total = totals[0]
    # A lone train-50000.parquet is not the last of so many.
    if numbers[0] is None or (total is None and len(shards) == 1 and not _PADDED.search(shards[0].stem)):
        return shards
    numbered: dict[int, Path] = {}
    for number, shard in zip(numbers, shards, strict=True):
        require(number not in numbered, f"{shard} repeats the shard {numbered.get(number)}. Remove one.")
        numbered[number] = shard
    gap = next(number for number in count(first) if number not in numbered)
    require(
        gap > max(numbered) and (total is None or len(numbered) >= total),
        f"Shard {gap} is missing beside {shards[0]}. Copy or download it again.",
    )
    return shards
