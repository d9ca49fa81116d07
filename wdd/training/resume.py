"""Choosing a run's folder, and refusing to continue a run as something that it is not."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import Timeout

from wdd.config.flags import Flags
from wdd.errors import InputError, require
from wdd.runs.folder import RunFolder, logs_folder
from wdd.runs.identity import defining_settings, differences
from wdd.training.setup import Setup


def existing_folder(setup: Setup) -> RunFolder | None:
    """The folder that the flags point at. A checkpoint that was copied elsewhere starts a new one."""
    if setup.run_dir:
        return RunFolder(setup.run_dir)
    if setup.checkpoint_path:
        checkpoint = setup.checkpoint_path
        folder = RunFolder(
            checkpoint.parents[1] if len(checkpoint.parts) > 2 else checkpoint.absolute().parents[1]
        )
        if folder.holds_run and folder.checkpoint.resolve() == checkpoint.resolve():
            return folder
    return None


def new_folder(setup: Setup) -> RunFolder:
    try:
        return RunFolder.create(logs_folder(setup.flags, setup.flags["name"]))
    except OSError as error:
        raise InputError(
            f"--trainer.default_root_dir: cannot create {error.filename}: {error.strerror}"
        ) from None


@contextmanager
def claimed(folder: RunFolder) -> Iterator[None]:
    """Hold the folder against other processes, having made sure that a checkpoint can be written."""
    require(
        folder.holds_run
        or not (folder.config.exists() or folder.metrics.exists() or folder.checkpoint.exists()),
        f"--run_dir {folder.path} holds files that wdd did not write and would replace",
    )
    checkpoints, lock = folder.checkpoint.parent, folder.lock()
    try:
        checkpoints.mkdir(parents=True, exist_ok=True)
        require(os.access(checkpoints, os.W_OK), f"cannot write checkpoints to {checkpoints}")
        lock.acquire()
    except Timeout:
        raise InputError(f"another process is training in {folder.path}") from None
    except OSError as error:
        raise InputError(f"cannot write checkpoints to {checkpoints}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()


def require_same_run(
    setup: Setup, fingerprint: str, stored: Flags, stored_fingerprint: str, origin: Path
) -> None:
    """Refuse settings or data other than those that the run in `origin` was trained with."""
    changes = [
        f"--{flag} is {now}, but was {before}"
        for flag, now, before in differences(setup.settings, defining_settings(stored), setup.defaults)
    ]
    if fingerprint != stored_fingerprint:
        changes.append(f"--data.source {setup.flags['data.source']} holds other images or labels")
    require(
        not changes,
        "\n  ".join([f"{origin} belongs to another run:", *changes[:5]])
        + "\nKeep its settings, or start a new run.",
    )


def require_resumable(checkpoint: dict[str, Any], accumulation: int, origin: Path) -> None:
    """A checkpoint of the user's own ModelCheckpoint may have been taken inside a step or an evaluation."""
    batch = checkpoint["wdd"]["batch"]
    require(
        "optimizer_states" in checkpoint
        and batch < checkpoint["wdd"]["batches_per_epoch"]
        and batch % accumulation == 0,
        f"{origin} can be tested, but would not resume exactly: use checkpoints/last.ckpt",
    )
