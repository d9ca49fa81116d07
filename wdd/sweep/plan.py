"""Expanding a study into checked runs, each known by its identity."""

import dataclasses
import math
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from wdd.config.arguments import Layer
from wdd.config.flags import Flags, flatten, section, stack
from wdd.data import DataSettings, load_images
from wdd.errors import InputError, require
from wdd.runs.folder import folder_name
from wdd.runs.identity import defining_settings, identity
from wdd.sweep.study import SEED, Arm, Axes, Study
from wdd.sweep.task import Task
from wdd.training.assembly import build_trainer
from wdd.training.checks import check_flags, check_seed
from wdd.training.length import forecast_of, run_length
from wdd.training.module import Classifier
from wdd.training.optimizers import check_optimizer
from wdd.training.setup import Setup, resolve

_SHORT_NAMES = {
    "optimizer.weight_decay": "wd",
    "optimizer.betas.0": "beta1",
    "optimizer.betas.1": "beta2",
    SEED: "seed",
}
# Numbers that `_Planner._check` can vouch for. The others choose a network or a device, or stand for text.
_PLAIN = (
    *("optimizer.", "schedule.", "data.batch_size", "data.train_size", "data.test_size", "data.val_size"),
    *("trainer.max_epochs", "trainer.max_steps", "trainer.gradient_clip_val"),
    *("trainer.accumulate_grad_batches", "trainer.limit_train_batches"),
)
_NOT_IN_A_SWEEP = {
    "run_dir": "each run has a folder of its own, under --trainer.default_root_dir",
    "ckpt_path": "each run resumes from its own checkpoint",
    "trainer.max_time": "stop the sweep with a signal, as `timeout` and --slurm.time do, and run it again",
}
_ANY_MACHINE = Layer({"trainer.accelerator": "cpu", "trainer.precision": 32, "trainer.sync_batchnorm": False})


def plan_runs(study: Study, sweep_dir: Path, precision: str, here: bool) -> list[tuple[Task, Flags]]:
    """Every distinct run, with its defining settings, seed by seed so that a partial sweep covers the grid.

    Args:
        precision: For the runs that do not choose their own.
        here: The runs will use this machine's devices, so those can be checked too.
    """
    planner = _Planner(study.origin, sweep_dir, precision, here)
    runs: dict[str, tuple[int, Task, Flags]] = {}
    for arm in study.arms:
        for run in planner.expand(arm):
            runs.setdefault(run[1].identity, run)
    return [(task, settings) for _, task, settings in sorted(runs.values(), key=lambda run: run[0])]


class _Planner:
    """The parser is too slow to call for each run. It sees each combination of the axes that are not plain
    numbers, and the numbers are then put in place and checked directly."""

    def __init__(self, origin: str, sweep_dir: Path, precision: str, here: bool) -> None:
        self._origin, self._sweep_dir, self._precision, self._here = origin, sweep_dir, precision, here
        self._data_facts = cache(_data_facts)
        self._built: set[str] = set()

    def expand(self, arm: Arm) -> Iterator[tuple[int, Task, Flags]]:
        numeric = {flag: values for flag, values in arm.axes.items() if _are_plain(flag, values)}
        others = {flag: values for flag, values in arm.axes.items() if flag not in numeric and flag != SEED}
        labelled = [flag for flag, values in arm.axes.items() if len(values) > 1 and flag != SEED]
        for choice in _points(others):
            setup = self._resolve(
                arm, choice | {flag: _strictest(values) for flag, values in numeric.items()}
            )
            chosen, seeds = setup.chosen, arm.axes.get(SEED, [setup.flags[SEED]])
            for seed in seeds:
                check_seed(seed)
            for numbers in _points({flag: _typed(flag, values, setup) for flag, values in numeric.items()}):
                flags = stack([numbers], onto=setup.flags)
                label = ",".join(
                    [flags["name"], *(_label(flag, (choice | numbers)[flag]) for flag in labelled)]
                )
                fingerprint = self._check(flags, label)
                changed = {flag: value for flag, value in flags.items() if value is not setup.flags.get(flag)}
                settings = defining_settings(flags)
                for place, seed in enumerate(seeds):
                    seeded = settings | {SEED: seed}
                    digest = identity(seeded, setup.defaults, fingerprint)
                    folder = self._sweep_dir / f"{folder_name(label)},seed={seed},{digest}"
                    yield place, Task(folder, digest, chosen, changed | {SEED: seed}), seeded

    def _resolve(self, arm: Arm, point: Flags) -> Setup:
        layers = [
            Layer({"trainer.precision": self._precision}),
            *arm.layers,
            Layer(flatten(point), self._origin),
            *arm.overrides,
        ]
        for flag, cause in _NOT_IN_A_SWEEP.items():
            require(not any(layer.flags.get(flag) for layer in layers), f"a sweep takes no --{flag}: {cause}")
        setup = resolve(layers)
        flags = setup.flags
        for flag in ("trainer.strategy", "trainer.devices", "trainer.num_nodes"):
            require(
                str(flags[flag]) in ("auto", "1"),
                "a sweep gives each run one device, and uses every GPU by itself: "
                f"leave out --{flag}, and see --workers and --slurm.jobs",
            )
        trainer = build_trainer(setup if self._here else resolve([*layers, _ANY_MACHINE]))
        kind = repr((setup.model, flags["optimizer"], flags["data.source"], flags["data.image_size"]))
        if kind not in self._built:
            module = Classifier(setup, load_images(setup.data))
            module.check(world_size=1)
            # A CUDA context here would last for the whole sweep. Each worker checks its own device.
            if self._here and trainer.strategy.root_device.type == "cpu":
                module.check_device(trainer.strategy.root_device, world_size=1)
            self._built.add(kind)
        return setup

    def _check(self, flags: Flags, label: str) -> str:
        """Refuse what `fit` would, and return the data's fingerprint."""
        try:
            check_flags(flags)
            check_optimizer(flags)
            data = dataclasses.replace(DataSettings(**section(flags, "data")), batch_size=2)
            fingerprint, train_images = self._data_facts(data)
            forecast_of(flags, run_length(flags, train_images))
        except InputError as error:
            raise InputError(f"{self._origin}, run {label}: {error}") from None
        return fingerprint


def _data_facts(settings: DataSettings) -> tuple[str, int]:
    data = load_images(settings)
    return data.fingerprint, len(data.train)


def _points(axes: Axes) -> Iterator[Flags]:
    return (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))


def _are_plain(flag: str, values: list[Any]) -> bool:
    return flag.startswith(_PLAIN) and all(type(v) in (int, float) and math.isfinite(v) for v in values)


def _strictest(values: list[Any]) -> Any:
    """The value to show the parser: a fraction if there is one, which a whole-number flag refuses."""
    return next((value for value in values if value % 1), values[0])


def _typed(flag: str, values: list[Any], setup: Setup) -> list[Any]:
    """The values as the parser would return them."""
    parsed = setup.flags[flag] if flag in setup.flags else setup.flags[flag.rpartition(".")[0]][0]
    takes_both = flag == "trainer.limit_train_batches"  # a count, or a share
    return values if takes_both else [type(parsed)(value) for value in values]


def _label(flag: str, value: Any) -> str:
    name = _SHORT_NAMES.get(flag, flag.rpartition(".")[2])
    return f"{name}={value:.4g}" if type(value) is float else f"{name}={value}"
