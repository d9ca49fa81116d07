"""What a run prints: a few opening lines, its progress, and how it ended."""

import shlex
import sys
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from wdd.decay.forecast import Forecast
from wdd.decay.wording import line
from wdd.progress import progress_bar
from wdd.runs.folder import LOGS_FOLDER, Result, RunFolder
from wdd.training.devices import device_name
from wdd.training.history import History
from wdd.training.module import Classifier

_SECONDS_BETWEEN_LINES = 5


class Console(Callback):
    """Opens the run, then shows a bar on a terminal, or a line every few seconds in a log file."""

    def __init__(self, forecast: Forecast | None, history: History, show_progress: bool) -> None:
        self._forecast, self._history = forecast, history
        self._show_lines = show_progress and not sys.stdout.isatty()
        self._bar = progress_bar(visible=show_progress)
        self._task = self._bar.add_task("", start=False)
        self._last_line = -float("inf")

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        print("\n".join(self._opening(trainer, pl_module)), flush=True)
        self._bar.reset(self._task, total=pl_module.length.total_steps, completed=trainer.global_step)
        self._bar.start()
        self._bar.console.show_cursor()  # or a second Ctrl-C would leave the terminal without one

    def _opening(self, trainer: Trainer, module: Classifier) -> list[str]:
        groups = trainer.optimizers[0].param_groups
        total = sum(param.numel() for param in module.parameters())
        decayed = sum(
            p.numel() for g in groups if g.get("weight_decay") for p in g["params"] if p.requires_grad
        )
        data, length = module.data, module.length
        height, width = data.train.images.shape[1:3]
        resumed = f", resuming at step {trainer.global_step:,}" if trainer.global_step else ""
        lines = {
            "weights": f"{decayed:,} of {total:,} decayed, in {module.flags['model.network']}",
            "data": f"{len(data.train):,} training and {len(data.test):,} test images of {height}×{width}, "
            f"{len(data.classes)} classes",
            "steps": f"{length.total_steps:,}, {length.steps_per_epoch:,} an epoch{resumed}",
            "device": f"{device_name(module.device, trainer.world_size)}, precision {trainer.precision}",
        }
        rule = (
            self._forecast.lines() if self._forecast else [line("rule", f"{module.flags['optimizer']}'s own")]
        )
        return [*rule, *(line(label, text) for label, text in lines.items())]

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        self._bar.update(self._task, completed=trainer.global_step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        row = self._history.epochs[-1]
        formats = {
            "train/loss": "loss {:.3f}",
            "test/error": "test error {:.2%}",
            "decay/effective": "factor {:.3g}",
        }
        values = [text.format(row[tag]) for tag, text in formats.items() if tag in row]
        status = "  ".join([f"epoch {len(self._history.epochs)}", *values])
        self._bar.update(self._task, description=status)
        ends = trainer.global_step == pl_module.length.total_steps
        if self._show_lines and (ends or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES):
            self._last_line = time.monotonic()
            print(status, flush=True)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._bar.stop()
        if trainer.global_step < (planned := pl_module.length.total_steps):
            print(line("ended", f"by a callback, after {trainer.global_step:,} of {planned:,} steps"))

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._bar.stop()


def print_ending(result: Result, folder: RunFolder, cause: str = "") -> None:
    if result.status == "diverged":
        print(
            line(
                "diverged",
                f"at step {result.diverged_step:,}{cause and ': '}{cause}. There is no test error.",
            )
        )
    else:
        print(line("test error", f"{result.final_test_error:.2%}, after {result.seconds:.0f} s"))
    logs = next((parent for parent in folder.path.parents if parent.name == LOGS_FOLDER), folder.path)
    print(line("folder", f"{folder.path}"))
    print(line("curves", f"tensorboard --logdir {_quoted(logs)}"))
    print(line("", "then open http://localhost:6006/#custom_scalars"))


def print_resume(folder: RunFolder, needs_config: bool) -> None:
    if not folder.checkpoint.exists():
        print("Stopped. Checkpoints are off, so the run cannot be resumed.")
        return
    config = f" --config {_quoted(folder.config)}" if needs_config else ""
    print(f"Stopped. To go on:\n  wdd fit{config} --ckpt_path {_quoted(folder.checkpoint)}")


def _quoted(path: Path) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
