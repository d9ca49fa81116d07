"""What the two monitors add to training.

Epochs with and without the monitors take turns within one fit. Their ratio is the direct measure, but a 1%
difference drowns in the noise of so few epochs. So the time inside the monitors' hooks is taken as well.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import lightning
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn

import wdd
from benchmarks.figures import spread

_INTERVAL = 50
_HOOKS = (
    "on_train_batch_start",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_train_epoch_end",
)


class _Module(lightning.LightningModule):
    def __init__(self, network: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        self.network, self._optimizer = network, optimizer

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        # A new lr at every step is the most work for the monitors.
        scheduler = torch.optim.lr_scheduler.ExponentialLR(self._optimizer, 0.999)
        return [self._optimizer], [{"scheduler": scheduler, "interval": "step"}]


class _Alternator(lightning.Callback):
    """Gives the trainer the monitors in every other epoch, and times the epochs and the monitors' hooks."""

    def __init__(self, monitors: list[lightning.Callback]) -> None:
        self._monitors = monitors
        self._began = self._in_hooks = 0.0
        self.epochs: list[tuple[float, float]] = []
        for monitor in monitors:
            for hook in _HOOKS:
                setattr(monitor, hook, self._timed(getattr(monitor, hook)))

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        trainer.callbacks = [*self._monitors, self] if trainer.current_epoch % 2 == 0 else [self]
        self._began, self._in_hooks = time.perf_counter(), 0.0

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self.epochs.append((time.perf_counter() - self._began, self._in_hooks))

    def _timed(self, hook: Callable[..., None]) -> Callable[..., None]:
        def timed(*args: Any) -> None:
            began = time.perf_counter()
            hook(*args)
            self._in_hooks += time.perf_counter() - began

        return timed


def _overhead(module: _Module, batch: tuple[Tensor, Tensor], pairs: int) -> dict[str, Any]:
    monitors: list[lightning.Callback] = [wdd.callbacks.WeightDecayMonitor(), wdd.callbacks.NormMonitor()]
    clock = _Alternator(monitors)
    with tempfile.TemporaryDirectory() as folder:
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=2 * pairs,
            log_every_n_steps=_INTERVAL,
            logger=TensorBoardLogger(folder),
            callbacks=[*monitors, clock],
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, torch.utils.data.DataLoader([batch] * _INTERVAL, batch_size=None))  # type: ignore[arg-type]
    monitored, plain = clock.epochs[::2], [seconds for seconds, _ in clock.epochs[1::2]]
    return {
        "epoch_pairs": pairs,
        "seconds_per_step": statistics.median(plain) / _INTERVAL,
        "percent_in_hooks": spread([100 * hooks / (seconds - hooks) for seconds, hooks in monitored]),
        "percent_end_to_end": spread(
            [100 * (seconds / base - 1) for (seconds, _), base in zip(monitored, plain, strict=True)]
        ),
    }


def monitors(source: str, device: str) -> dict[str, Any]:
    """The monitors' cost in percent, on a CPU. An epoch is 50 steps, of which the first and last are logged.

    The ResNet's batch of 64 is an eighth of the paper's, which makes the monitors' share larger.
    """
    torch.manual_seed(0)
    resnet = wdd.resnet18().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = torch.randn(64, 3, 32, 32).to(memory_format=torch.channels_last)
    pairs = [(nn.Linear(16, 16), nn.LayerNorm(16)) for _ in range(250)]
    deep = nn.Sequential(*(layer for pair in pairs for layer in pair))
    own = wdd.Adam(resnet.parameters(), weight_decay=0.1)
    foreign = torch.optim.AdamW(deep.parameters(), weight_decay=0.1, fused=True)
    labels = torch.arange(64) % 10
    return {
        "resnet18": _overhead(_Module(resnet, own), (images, labels), pairs=4),
        "tensors_1000": _overhead(_Module(deep, foreign), (torch.randn(64, 16), labels), pairs=7),
    }
