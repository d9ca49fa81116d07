"""Decode a source once, and map the result into memory ever after.

A source has one folder in the cache for each image size. In it, `FINGERPRINT.pt` holds the pixels and labels,
and `STAMP.json` says that the source's files, in the state that gave this stamp, decode to that fingerprint.
Both appear atomically and their names determine their content, so only writers need the lock. A source that
is touched or copied afresh gains a stamp and keeps its pixels, which running jobs may have mapped.
"""

import hashlib
import json
import pickle
import time
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock

from wdd.atomic import replacing
from wdd.data.sources import Source, find_source
from wdd.data.split import Split
from wdd.errors import InputError, require

# Raise this whenever the same files would decode to something else.
FORMAT = 2


class Decoded(NamedTuple):
    train: Split
    test: Split
    classes: list[str]
    fingerprint: str


def load_decoded(name: str, image_size: int | None, cache_dir: Path) -> Decoded:
    try:
        return _load_or_decode(name, image_size, cache_dir)
    except (OSError, UnicodeEncodeError) as error:
        # The sources report their own files' errors, so this one is the cache's. torch maps only UTF-8 paths.
        raise InputError(
            f"Cannot write the data cache in {cache_dir}: {getattr(error, 'strerror', None) or error}.\n"
            "Give another folder with --data.cache_dir or $WDD_CACHE_DIR."
        ) from error


def _load_or_decode(name: str, image_size: int | None, cache_dir: Path) -> Decoded:
    source = find_source(name, cache_dir / "downloads")
    folder = cache_dir / "decoded" / _digest((FORMAT, source.name, image_size))
    stamp = _stamp(source)
    entry = folder / f"{stamp}.json"
    if decoded := _read(entry):
        return decoded
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if decoded := _read(entry):
            return decoded
        from wdd.data.decode import decode

        _outwait_timestamps(source)
        decoded = Decoded(*decode(source, image_size, folder))
        require(
            _stamp(find_source(name, cache_dir / "downloads")) == stamp,
            f"--data.source {name} changed while it was being read. Run again once it is complete.",
        )
        _write(entry, decoded)
        # Mapped pages are shared between processes.
        return _read(entry) or decoded


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _stamp(source: Source) -> str:
    """The change time counts too: `cp -p`, rsync and tar put an old modification time on new content."""
    return _digest(source.states)


def _outwait_timestamps(source: Source) -> None:
    """Let the file system's clock tick past the last change, so that any later change alters the stamp."""
    newest = max((state.changed_ns for state in source.states), default=0)
    tick = 2.0 if newest % 10**9 == 0 else 0.02
    time.sleep(min(tick, max(0.0, newest / 1e9 + tick - time.time())))


def _read(entry: Path) -> Decoded | None:
    try:
        about = json.loads(entry.read_bytes())
        classes, fingerprint = about["classes"], about["fingerprint"]
    except (OSError, ValueError):
        return None
    splits = _read_splits(entry.with_name(f"{fingerprint}.pt"))
    return Decoded(*splits, classes, fingerprint) if splits else None


def _read_splits(path: Path) -> tuple[Split, Split] | None:
    try:
        train, test = torch.load(path, mmap=True, weights_only=True)
    except (OSError, RuntimeError, pickle.UnpicklingError):
        return None
    return Split(*train), Split(*test)


def _write(entry: Path, decoded: Decoded) -> None:
    pixels = entry.with_name(f"{decoded.fingerprint}.pt")
    if _read_splits(pixels) is None:
        for outdated in entry.parent.iterdir():
            if outdated.suffix in (".pt", ".json", ".partial"):
                outdated.unlink()
        try:
            with replacing(pixels) as file:
                torch.save([(split.images, split.labels) for split in (decoded.train, decoded.test)], file)
        except RuntimeError as error:
            # torch hides a failed write behind an error of its own.
            raise error.__context__ or error from None
    with replacing(entry) as file:
        file.write(json.dumps({"classes": decoded.classes, "fingerprint": decoded.fingerprint}).encode())
