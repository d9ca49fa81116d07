"""Epochs of `wdd fit`, with its monitors on, timed in turn with the stock loops of baselines.py."""

import pkgutil
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import lightning
import torch
from torch import nn

from benchmarks.baselines import Plain, Tuned
from benchmarks.figures import ratio, spread
from benchmarks.fitting import fit_quietly
from wdd.data import ImageSettings, load_images
from wdd.decay.rules import RULES

BASELINES = {"tuned_eager": Tuned, "tuned_compiled": partial(Tuned, compiled=True), "plain": Plain}
TUNED = ("tuned_eager", "tuned_compiled")


@dataclass(frozen=True)
class Case:
    """`steps` cuts an epoch to that many batches, and its test pass to a fifth as many, as in CIFAR-10."""

    flags: dict[str, Any] = field(default_factory=dict)
    baselines: tuple[str, ...] = TUNED
    steps: int | None = None
    rounds: int = 5
    denormals: bool = False


class TakeTurns(lightning.Callback):
    """Runs an epoch of each baseline between two of wdd's. They share its threads and allocator."""

    case: ClassVar[Case]
    flags: ClassVar[dict[str, Any]]
    seconds: ClassVar[dict[str, list[float]]]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        flags = self.flags
        of_data = {flag[len("data.") :]: value for flag, value in flags.items() if flag.startswith("data.")}
        data = load_images(ImageSettings(**of_data))
        splits = [(split.images.expand(-1, -1, -1, 3), split.labels) for split in (data.train, data.test)]
        network = partial(_stock_network, flags, len(data.classes))
        arguments = (*splits[0], *splits[1], data.settings.batch_size, network, pl_module.device)
        self._loops = {name: BASELINES[name](*arguments) for name in self.case.baselines}

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.current_epoch:
            self.on_train_end(trainer, pl_module)
        if self.case.denormals and trainer.current_epoch:
            _age(trainer.optimizers[0])
        for name, loop in self._loops.items():
            self.seconds[name].append(_timed(loop.epoch))
        self._began = time.perf_counter()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.seconds["wdd"].append(time.perf_counter() - self._began)


def _timed(epoch: Callable[[], float]) -> float:
    """Every epoch ends by reading its test error, which waits for the device."""
    began = time.perf_counter()
    epoch()
    return time.perf_counter() - began


def _stock_network(flags: dict[str, Any], classes: int) -> nn.Module:
    name = flags.get("model.network", "torchvision.models.resnet18")
    network = pkgutil.resolve_name(name)(num_classes=classes)
    if flags.get("model.network_args.stem") == "cifar":
        network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return network


@torch.no_grad()
def _age(optimizer: torch.optim.Optimizer) -> None:
    """Make denormal the weights that have no loss gradient, and their moments, as a long L2 run does."""
    denormal = torch.tensor(1000, dtype=torch.int32).view(torch.float32)
    for param, state in optimizer.state.items():
        if param.shape[1:] == (512, 3, 3):  # on a 1×1 map, all but the centre tap
            for tensor in (param, state["exp_avg"], state["exp_avg_sq"]):
                centre = tensor[:, :, 1, 1].clone()
                tensor.copy_(denormal)[:, :, 1, 1] = centre


def time_case(case: Case, source: str, device: str) -> dict[str, Any]:
    """Seconds an epoch, and how many times as fast as each baseline wdd is."""
    # The first epochs compile, record graphs and grow the heap, and wdd's first one saves a checkpoint.
    warm_up = 3 if device == "cuda" else 1
    flags = {
        "data.source": source,
        "trainer.accelerator": device,
        "trainer.max_epochs": warm_up + case.rounds,
        # The clock runs through the baselines' turns too, and would make wdd save in every one of its own.
        "checkpoint_seconds": 3600,
    }
    if case.steps:
        images = case.steps * case.flags.get("data.batch_size", 512)
        flags |= {"data.train_size": images, "data.test_size": images // 5}
    flags |= case.flags | {"trainer.callbacks": f"{__name__}.TakeTurns"}
    TakeTurns.case, TakeTurns.seconds = case, {name: [] for name in ("wdd", *case.baselines)}
    TakeTurns.flags = flags
    torch.compiler.reset()
    fit_quietly(flags)
    seconds = {name: values[warm_up:] for name, values in TakeTurns.seconds.items()}
    rivals = {name: seconds[name] for name in case.baselines if name not in TUNED}
    rivals["tuned"] = min((seconds[name] for name in case.baselines if name in TUNED), key=statistics.median)
    return {
        "times_as_fast_as": {name: ratio(values, seconds["wdd"]) for name, values in rivals.items()},
        "seconds": {name: spread(values) for name, values in seconds.items()},
    }


def epoch(source: str, device: str) -> dict[str, Any]:
    """The paper's epoch: 98 steps and a test pass."""
    return time_case(Case(baselines=tuple(BASELINES)), source, device)


def rules(source: str, device: str) -> dict[str, Any]:
    """Each rule on a tenth of the paper's epoch, and L2 late in training."""
    cases = {name: {"optimizer.decay": name, "optimizer.weight_decay": 1e-5} for name in RULES}
    return {
        name: time_case(
            Case(flags, ("tuned_eager",), steps=10, rounds=3, denormals=name == "l2_late"), source, device
        )
        for name, flags in (cases | {"l2_late": cases["l2"]}).items()
    }


def shapes(source: str, device: str) -> dict[str, Any]:
    """Work that is not the paper's."""
    cases = {
        "cifar_stem": ({"model.network_args.stem": "cifar", "data.batch_size": 128}, 5),
        "28_pixels": ({"data.image_size": 28}, 5),
        "64_pixels": ({"data.image_size": 64, "data.batch_size": 128}, 5),
        "batch_128": ({"data.batch_size": 128}, 15),
        "batch_2048": ({"data.batch_size": 2048}, 2),
        "resnet34": ({"model.network": "torchvision.models.resnet34", "data.batch_size": 256}, 5),
    }
    return {
        name: time_case(Case(flags, steps=steps, rounds=3), source, device)
        for name, (flags, steps) in cases.items()
    }
