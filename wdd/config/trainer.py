"""The `--trainer.*` flags: Lightning's, each marked with what it means for a run's identity."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil
from typing import Any, Literal, NamedTuple, Self

from wdd.config.fields import Entry, entries_of, read_fields, setting
from wdd.config.flags import Flags, nested
from wdd.errors import require

DEFAULT_EPOCHS = 100
# These name classes, whose arguments LightningCLI checks.
PARTS = ("callbacks", "logger", "plugins", "profiler", "strategy")
_EVALUATIONS_BY_DEFAULT = 10
# How the names end of the callbacks and plugins that cannot change a run's weights.
_OBSERVERS = ("Monitor", "ProgressBar", "ModelSummary", "ModelCheckpoint")
_PLUMBING = ("Environment", "CheckpointIO")


class Length(NamedTuple):
    """How long a run is. Steps are the optimizer's, so with accumulation there are fewer than batches.

    Attributes:
        counts_steps: The data has no epochs, so an "epoch" is the stretch between two evaluations.
    """

    batches_per_epoch: int
    steps_per_epoch: int
    total_steps: int
    counts_steps: bool = False

    @property
    def schedule_epoch(self) -> int | None:
        """None where the data has no epochs, so that how often a run is scored cannot change its schedule."""
        return None if self.counts_steps else self.steps_per_epoch


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """The arguments of `lightning.Trainer`. docs/configuration.md says where wdd treats one differently."""

    # What is computed.
    precision: str | int | None = None
    max_epochs: int | None = None
    min_epochs: int | None = None
    max_steps: int = -1
    min_steps: int | None = None
    limit_train_batches: int | float | None = None
    accumulate_grad_batches: int = setting(1, least=1)
    gradient_clip_val: int | float | None = setting(None, least=0)
    gradient_clip_algorithm: str | None = None
    sync_batchnorm: bool = False

    # Part of the identity only if a class among them can change the run: see `acting_parts` and `entries`.
    callbacks: Any = setting(None, identity=False)
    plugins: Any = setting(None, identity=False)
    strategy: Any = setting("auto", identity=False)
    check_val_every_n_epoch: int = setting(1, identity=False, least=1)
    val_check_interval: int | float | None = setting(None, identity=False)
    num_sanity_val_steps: int | None = setting(None, identity=False)

    # Where it is computed, which changes only the rounding. The number of ranks is recorded apart.
    accelerator: Literal["auto", "cpu", "cuda", "gpu"] = setting("auto", identity=False)
    devices: int | list[int] | str = setting("auto", identity=False)
    num_nodes: int = setting(1, identity=False, least=1)
    deterministic: bool | Literal["warn"] | None = setting(None, identity=False)
    benchmark: bool | None = setting(None, identity=False)
    inference_mode: bool = setting(True, identity=False)
    use_distributed_sampler: bool = setting(True, identity=False)

    # What is shown and saved.
    default_root_dir: str | None = setting(None, identity=False)
    max_time: str | dict[str, int] | None = setting(None, identity=False)
    logger: Any = setting(None, identity=False)
    log_every_n_steps: int | None = setting(None, identity=False, least=1)
    enable_checkpointing: bool | None = setting(None, identity=False)
    enable_progress_bar: bool | None = setting(None, identity=False)
    enable_model_summary: bool | None = setting(None, identity=False)
    enable_autolog_hparams: bool = setting(True, identity=False)
    model_registry: str | None = setting(None, identity=False)
    profiler: Any = setting(None, identity=False)
    detect_anomaly: bool = setting(False, identity=False)
    limit_predict_batches: int | float | None = setting(None, identity=False)
    fast_dev_run: bool | int = setting(False, identity=False)  # `read` turns it into a limit on the steps

    overfit_batches: int | float = setting(
        0.0, identity=False, refused="it would report a training score as the test's; use --data.train_size"
    )
    limit_val_batches: int | float | None = setting(None, identity=False, refused="use --data.test_size")
    limit_test_batches: int | float | None = setting(None, identity=False, refused="use --data.test_size")
    reload_dataloaders_every_n_epochs: int = setting(0, identity=False, refused="the data is loaded once")
    barebones: bool = setting(
        False, identity=False, refused="use --trainer.logger false and --trainer.enable_checkpointing false"
    )

    @classmethod
    def read(cls, flags: Flags) -> Self:
        """The trainer's settings, with the run's limit spelled out. The arguments of `PARTS` are left out."""
        unparsed = tuple(f"trainer.{part}{mark}" for part in PARTS for mark in ".+")
        given = nested({flag: flags[flag] for flag in flags if not flag.startswith(unparsed)}, "trainer")
        values = read_fields(cls, given, "trainer.")
        if steps := values.pop("fast_dev_run", False):
            values |= {"max_epochs": -1, "max_steps": int(steps), "enable_checkpointing": False}
        if repr(values.get("val_check_interval")) == "1.0":  # in Lightning, once an epoch
            values["val_check_interval"] = None
        if values.get("max_epochs") is None:
            values["max_epochs"] = DEFAULT_EPOCHS if values.get("max_steps", -1) == -1 else -1
        return cls(**values)

    def __post_init__(self) -> None:
        for name, limit in {"max_epochs": self.max_epochs, "max_steps": self.max_steps}.items():
            require(
                limit is None or limit > 0 or limit == -1, f"--trainer.{name} must be at least 1, not {limit}"
            )
        require(
            not self.max_epochs == self.max_steps == -1,
            "--trainer.max_epochs or --trainer.max_steps must end the run: the schedule follows it",
        )
        require(
            not isinstance(self.devices, str) or re.fullmatch(r"auto|-1|[\d, ]+", self.devices),
            f"--trainer.devices must be auto, a count or a list of GPUs, not {self.devices}",
        )
        batches = self.limit_train_batches
        require(
            batches is None or batches > 0, f"--trainer.limit_train_batches must be above 0, not {batches}"
        )

    def length(self, batches: int | None) -> Length:
        """The length of a run, as Lightning counts it. `batches` make an epoch; None is data with no epochs.

        >>> TrainerConfig(max_epochs=10, accumulate_grad_batches=4).length(batches=98)[:3]
        (98, 25, 250)
        """
        if batches is None:
            return self._length_in_steps()
        require(
            self.val_check_interval is None,
            "--trainer.val_check_interval is not supported on data with epochs: wdd evaluates between them; "
            "use --trainer.check_val_every_n_epoch",
        )
        if (limit := self.limit_train_batches) is not None:
            is_count = isinstance(limit, int) or limit > 1  # otherwise it is a share
            batches = min(batches, int(limit if is_count else batches * limit))
            require(batches, f"--trainer.limit_train_batches {limit:g} leaves no batch")
        steps = ceil(batches / self.accumulate_grad_batches)
        return Length(batches, steps, self.total_steps(steps))

    def total_steps(self, steps_per_epoch: int) -> int:
        """A run ends at the first of its limits, and −1 is no limit."""
        by_epochs = (self.max_epochs or -1) * steps_per_epoch
        return min(limit for limit in (by_epochs, self.max_steps) if limit > 0)

    def _length_in_steps(self) -> Length:
        interval = self.val_check_interval
        require(
            interval is None or (interval >= 1 and interval % 1 == 0),
            f"--trainer.val_check_interval must be a number of steps, not {interval}",
        )
        require(
            self.max_epochs in (None, -1) and not (self.min_epochs or self.limit_train_batches),
            "this data has no epochs: give the run's length as --trainer.max_steps, and leave out "
            "--trainer.max_epochs, min_epochs and limit_train_batches",
        )
        steps = int(self.val_check_interval or ceil(self.max_steps / _EVALUATIONS_BY_DEFAULT))
        return Length(steps * self.accumulate_grad_batches, steps, self.max_steps, counts_steps=True)

    @property
    def acting_parts(self) -> dict[str, list[dict[str, Any]]]:
        """The callbacks, plugins and strategy that may change the weights or end the run."""
        parts = {
            "callbacks": _other_than(_OBSERVERS, self.callbacks),
            "plugins": _other_than(_PLUMBING, self.plugins),
            "strategy": [entry for entry in _classes(self.strategy) if _reshapes_gradients(entry)],
        }
        return {name: entries for name, entries in parts.items() if entries}

    def entries(self) -> Iterator[Entry]:
        # A callback such as EarlyStopping acts on evaluations, so beside one their spacing counts too.
        spacing = ("check_val_every_n_epoch", "val_check_interval", "num_sanity_val_steps")
        also = [f"trainer.{name}" for name in spacing] if "callbacks" in self.acting_parts else []
        for entry in entries_of(self, "trainer."):
            yield (
                entry._replace(in_identity=True)
                if entry.flag in also and entry.value != entry.default
                else entry
            )


def _classes(part: Any) -> list[dict[str, Any]]:
    entries = part if isinstance(part, list) else [part]
    return [entry for entry in entries if isinstance(entry, dict) and "class_path" in entry]


def _other_than(harmless: tuple[str, ...], part: Any) -> list[dict[str, Any]]:
    """The classes in `part`, less those of wdd's and Lightning's own whose names end in `harmless`."""
    return [
        entry
        for entry in _classes(part)
        if not (
            (path := str(entry["class_path"])).startswith(("wdd.", "lightning.")) and path.endswith(harmless)
        )
    ]


def _reshapes_gradients(strategy: dict[str, Any]) -> bool:
    options = strategy.get("init_args", {})
    return any(options.get(name) for name in ("ddp_comm_hook", "model_averaging_period", "precision_plugin"))
