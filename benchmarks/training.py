"""Epochs of `wdd fit`, with its monitors on, timed in turn with the stock loops of baselines.py."""

import pkgutil
import random
import statistics
import tempfile
import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import lightning
import torch
from torch import nn

import wdd
from benchmarks.baselines import Plain, Tuned, TunedText
from benchmarks.figures import Figures, ratio, spread, timed
from benchmarks.fitting import fit_quietly
from wdd.data import ImageSettings, Place, TextSettings, load_images, load_text
from wdd.decay.rules import RULES

# The arguments of each tuned loop. A case is compared with the fastest of those that it names.
TUNED = {
    "tuned_eager": {},
    "tuned_compiled": {"compiled": True},
    "tuned_eager_bfloat16": {"bfloat16": True},
    "tuned_compiled_bfloat16": {"compiled": True, "bfloat16": True},
}
FLOAT32 = ("tuned_eager", "tuned_compiled")
BFLOAT16 = {"trainer.precision": "bf16-mixed"}
CIFAR_STEM = {"model.network_args.stem": "cifar", "data.batch_size": 128}
_VIT = {"image_size": 32, "patch_size": 4, "num_layers": 4, "num_heads": 4, "hidden_dim": 192, "mlp_dim": 768}
SMALL_VIT = {"model.network": "torchvision.models.VisionTransformer", "data.batch_size": 128} | {
    f"model.network_args.{name}": value for name, value in _VIT.items()
}


@dataclass(frozen=True)
class Case:
    """`steps` cuts an epoch to that many batches. For `text`, they are the steps between two evaluations."""

    flags: dict[str, Any] = field(default_factory=dict)
    baselines: tuple[str, ...] = FLOAT32
    steps: int | None = None
    rounds: int = 3
    denormals: bool = False
    text: bool = False


class TakeTurns(lightning.Callback):
    """Runs an epoch of each baseline between two of wdd's. They share its threads and allocator."""

    case: ClassVar[Case]
    flags: ClassVar[dict[str, Any]]
    seconds: ClassVar[dict[str, list[float]]]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        build = _text_loop if self.case.text else image_loop
        self._loops = {name: build(name, self.flags, pl_module.device) for name in self.case.baselines}

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.current_epoch:
            self.on_train_end(trainer, pl_module)
        if self.case.denormals and trainer.current_epoch:
            _make_denormal(trainer.optimizers[0])
        for name, loop in self._loops.items():
            self.seconds[name].append(timed(loop.epoch))  # it reads its score, so waits for the device
        self._began = time.perf_counter()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.seconds["wdd"].append(time.perf_counter() - self._began)


def _section(flags: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {flag.removeprefix(prefix): value for flag, value in flags.items() if flag.startswith(prefix)}


def image_loop(name: str, flags: dict[str, Any], device: torch.device) -> Plain | Tuned:
    data = load_images(ImageSettings(**_section(flags, "data.")))
    train, test = ((split.images.expand(-1, -1, -1, 3), split.labels) for split in (data.train, data.test))
    arguments = (
        *train,
        *test,
        data.settings.batch_size,
        partial(_stock_network, flags, data.num_outputs),
        device,
    )
    return Tuned(*arguments, **TUNED[name]) if name in TUNED else Plain(*arguments)


def _text_loop(name: str, flags: dict[str, Any], device: torch.device) -> TunedText:
    """`wdd.gpt` is made of stock layers. Only `fit` gives it other kernels."""
    data = load_text(TextSettings(**_section(flags, "data.")))
    test = torch.cat([torch.cat([x, y[:, -1:]], dim=1) for x, y, _ in data.held_out_batches(Place())])
    train, steps = torch.from_numpy(data.train.values).long(), flags["trainer.val_check_interval"]
    network = partial(wdd.gpt, data.num_outputs, data.settings.context)
    return TunedText(train, test, steps, data.settings.batch_size, network, device, **TUNED[name])


def _stock_network(flags: dict[str, Any], classes: int) -> nn.Module:
    arguments = _section(flags, "model.network_args.")
    stem = arguments.pop("stem", None)
    name = flags.get("model.network", "torchvision.models.resnet18")
    network = pkgutil.resolve_name(name)(num_classes=classes, **arguments)
    if stem == "cifar":
        network.conv1, network.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    return network


@torch.no_grad()
def _make_denormal(optimizer: torch.optim.Optimizer) -> None:
    """Make denormal the weights that have no loss gradient, and their moments, as a long L2 run does."""
    denormal = torch.tensor(1000, dtype=torch.int32).view(torch.float32)
    for param, state in optimizer.state.items():
        if param.shape[1:] == (512, 3, 3):  # on a 1×1 map, all but the centre tap
            for tensor in (param, state["exp_avg"], state["exp_avg_sq"]):
                centre = tensor[:, :, 1, 1].clone()
                tensor.copy_(denormal)[:, :, 1, 1] = centre


def short_epoch(steps: int, batch_size: int) -> dict[str, int]:
    """The flags for an epoch of this many batches, and a test pass of a fifth as many, as in CIFAR-10."""
    images = steps * batch_size
    return {"data.batch_size": batch_size, "data.train_size": images, "data.test_size": images // 5}


def time_case(case: Case, source: str, device: str) -> dict[str, Any]:
    """Seconds an epoch, and how many times as fast as each baseline wdd is."""
    # The first epochs compile, record graphs and grow the heap, and wdd's first one saves a checkpoint.
    warm_up = 3 if device == "cuda" else 1
    flags = {
        "data.source": source,
        "trainer.accelerator": device,
        # The clock runs through the baselines' turns too, and would make wdd save in every one of its own.
        "checkpoint_seconds": 3600,
    }
    epochs = warm_up + case.rounds
    if case.text:
        flags |= {"trainer.max_steps": epochs * case.steps, "trainer.val_check_interval": case.steps}
    else:
        flags["trainer.max_epochs"] = epochs
    if case.steps and not case.text:
        flags |= short_epoch(case.steps, case.flags.get("data.batch_size", 512))
    flags |= case.flags | {"trainer.callbacks": f"{__name__}.TakeTurns"}
    TakeTurns.case, TakeTurns.seconds = case, {name: [] for name in ("wdd", *case.baselines)}
    TakeTurns.flags = flags
    torch.compiler.reset()
    fit_quietly(flags, "gpt.yaml" if case.text else "adamw.yaml")
    seconds = {name: values[warm_up:] for name, values in TakeTurns.seconds.items()}
    return {
        "fastest_baseline": min(case.baselines, key=lambda name: statistics.median(seconds[name])),
        "times_as_fast_as": {name: ratio(seconds[name], seconds["wdd"]) for name in case.baselines},
        "seconds": {name: spread(values) for name, values in seconds.items()},
    }


def _in_both_precisions(case: Case) -> dict[str, Case]:
    """float32 is compared with float32, and `bf16-mixed` with the fastest loop in either precision."""
    return {"float32": case, "bfloat16": replace(case, flags=case.flags | BFLOAT16, baselines=tuple(TUNED))}


def epoch(source: str, device: str) -> Figures:
    """The paper's epoch, 98 steps and a test pass, against the tuned loop that wins on short epochs."""
    for name, case in _in_both_precisions(Case(steps=5)).items():
        short = time_case(case, source, device)
        yield f"{name}/short", short
        yield name, time_case(Case(case.flags, (short["fastest_baseline"],)), source, device)


def cifar_stem(source: str, device: str) -> Figures:
    yield "bfloat16", time_case(Case(CIFAR_STEM | BFLOAT16, tuple(TUNED), steps=5), source, device)


def transformers(source: str, device: str) -> Figures:
    """`gpt.yaml` trains on random characters of Shakespeare's 65 kinds, with its share of held-out tokens."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "text.txt")
        path.write_bytes(bytes(random.Random(0).choices(range(32, 97), k=10**6)))
        for name, case in _in_both_precisions(Case({"data.test_size": 22_300}, steps=100, text=True)).items():
            yield f"gpt/{name}", time_case(case, str(path), device)
    yield "small_vit/float32", time_case(Case(SMALL_VIT, steps=5), source, device)


def plain(source: str, device: str) -> Figures:
    """The paper's epoch against the authors' loop."""
    yield "float32", time_case(Case(baselines=("plain",)), source, device)


def rules(source: str, device: str) -> Figures:
    """Each rule on a tenth of the paper's epoch, and L2 late in training."""
    cases = {name: {"optimizer.decay": name, "optimizer.weight_decay": 1e-5} for name in RULES}
    for name, flags in (cases | {"l2_late": cases["l2"]}).items():
        case = Case(flags, ("tuned_eager",), steps=10, denormals=name == "l2_late")
        yield name, time_case(case, source, device)


def shapes(source: str, device: str) -> Figures:
    """Other ResNets, images and batches, in float32."""
    cases = {
        "cifar_stem": (CIFAR_STEM, 5),
        "28_pixels": ({"data.image_size": 28}, 5),
        "64_pixels": ({"data.image_size": 64, "data.batch_size": 128}, 5),
        "batch_128": ({"data.batch_size": 128}, 15),
        "batch_2048": ({"data.batch_size": 2048}, 2),
        "resnet34": ({"model.network": "torchvision.models.resnet34", "data.batch_size": 256}, 5),
    }
    for name, (flags, steps) in cases.items():
        yield name, time_case(Case(flags, steps=steps), source, device)
