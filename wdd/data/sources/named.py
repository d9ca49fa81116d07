"""The sources that have a name: three downloads, and scikit-learn's digits."""

import socket
from http.client import HTTPException
from pathlib import Path

import numpy as np
from filelock import FileLock

from wdd.data.sources import cifar, idx
from wdd.data.sources.source import RawData, array_split
from wdd.data.split import stratified
from wdd.errors import InputError

DOWNLOAD_TIMEOUT_SECONDS = 30.0

_DIGITS_TEST_SIZE = 360
_DIGITS_WHITE = 16


def read(name: str, downloads: Path) -> RawData:
    if name == "digits":
        return _digits()
    if name == "fashion_mnist":
        about = cifar.published("FashionMNIST")
        files = {about.mirrors[0] + file: md5 for file, md5 in about.resources}
        return idx.read(_download(name, files, downloads / name))
    about = cifar.published(name.upper())
    [archive] = _download(name, {about.url: about.tgz_md5}, downloads / name)
    return cifar.from_archive(archive).read()


def _digits() -> RawData:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.rint(digits.images * (255 / _DIGITS_WHITE)).astype(np.uint8)
    test = stratified(digits.target, _DIGITS_TEST_SIZE)
    splits = (array_split(images[part], digits.target[part]) for part in (~test, test))
    return RawData(next(splits), next(splits), [str(name) for name in digits.target_names])


def _download(name: str, checksums: dict[str, str], folder: Path) -> list[Path]:
    """Fetch each address whose file is not yet in `folder` with the right checksum."""
    from torchvision.datasets.utils import download_url

    folder.mkdir(parents=True, exist_ok=True)
    # torchvision sets no timeout, and a cluster's firewall often drops packets without an answer.
    timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)
    try:
        with FileLock(folder / "lock"):
            for url, md5 in checksums.items():
                download_url(url, folder, md5=md5)
    except (OSError, HTTPException, RuntimeError) as error:
        lines = [
            f"Could not download {name} into {folder}: {error}",
            "To use a local copy, give --data.source FOLDER, where FOLDER is a torchvision root, or holds "
            "Hugging Face Parquet files or a copy of:",
            *(f"  {url}" for url in checksums),
            "--data.source digits needs no network.",
        ]
        raise InputError("\n".join(lines)) from error
    finally:
        socket.setdefaulttimeout(timeout)
    return [folder / url.rsplit("/", 1)[1] for url in checksums]
