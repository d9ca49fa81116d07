"""Find a Hugging Face data set's Parquet shards, and check that none is missing."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

from wdd.data.sources.source import TEST_NAMES, TRAIN_NAMES, RawData, Source, file_states, visible
from wdd.errors import InputError, require

_SPLITS = (*TRAIN_NAMES, *TEST_NAMES)
_SPLIT = "|".join(_SPLITS)
# train.parquet, train-00000-of-00003.parquet, train-00000-of-00003-HASH.parquet, cifar10-train.parquet
_SHARD = re.compile(rf"(?P<prefix>.*?[-_.])??(?P<split>{_SPLIT})([-_.]\d.*)?\.parquet", re.IGNORECASE)
_NUMBERED = re.compile(r"(\d+)-of-(\d+)")
_LAST_NUMBER = re.compile(r"(?:^|[-_.])(\d+)$")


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
    shards = defaultdict(list)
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


def require_complete(shards: list[Path]) -> None:
    """Refuse a split whose file names show a gap, or a shard that is there twice."""
    if len(shards) == 1 and not _NUMBERED.search(shards[0].name):
        return
    numbered: dict[int, Path] = {}
    totals = set()
    for shard in shards:
        match = _NUMBERED.search(shard.name) or _LAST_NUMBER.search(shard.stem)
        number = int(match[1]) if match else None
        if number is not None:
            require(number not in numbered, f"{shard} repeats the shard {numbered.get(number)}. Remove one.")
            numbered[number] = shard
        totals.add(int(match[2]) if match and match.re is _NUMBERED else None)
    require(
        len(totals) == 1 and len(numbered) in (0, len(shards)),
        f"{shards[0].parent} mixes shards of different copies of a split, such as {shards[0].name} and "
        f"{shards[-1].name}. Keep one copy.",
    )
    if numbered:
        _require_no_gap(numbered, totals.pop())


def _require_no_gap(numbered: dict[int, Path], total: int | None) -> None:
    # Most writers count from 0, and some from 1.
    first = 1 if 0 not in numbered and (total is None or total in numbered) else 0
    gap = next(number for number in count(first) if number not in numbered)
    if gap < (max(numbered) if total is None else first + total):
        neighbour = next(iter(numbered.values()))
        raise InputError(f"Shard {gap} is missing beside {neighbour}. Copy or download it again.")


def _read(train: list[Path], tests: list[list[Path]]) -> RawData:
    from wdd.data.sources.parquet_tables import read_tables

    for shards in (train, *tests):
        require_complete(shards)
    return read_tables(train, tests)
