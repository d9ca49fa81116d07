"""Decode a source once, and map the result into memory ever after.

A source has one folder in the cache for each image size. In it, `FINGERPRINT.pt` holds the pixels and labels.
`STAMP.json` holds their fingerprint, checksum and classes, where STAMP is a hash of the source files'
states. Both files appear atomically, so only writers need the lock. A source that is touched or copied afresh
gains a stamp and keeps its pixels, which running jobs may have mapped.
"""

import json
import mmap
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock

from wdd.atomic import replacing
from wdd.data.cache import digest, wait_for_clock_tick
from wdd.data.images.sources import Source, find_source
from wdd.data.images.split import Split
from wdd.data.memory import require_host_memory
from wdd.errors import require

# Raise this whenever the same files would decode to something else, or be checked differently.
FORMAT = 4

# Height and width.
Size = tuple[int, int]


class Decoded(NamedTuple):
    """A source's images. `notes` say what was noticed in them, and `left_out` which files gave none."""

    train: Split
    test: Split
    classes: list[str]
    fingerprint: str
    notes: list[str]
    left_out: list[str]


def require_room_for_pixels(size: int, subject: str) -> None:
    advice = "Give a smaller --data.image_size, or a source with fewer images."
    require_host_memory(size, f"{subject}, decoded,", advice)


def load_decoded(name: str, size: Size | None, cache: Path) -> tuple[Source, Decoded]:
    """The source that `name` stands for, and its images at `size`, or by default at the size they suggest."""
    source = find_source(name, cache / "downloads")
    stamp = digest(source.states)
    entry, by_default = (
        cache / "decoded" / digest((FORMAT, source.name, each)) / f"{stamp}.json" for each in (size, None)
    )
    if decoded := _read(entry):
        return source, decoded
    if size and (decoded := _read(by_default)) and decoded.train.images.shape[1:3] == size:
        return source, decoded
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.parent / "lock"):
        if decoded := _read(entry):
            return source, decoded
        from wdd.data.images.decode import decode

        wait_for_clock_tick(source.states)
        decoded = decode(source, size, entry.parent)
        require(
            find_source(name, cache / "downloads").states == source.states,
            f"--data.source {name} changed while it was being read. Run again once it is complete.",
        )
        _write(entry, decoded)
        # Read it back, because processes that map one file share its memory.
        return source, _read(entry) or decoded


def _read(entry: Path) -> Decoded | None:
    """None if the entry or its pixels are missing or damaged."""
    try:
        about = json.loads(entry.read_bytes())
        pixels = entry.with_name(f"{about['fingerprint']}.pt")
        if _checksum(pixels) != about["checksum"]:
            return None
    except (OSError, ValueError, KeyError):
        return None
    train, test = torch.load(pixels, mmap=True, weights_only=True)
    return Decoded(Split(*train), Split(*test), *(about[field] for field in Decoded._fields[2:]))


def _checksum(path: Path) -> int:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return zlib.crc32(content)


def _write(entry: Path, decoded: Decoded) -> None:
    pixels = entry.with_name(f"{decoded.fingerprint}.pt")
    # Keep the pixels that are there if they are the same and undamaged, which reading any entry checks.
    other = next(entry.parent.glob("*.json"), None)
    if not (pixels.exists() and other and _read(other)):
        for outdated in entry.parent.iterdir():
            if outdated.suffix in (".pt", ".json", ".partial"):
                outdated.unlink()
        try:
            with replacing(pixels) as file:
                torch.save([(split.images, split.labels) for split in (decoded.train, decoded.test)], file)
        except RuntimeError as error:
            # torch hides a failed write behind an error of its own.
            raise error.__context__ or error from None
    about = dict(zip(Decoded._fields[2:], decoded[2:], strict=True), checksum=_checksum(pixels))
    with replacing(entry) as file:
        file.write(json.dumps(about).encode())
