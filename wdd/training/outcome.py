"""What a run that has ended records of itself in result.json."""

import platform
from pathlib import Path
from typing import Any

import lightning
import torch
import torchvision

from wdd import __version__
from wdd.config.run import RunConfig
from wdd.runs.folder import Result
from wdd.runs.identity import Identity
from wdd.training.devices import device_name
from wdd.training.epochs import EpochLog
from wdd.training.stopping import Diverged


def result_of(
    config: RunConfig,
    identity: Identity,
    trainer: Any,
    epochs: EpochLog,
    execution: str,
    seconds: float,
    diverged: Diverged | None,
) -> Result:
    """Everything in it is what happened, which a callback may have made differ from what was planned."""
    metric, data = trainer.lightning_module.metric, trainer.datamodule.data
    rows = [] if diverged else epochs.rows
    final = rows[-1] if rows else {}

    def lowest(tag: str) -> float | None:
        return min((row[tag] for row in rows if tag in row), default=None)

    libraries = {library.__name__: str(library.__version__) for library in (torch, torchvision, lightning)}
    return Result(
        status="diverged" if diverged else "finished",
        name=config.name,
        identity=identity.digest(config.defaults),
        task=config.task,
        metric=metric,
        final_test_metric=final.get(f"test/{metric}"),
        lowest_test_metric=lowest(f"test/{metric}"),
        final_test_loss=final.get("test/loss"),
        final_test_error=final.get("test/error"),
        lowest_test_error=lowest("test/error"),
        final_val_error=final.get("val/error"),
        diverged_step=diverged.step if diverged else None,
        steps=trainer.global_step,
        steps_per_epoch=epochs.length.steps_per_epoch,
        counts_steps=epochs.length.counts_steps,
        decay_kept=None if diverged else epochs.decay_kept(trainer),
        seconds=round(seconds, 3),
        device=device_name(trainer.strategy.root_device, trainer.world_size),
        precision=str(config.trainer.precision),
        execution=execution,
        data_source=Path(str(getattr(config.data, "source", config.task))).name,
        data_fingerprint=data.fingerprint,
        data_facts=data.facts,
        code=identity.code,
        harmless_edits=identity.harmless_edits,
        versions={"wdd": __version__, "python": platform.python_version(), **libraries},
        settings=identity.settings,
    )
