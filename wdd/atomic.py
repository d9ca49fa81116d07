"""Replace a file so that a kill or a full disk leaves the old one whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file beside `path`, which takes its place if the block ends without an error.

    The caller holds a lock on `path`. The other file's name is fixed, so that kills leave at most one behind.
    """
    partial = _sibling(path)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove(path: Path) -> None:
    """Remove `path`, and any part of a replacement that a kill left behind."""
    path.unlink(missing_ok=True)
    _sibling(path).unlink(missing_ok=True)


def _sibling(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
