"""The cache folder, which holds downloads and what was worked out from a source's files."""

import hashlib
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from shutil import copyfileobj
from stat import S_ISLNK
from typing import NamedTuple

import platformdirs
from filelock import FileLock

from wdd.atomic import replacing
from wdd.errors import InputError

# A cluster's firewall often drops packets without an answer.
DOWNLOAD_TIMEOUT_SECONDS = 30.0


def user_path(path: str) -> Path:
    """A path as a shell would take it. `Path.expanduser` would raise on a ~name that is no user's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def cache_folder(chosen: str | None) -> Iterator[Path]:
    """Yield the cache folder. An OSError is blamed on it, since a source's readers catch their own."""
    folder = user_path(chosen or os.environ.get("WDD_CACHE_DIR") or platformdirs.user_cache_dir("wdd"))
    try:
        yield folder
    except (OSError, UnicodeEncodeError) as error:  # torch maps only files whose paths are UTF-8
        raise InputError(
            f"Cannot write the data cache in {folder}: {getattr(error, 'strerror', None) or error}.\n"
            "Give another folder with --data.cache_dir or $WDD_CACHE_DIR."
        ) from error


def digest(value: object) -> str:
    """A short name for a JSON value."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


class FileState(NamedTuple):
    """What shows that a file has changed. `cp -p` and tar can set `modified_ns`, but not `changed_ns`."""

    path: str
    size: int
    modified_ns: int
    changed_ns: int


def file_states(paths: Iterable[str | os.PathLike[str]]) -> list[FileState]:
    states = []
    for path in paths:
        own = os.lstat(path)
        stat = Path(path).stat() if S_ISLNK(own.st_mode) else own
        # A link may be pointed at another file of the same size and times.
        changed_ns = max(own.st_ctime_ns, stat.st_ctime_ns)
        states.append(FileState(os.fspath(path), stat.st_size, stat.st_mtime_ns, changed_ns))
    return states


def wait_for_clock_tick(states: list[FileState]) -> None:
    """File times are coarse. Wait until any further change to these files would give them a new state."""
    newest = max((state.changed_ns for state in states), default=0)
    tick = 2.0 if newest % 10**9 == 0 else 0.02
    time.sleep(min(tick, max(0.0, newest / 1e9 + tick - time.time())))


def download(url: str, checksum: str, folder: Path, advice: str) -> Path:
    """The file at `url`, fetched into `folder` unless it is there with this MD5 or SHA-256 checksum."""
    from urllib.request import urlopen

    path = folder / url.rsplit("/", 1)[1]

    def is_whole() -> bool:
        algorithm = "md5" if len(checksum) == 32 else "sha256"
        return path.is_file() and checksum_of(path.read_bytes(), algorithm) == checksum

    if is_whole():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        try:
            if not is_whole():  # another process may have fetched it meanwhile
                with urlopen(url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response, replacing(path) as file:
                    copyfileobj(response, file)
            if not is_whole():
                path.unlink()
                raise OSError("it does not have the published checksum")
        except (OSError, HTTPException) as error:
            raise InputError(f"Could not download {url} into {folder}: {error}.\n{advice}") from error
    return path


def checksum_of(content: bytes, algorithm: str) -> str:
    return hashlib.new(algorithm, content, usedforsecurity=False).hexdigest()
