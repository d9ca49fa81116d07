"""What a run prints: a few opening lines, its progress, and how it ended."""

import shlex
import sys
import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from wdd.config.flags import Flags
from wdd.config.groups import group_settings
from wdd.config.run import MAIN_GROUP, RunConfig
from wdd.data.base import Data
from wdd.decay.forecast import Forecast
from wdd.decay.wording import line, number
from wdd.progress import progress_bar
from wdd.runs.folder import LOGS_FOLDER, Result, RunFolder
from wdd.training.devices import device_name
from wdd.training.epochs import EpochLog
from wdd.training.resume.trust import is_inert

_SECONDS_BETWEEN_LINES = 5


class Console(Callback):
    """Opens the run, then shows a bar on a terminal, or a line every few seconds in a log file."""

    def __init__(
        self, config: RunConfig, data: Data, forecasts: dict[str, Forecast | None], epochs: EpochLog
    ) -> None:
        self._config, self._data, self._forecasts, self._epochs = config, data, forecasts, epochs
        self._total_steps = epochs.length.total_steps
        self._bar = progress_bar(visible=False)
        self._last_line = -float("inf")

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        print("\n".join(self._opening(trainer, pl_module)), flush=True)
        shows_progress = (
            self._config.trainer.enable_progress_bar is not False and not trainer.progress_bar_callback
        )
        self._show_lines = shows_progress and not sys.stdout.isatty()
        self._bar = progress_bar(visible=shows_progress)
        self._row = self._bar.add_task("", total=self._total_steps, completed=trainer.global_step)
        self._bar.start()
        self._bar.console.show_cursor()  # or a second Ctrl-C would leave the terminal without one

    def _opening(self, trainer: Trainer, task: Any) -> list[str]:
        config, length, groups = self._config, self._epochs.length, trainer.optimizers[0].param_groups
        total = sum(param.numel() for param in task.parameters())
        decayed = sum(_size(group) for group in groups if group.get("weight_decay"))
        spacing = "scored every {:,}" if length.counts_steps else "{:,} an epoch"
        resumed = f", resuming at step {trainer.global_step:,}" if trainer.global_step else ""
        forecast = self._forecasts[MAIN_GROUP]
        return [
            *(forecast.lines() if forecast else [line("rule", f"{config.optimizers[0].path}'s own")]),
            line("weights", f"{decayed:,} of {total:,} decayed, in {config.model.network or config.task}"),
            *(self._group_line(group) for group in groups if config.groups),
            *(line(label, text) for label, text in self._data.summary.items()),
            line("steps", f"{length.total_steps:,}, {spacing.format(length.steps_per_epoch)}{resumed}"),
            line("device", f"{device_name(task.device, trainer.world_size)}, precision {trainer.precision}"),
        ]

    def _group_line(self, group: dict[str, Any]) -> str:
        settings = group_settings(self._config)
        optimizer = settings.get(group["name"].removesuffix("_exempt"), settings[MAIN_GROUP]).optimizer
        numbers = f"peak lr {number(group['initial_lr'])}, λ = {number(group.get('weight_decay', 0))}"
        rule = f"{optimizer.path}, {optimizer.rule.name}" if optimizer.rule else optimizer.path
        return line("group", f"{group['name']}: {_size(group):,} weights, {numbers}, {rule}")

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        self._bar.update(self._row, completed=trainer.global_step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        row, metric = self._epochs.rows[-1], pl_module.metric
        place = (
            f"step {trainer.global_step:,}"
            if self._epochs.length.counts_steps
            else f"epoch {row['epoch'] + 1}"
        )
        values = [place, f"train loss {row['train/loss']:.3f}"]
        if f"test/{metric}" in row:
            values.append(f"test {metric} {score_text(metric, row[f'test/{metric}'])}")
        if "decay/effective" in row:
            values.append(f"decay factor {number(row['decay/effective'])}")
        status = "  ".join(values)
        self._bar.update(self._row, description=status)
        ends = trainer.global_step == self._total_steps
        if self._show_lines and (ends or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES):
            self._last_line = time.monotonic()
            print(status, flush=True)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._bar.stop()
        if trainer.global_step < (planned := self._total_steps):
            print(line("ended", f"by a callback, after {trainer.global_step:,} of {planned:,} steps"))

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._bar.stop()


def _size(group: dict[str, Any]) -> int:
    return sum(param.numel() for param in group["params"] if param.requires_grad)


def score_text(metric: str, value: float | None) -> str:
    return f"{value:.2%}" if metric == "error" else f"{value:#.5g}"


def print_ending(result: Result, folder: RunFolder, cause: str = "") -> None:
    if result.status == "diverged":
        when = f"at step {result.diverged_step:,}{cause and ': '}{cause}"
        print(line("diverged", f"{when}. There is no test {result.metric}."))
    else:
        score = score_text(result.metric, result.final_test_metric)
        print(line(f"test {result.metric}", f"{score}, after {result.seconds:.0f} s"))
    logs = next((parent for parent in folder.path.parents if parent.name == LOGS_FOLDER), folder.path)
    print(line("folder", str(folder.path)))
    print(line("curves", f"tensorboard --logdir {_quoted(logs)}"))
    print(line("", "then open http://localhost:6006/#wdd"))


def print_resume(folder: RunFolder, stored: Flags) -> None:
    if not folder.checkpoint.exists():
        print("Stopped. Checkpoints are off, so the run cannot be resumed.")
        return
    needs_config = not all(is_inert(flag, value) for flag, value in stored.items())
    config = f" --config {_quoted(folder.config)}" if needs_config else ""
    print(f"Stopped. To go on:\n  wdd fit{config} --ckpt_path {_quoted(folder.checkpoint)}")


def _quoted(path: Path) -> str:
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
