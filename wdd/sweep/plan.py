"""Expanding a study into checked runs, each known by its identity."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from wdd.config.arguments import Layer
from wdd.config.flags import Flags, flatten
from wdd.config.groups import forecasts
from wdd.config.run import RunConfig, checked_seed
from wdd.errors import InputError, require
from wdd.runs.folder import folder_name
from wdd.runs.identity import Identity
from wdd.sweep.study import SEED, Arm, Axes, Study
from wdd.sweep.swept_run import SweptRun
from wdd.training.cli import complete_config
from wdd.training.preflight import on_any_machine
from wdd.training.task import DataCache, build_task, require_fits_machine
from wdd.training.trainer import build_trainer

_SHORT_NAMES = {
    "optimizer.weight_decay": "wd",
    "optimizer.betas.0": "beta1",
    "optimizer.betas.1": "beta2",
    SEED: "seed",
}
_COPIES_OF_WEIGHTS = 5  # themselves, their gradients, Adam's two moments, and a monitor's copy
_NOT_IN_A_SWEEP = {
    "run_dir": "each run has a folder of its own, under --trainer.default_root_dir",
    "ckpt_path": "each run resumes from its own checkpoint",
    "trainer.max_time": "stop the sweep with a signal, as `timeout` and --slurm.time do, and run it again",
}


class Planned(NamedTuple):
    """A run to do, with the identity that any stored run in its folder must have.

    Attributes:
        memory: The bytes that it takes to train on this machine's CPU, beside its data. 0 for any other run.
    """

    run: SweptRun
    identity: Identity
    defaults: Flags
    memory: int


def plan_runs(study: Study, sweep_dir: Path, defaults: Flags, here: bool) -> list[Planned]:
    """Every distinct run, seed by seed so that a partial sweep covers the grid.

    Args:
        defaults: Flags for the runs that do not set them, such as the precision.
        here: The runs will use this machine's devices, so those can be checked too.
    """
    planner = _Planner(study.origin, sweep_dir, defaults, here)
    runs: dict[str, tuple[int, Planned]] = {}
    for arm in study.arms:
        for place, planned in planner.expand(arm):
            runs.setdefault(planned.run.digest, (place, planned))
    return [planned for _, planned in sorted(runs.values(), key=lambda run: run[0])]


class _Planner:
    """Reads each grid point as `fit` would. The slow checks run once for each distinct setting."""

    def __init__(self, origin: str, sweep_dir: Path, defaults: Flags, here: bool) -> None:
        self._origin, self._sweep_dir, self._defaults, self._here = origin, sweep_dir, defaults, here
        self._load = DataCache(size=2)
        self._data_facts: dict[str, tuple[str, int | None]] = {}
        self._memory: dict[str, int] = {}

    def expand(self, arm: Arm) -> Iterator[tuple[int, Planned]]:
        """Each run, with its seed's place in the list of seeds."""
        axes = {flag: values for flag, values in arm.axes.items() if flag != SEED}
        for point in _points(axes):
            config = self._read(arm, point)
            varied = [_label(flag, value) for flag, value in point.items() if len(axes[flag]) > 1]
            label = ",".join([config.name, *varied])
            try:
                fingerprint, memory = self._check(config)
                identity = Identity.of(config, fingerprint)
            except InputError as error:
                raise InputError(f"{self._origin}, run {label}: {error}") from None
            flags = config.chosen
            for place, seed in enumerate(map(checked_seed, arm.axes.get(SEED, [config.seed_everything]))):
                seeded = replace(identity, settings=identity.settings | {SEED: seed})
                digest = seeded.settings_digest(config.defaults)
                folder = self._sweep_dir / f"{folder_name(label)},seed={seed},{digest}"
                run = SweptRun(folder, digest, flags, seed, identity.code)
                yield place, Planned(run, seeded, config.defaults, memory)

    def _read(self, arm: Arm, point: Flags) -> RunConfig:
        layers = [Layer(self._defaults), *arm.layers, Layer(flatten(point), self._origin), *arm.overrides]
        for flag, cause in _NOT_IN_A_SWEEP.items():
            require(not any(layer.flags.get(flag) for layer in layers), f"a sweep takes no --{flag}: {cause}")
        config = complete_config(layers)
        for name in ("strategy", "devices", "num_nodes"):
            require(
                getattr(config.trainer, name) in ("auto", 1),
                "a sweep gives each run one device, and uses every GPU by itself: "
                f"leave out --trainer.{name}, and see --workers and --slurm.jobs",
            )
        return config

    def _check(self, config: RunConfig) -> tuple[str, int]:
        """Refuse what `fit` would, and return the data's fingerprint and the run's memory."""
        if (of_data := repr((config.task, config.data))) not in self._data_facts:
            data = self._load(config)
            self._data_facts[of_data] = data.fingerprint, data.batches_per_epoch
        fingerprint, batches = self._data_facts[of_data]
        forecasts(config, config.trainer.length(batches))
        classes = [list(optimizer.paths()) for optimizer in config.optimizers]
        patterns = [group.match for group in config.groups.values()]
        if (kind := repr((of_data, config.model, config.trainer, classes, patterns))) not in self._memory:
            trainer, data = (
                build_trainer(config if self._here else on_any_machine(config)),
                self._load(config),
            )
            task = build_task(config, data)
            self._memory[kind] = 0
            # A CUDA context here would last for the whole sweep. Each worker checks its own device.
            if self._here and trainer.strategy.root_device.type == "cpu":
                activations = require_fits_machine(config, task, data, trainer)
                weights = sum(param.nbytes for param in task.parameters())
                self._memory[kind] = activations + _COPIES_OF_WEIGHTS * weights
        return fingerprint, self._memory[kind]


def _points(axes: Axes) -> Iterator[Flags]:
    return (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))


def _label(flag: str, value: Any) -> str:
    section, _, rest = flag.partition(".")
    name = _SHORT_NAMES.get(flag, rest if section == "groups" else flag.rpartition(".")[2])
    return f"{name}={value:.4g}" if type(value) is float else f"{name}={value}"
