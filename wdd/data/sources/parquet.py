"""Find a Hugging Face data set's Parquet shards, and check that none is missing."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

from wdd.data.sources.source import TEST_NAMES, TRAIN_NAMES, RawData, Source, file_states, visible
from wdd.errors import require

_SPLITS = (*TRAIN_NAMES, *TEST_NAMES)
_SPLIT = "|".join(_SPLITS)
# train.parquet, train-00000-of-00003.parquet, train-00000-of-00003-HASH.parquet, cifar10-train.parquet
_SHARD = re.compile(rf"(?P<prefix>.*?[-_.])??(?P<split>{_SPLIT})([-_.]\d.*)?\.parquet", re.IGNORECASE)
_NUMBER_OF_TOTAL = re.compile(r"(\d+)-of-(\d+)")
_LAST_NUMBER = re.compile(r"(?:^|[-_.])(\d+)$")
_PADDED = re.compile(r"(?<!\d)0\d+$")


def find(folder: Path, entries: list[os.DirEntry[str]]) -> Iterator[Source]:
    shards = _shards_by_split(entries)
    if not shards:
        return
    train = [shards[name] for name in TRAIN_NAMES if name in shards]
    tests = [shards[name] for name in TEST_NAMES if name in shards]
    require(train, f"{folder} has Parquet files, but no train-*.parquet.")
    require(tests, f"{folder} has Parquet files, but no test-*.parquet or validation-*.parquet.")
    files = [path for paths in (train[0], *tests) for path in paths]
    yield Source(str(folder), file_states(files), partial(_read, train[0], tests))


def _shards_by_split(entries: list[os.DirEntry[str]]) -> dict[str, list[Path]]:
    shards: dict[str, list[Path]] = defaultdict(list)
    prefixes = {}
    for entry in entries:
        if entry.name.lower() in _SPLITS and entry.is_dir():
            inside = [Path(file) for file in visible(entry) if file.name.lower().endswith(".parquet")]
            shards[entry.name.lower()] += inside
        elif match := _SHARD.fullmatch(entry.name):
            shards[match["split"].lower()].append(Path(entry))
            prefixes[match["prefix"]] = entry.path
    require(
        len(prefixes) < 2, f"These files seem to be of different data sets: {', '.join(prefixes.values())}."
    )
    return {split: sorted(paths, key=_by_number) for split, paths in shards.items() if paths}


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
