"""What makes a run the run it is: its data, and the settings that change the mathematics."""

import hashlib
import json
from typing import Any

from wdd.config.flags import Flags

_SECTIONS = ("seed_everything", "optimizer", "schedule", "model", "data")
_EXECUTION = frozenset({"data.source", "data.cache_dir", "model.compile", "model.cuda_graph"})
_TRAINER = frozenset(
    f"trainer.{name}"
    for name in (
        "accumulate_grad_batches",
        "gradient_clip_algorithm",
        "gradient_clip_val",
        "limit_train_batches",
        "max_epochs",
        "max_steps",
        "min_epochs",
        "min_steps",
        "precision",
        "sync_batchnorm",
    )
)
# Any other callback may act on the weights or end the run.
_OBSERVERS = ("Monitor", "ProgressBar", "ModelSummary", "ModelCheckpoint")


def defining_settings(flags: Flags) -> Flags:
    """Those of a resolved config's flags that change the mathematics."""
    settings = {
        flag: value
        for flag, value in flags.items()
        if flag in _TRAINER or (flag.partition(".")[0] in _SECTIONS and flag not in _EXECUTION)
    }
    if repr(settings.get("trainer.limit_train_batches")) == "1.0":  # every batch, where 1 is one batch
        settings["trainer.limit_train_batches"] = None
    acting = [entry for entry in flags.get("trainer.callbacks") or [] if not is_observer(entry["class_path"])]
    return settings | ({"trainer.callbacks": acting} if acting else {})


def is_observer(class_path: str) -> bool:
    """Whether this is one of wdd's or Lightning's callbacks that only watch a run."""
    return class_path.startswith(("wdd.callbacks.", "lightning.pytorch.callbacks.")) and class_path.endswith(
        _OBSERVERS
    )


def identity(settings: Flags, defaults: Flags, fingerprint: str) -> str:
    """A digest of the data and the settings. Defaults are left out, so that a new option changes nothing."""
    chosen = {flag: _plain(value) for flag, value in settings.items() if value != defaults.get(flag)}
    return hashlib.sha256(json.dumps([fingerprint, chosen], sort_keys=True).encode()).hexdigest()[:16]


def differences(settings: Flags, others: Flags, defaults: Flags) -> list[tuple[str, Any, Any]]:
    """Each flag that would give two runs different identities, with its two values."""
    pairs = {
        flag: (settings.get(flag, defaults.get(flag)), others.get(flag, defaults.get(flag)))
        for flag in settings | others
    }
    return [(flag, one, other) for flag, (one, other) in pairs.items() if _plain(one) != _plain(other)]


def _plain(value: Any) -> Any:
    """1 and 1.0 are one setting, and so are two floats that differ only by rounding."""
    if isinstance(value, list | tuple):
        return [_plain(element) for element in value]
    return f"{value:.12g}" if type(value) in (int, float) else value
