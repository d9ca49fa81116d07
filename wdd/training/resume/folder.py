"""Choosing a run's folder, and refusing to resume a run with other settings, data or code."""

import os
import shlex
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import Timeout

from wdd.config.trainer import Length
from wdd.errors import InputError, require
from wdd.runs.folder import Result, RunFolder, logs_folder
from wdd.runs.identity import Identity
from wdd.training.launch import Launch
from wdd.training.resume.checkpoint_io import identity_in, read_checkpoint


class Start(NamedTuple):
    """Where a launch begins: with nothing, a checkpoint at `step`, or the result of an ended run."""

    folder: RunFolder
    identity: Identity
    checkpoint: Path | None = None
    step: int = 0
    result: Result | None = None


@contextmanager
def opened_folder(launch: Launch, identity: Identity, length: Length, leads: bool) -> Iterator[Start]:
    """Hold the run's folder against other processes. Only the rank that `leads` writes to it."""
    folder = _existing_folder(launch)
    with ExitStack() as held:
        if folder and leads and (launch.harmless_edits or not folder.has_ended):
            held.enter_context(_claimed(folder))
        if folder and folder.has_ended:
            result = folder.read_result()
            _require_same_run(launch, identity, result.as_identity(), folder.path)
            if leads and identity.edited_since(result.as_identity()):
                folder.write_result(result := result.with_code_of(identity))
            yield Start(folder, identity, result=result)
            return
        path, step = folder.checkpoint if folder and folder.checkpoint.exists() else launch.checkpoint, 0
        if path:
            checkpoint = read_checkpoint(path)
            _require_same_run(launch, identity, identity_in(checkpoint), path)
            _require_resumable(checkpoint, length, launch.config.trainer.accumulate_grad_batches, path)
            identity, step = identity.continuing(identity_in(checkpoint)), checkpoint["global_step"]
        if not folder and leads:
            folder = _new_folder(launch)
            held.enter_context(_claimed(folder))
        # The other ranks write nothing, so they need not know where a new run goes.
        yield Start(folder or RunFolder(Path()), identity, path and path.absolute(), step)


def _existing_folder(launch: Launch) -> RunFolder | None:
    """The folder that the flags point at. A checkpoint that was copied elsewhere starts a new one."""
    if launch.run_dir:
        return RunFolder(launch.run_dir)
    if checkpoint := launch.checkpoint:
        folder = RunFolder(
            checkpoint.parents[1] if len(checkpoint.parts) > 2 else checkpoint.absolute().parents[1]
        )
        if folder.holds_run and folder.checkpoint.resolve() == checkpoint.resolve():
            return folder
    return None


def _new_folder(launch: Launch) -> RunFolder:
    try:
        return RunFolder.create(logs_folder(launch.config.trainer.default_root_dir, launch.config.name))
    except OSError as error:
        raise InputError(
            f"--trainer.default_root_dir: cannot create {error.filename}: {error.strerror}"
        ) from None


@contextmanager
def _claimed(folder: RunFolder) -> Iterator[None]:
    """Lock the folder, having made sure that a checkpoint can be written."""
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


def _require_same_run(launch: Launch, identity: Identity, stored: Identity, origin: Path) -> None:
    """Refuse settings, data or code other than those that the run in `origin` was trained with."""
    changes = identity.changed_settings(stored, launch.config.defaults)
    if identity.data_fingerprint != stored.data_fingerprint:
        source = getattr(launch.config.data, "source", None)
        changes.append(f"{f'--data.source {source}' if source else 'the data'} holds other examples")
    require(
        not changes,
        "\n  ".join([f"{origin} belongs to another run:", *changes[:5]])
        + "\nKeep its settings, or start a new run.",
    )
    edited = identity.edited_since(stored, launch.harmless_edits)
    require(
        not edited,
        edit_refusal(edited, f"the run in {origin}", "leave out --ckpt_path, or give another --run_dir"),
    )


def edit_refusal(edited: Collection[str], runs: str, how_to_run_again: str) -> str:
    flags = " ".join(f"--harmless_edit {shlex.quote(name)}" for name in edited)
    return (
        f"{', '.join(edited)} {'has' if len(edited) == 1 else 'have'} changed since {runs} began. Either\n"
        f"  run again with the new code: {how_to_run_again}; or\n"
        f"  if the edit changes no result, add {flags}"
    )


def _require_resumable(checkpoint: dict[str, Any], length: Length, accumulation: int, origin: Path) -> None:
    """A checkpoint of the user's own ModelCheckpoint may have been taken inside a step or an evaluation."""
    batch, batches = checkpoint["wdd"]["batch"], checkpoint["wdd"]["batches_per_epoch"]
    require(
        batches == length.batches_per_epoch,
        f"{origin} was scored every {batches // accumulation} steps: keep --trainer.val_check_interval",
    )
    require(
        "optimizer_states" in checkpoint and batch < batches and batch % accumulation == 0,
        f"{origin} can be tested, but would not resume exactly: use checkpoints/last.ckpt",
    )
