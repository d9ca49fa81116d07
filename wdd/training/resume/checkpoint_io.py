"""Checkpoint files: written whole or not at all, and read without running anything in them."""

import pickle
import zipfile
from dataclasses import fields
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from wdd.atomic import replacing
from wdd.errors import InputError, require
from wdd.runs.formats import require_readable, upgrade_checkpoint
from wdd.runs.identity import Identity


class SafeCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        try:
            with replacing(Path(path)) as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(f"cannot write {path}: {cause}. The checkpoint before it is unharmed.") from None

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path), mmap=False)


def read_checkpoint(path: Path, mmap: bool = True) -> dict[str, Any]:
    """The content of a wdd checkpoint. With `mmap`, tensors are read only when used."""
    require(
        path.is_file(),
        f"--ckpt_path {path}: no such file. A run keeps its checkpoint in checkpoints/last.ckpt",
    )
    try:
        _check_sums(path, path.stat().st_mtime_ns)
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds more than tensors and plain values, so it is not safe to load"
        ) from None
    except (zipfile.BadZipFile, RuntimeError, EOFError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is not a checkpoint: {str(error).splitlines()[0]}") from None
    state = checkpoint.get("wdd") if isinstance(checkpoint, dict) else None
    require_readable(state.get("format") if isinstance(state, dict) else None, path)
    try:
        return upgrade_checkpoint(checkpoint)
    except (InputError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} was not written by wdd, or is damaged: {error}") from None


def identity_in(checkpoint: dict[str, Any]) -> Identity:
    return Identity(**{part.name: checkpoint["wdd"][part.name] for part in fields(Identity)})


@lru_cache(maxsize=1)
def _check_sums(path: Path, modified: int) -> None:
    """torch.load skips the archive's checksums, and would take flipped bits for weights."""
    with zipfile.ZipFile(path) as archive:
        if member := archive.testzip():
            raise zipfile.BadZipFile(f"{member} fails its checksum")
