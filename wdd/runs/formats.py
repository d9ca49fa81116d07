"""The version of what wdd stores, and how earlier versions are read. Reading changes no file."""

import csv
import math
from functools import cache
from pathlib import Path
from typing import Any

from wdd.config.arguments import config_flags
from wdd.config.files import read_yaml
from wdd.config.flags import Flags, flatten, nested
from wdd.config.run import RunConfig
from wdd.config.trainer import TrainerConfig
from wdd.decay.schedules import Schedule
from wdd.errors import require
from wdd.runs.identity import FORMAT_1_MATHEMATICS, digest

FORMAT = 2

# The options that wdd's optimizers have gained since format 1, at the values that its runs had.
_GAINED: Flags = {"peak_lr": None, "total_steps": None, "cautious_decay": False, "decay_toward": "zero"}
_GAINED |= {"maximize": False, "fused": None, "foreach": None, "differentiable": False}
_GAINED_BY = {"wdd.Adam": _GAINED | {"capturable": False}, "wdd.SGD": _GAINED}
_TRAINING_IMAGES = {"cifar10": 50_000, "cifar100": 50_000, "fashion_mnist": 60_000, "digits": 1437}


def require_readable(format_version: object, path: Path) -> None:
    """Refuse a file that this release cannot be sure to understand."""
    require(isinstance(format_version, int), f"{path} was not written by wdd")
    require(
        format_version in range(1, FORMAT + 1),
        f"{path} has format {format_version}, from a newer wdd: upgrade wdd",
    )


def upgrade_result(result: dict[str, Any], config: Path, metrics: Path) -> dict[str, Any]:
    """Format 1 stored the decay that was planned, and knew neither other metrics nor the user's code."""
    if result["format"] > 1:
        return result
    settings, finished = _completed(result["settings"]), result["status"] == "finished"
    changes = _what_it_did(settings, result["data_source"], result["steps_per_epoch"])
    if ranks := result["device"].partition(" × ")[2]:
        changes["ranks"] = int(ranks)
    if "trainer.callbacks" in settings and config.exists():
        spacing = "trainer.check_val_every_n_epoch"
        changes |= {spacing: every} if (every := config_flags(read_yaml(config)).get(spacing, 1)) != 1 else {}
    last = _last_row(metrics) if finished else {}
    return result | {
        "identity": result["identity"] + (f"-{digest(changes)[:8]}" if changes else ""),
        "settings": settings | changes,
        "final_test_metric": result["final_test_error"],
        "lowest_test_metric": result["lowest_test_error"],
        "final_test_loss": last.get("test/loss"),
        "decay_kept": last.get("decay/kept", result["decay_kept"]),
        "code": None,
    }


def upgrade_plan(plan: dict[str, Any]) -> dict[str, Any]:
    if plan["format"] > 1:
        return plan
    return plan | {"runs": [run | {"settings": _completed(run["settings"])} for run in plan["runs"]]}


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had no scheduler, and stored each batch's mean scores where format 2 stores their sums."""
    record = checkpoint["wdd"]
    if record["format"] > 1:
        return checkpoint
    config = RunConfig.read(record["flags"] | {"task": "images"})  # no other task may be imported
    steps = math.ceil(record["batches_per_epoch"] / config.trainer.accumulate_grad_batches)
    changes = _what_it_did(config.settings, Path(config.data.source).name, steps)
    means = record["batch_scores"]
    sums = means.new_ones(len(means), 3)
    sums[:, :2] = means
    upgraded = {
        "flags": record["flags"]
        | {"data.mean": 0.5, "data.std": 0.5}
        | {flag: changes[flag] for flag in changes if flag != FORMAT_1_MATHEMATICS},
        "settings": config.settings | changes,
        "code": None,
        "harmless_edits": [],
        "data_facts": {"classes": record["classes"]},
        "batch_scores": sums * config.data.batch_size,  # only an epoch's last batch is short
    }
    return checkpoint | {
        "wdd": record | upgraded,
        "lr_schedulers": [{"last_epoch": checkpoint["global_step"]}],
    }


def _completed(settings: Flags) -> Flags:
    """With the settings that format 2 has added, so that a config's runs agree in both formats."""
    gained = flatten(_GAINED_BY.get(settings.get("optimizer", ""), {}), "optimizer")
    return _default_settings() | gained | settings


@cache
def _default_settings() -> Flags:
    return RunConfig.read({}).settings


def _what_it_did(settings: Flags, source: str, steps_per_epoch: int) -> Flags:
    """The settings that say what a format 1 run did, where that is not what its config would do today."""
    changes: Flags = {}
    options = nested(settings, "schedule")
    limits = TrainerConfig(max_epochs=settings["trainer.max_epochs"], max_steps=settings["trainer.max_steps"])
    if Schedule(**options).falls_back_to_steps(steps_per_epoch, limits.total_steps(steps_per_epoch)):
        constant = vars(Schedule("constant", warmup_epochs=options["warmup_epochs"]))
        changes = {f"schedule.{name}": value for name, value in constant.items() if value != options[name]}
    if not _accumulates_evenly(settings, source):
        changes[FORMAT_1_MATHEMATICS] = "gave any short batch the weight of a full one when accumulating"
    elif settings["model.network"].startswith("timm.") and not settings["model.decay_biases_and_norms"]:
        changes[FORMAT_1_MATHEMATICS] = "decayed the weights that the network's no_weight_decay() lists"
    return changes


def _accumulates_evenly(settings: Flags, source: str) -> bool:
    """Whether every step is known to have had the same number of full batches."""
    accumulation, limit = settings["trainer.accumulate_grad_batches"], settings["trainer.limit_train_batches"]
    if accumulation == 1:
        return True
    known = _TRAINING_IMAGES[source] - settings["data.val_size"] if source in _TRAINING_IMAGES else None
    images, batch_size = settings["data.train_size"] or known, settings["data.batch_size"]
    if images and isinstance(limit, int):
        images = min(images, limit * batch_size)
    return bool(images) and not isinstance(limit, float) and images % (batch_size * accumulation) == 0


def _last_row(metrics: Path) -> dict[str, float]:
    try:
        with metrics.open(encoding="utf-8-sig", newline="") as file:
            *_, row = csv.DictReader(file)
        return {tag: float(value) for tag, value in row.items() if value}
    except (FileNotFoundError, ValueError):
        return {}
