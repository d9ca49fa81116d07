"""Each interface on a small and a large job. Ten times the job should take at most ten times as long."""

import io
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import nn

import wdd
from benchmarks.commands import time_sweep, time_wdd
from benchmarks.figures import Figures, timed
from tests.report.synthetic import arm, settings, write_sweep


def _timed_quietly(work: Callable[[], object]) -> float:
    with redirect_stdout(io.StringIO()):
        return timed(work)


def _training(tensors: int, grouped: bool) -> tuple[torch.optim.Optimizer, nn.Module]:
    """A model with this many tensors and gradients, and an AdamW that has one group or one for each."""
    model = nn.Sequential(
        *(layer for _ in range(tensors // 4) for layer in (nn.Linear(16, 16), nn.LayerNorm(16)))
    )
    for param in model.parameters():
        param.grad = torch.randn_like(param)
    params = [{"params": param} for param in model.parameters()] if grouped else model.parameters()
    return torch.optim.AdamW(params, weight_decay=0.1, fused=True), model


def _watch(tensors: int, folder: Path, grouped: bool = False) -> float:
    """What watching adds to the first 51 steps, of which two are logged."""
    optimizer, model = _training(tensors, grouped)

    def train() -> None:
        for _ in range(51):
            optimizer.step()

    def train_watched() -> None:
        with wdd.watch(optimizer, model, log=lambda tags, step: None, per_layer=True):
            train()

    optimizer.step()
    return _timed_quietly(train_watched) - _timed_quietly(train)


def _audit(tensors: int, folder: Path, grouped: bool = False) -> float:
    training = _training(tensors, grouped)
    return _timed_quietly(lambda: print(wdd.audit(*training)))


def _fit(epochs: int, folder: Path) -> float:
    """Epochs of one step of a tiny GPT, so that nearly all the time is `wdd.fit`'s own."""
    (folder / "text").write_text("to be or not " * 99)
    flags = {"data.source": str(folder / "text"), "data.context": 8, "data.test_size": 16}
    flags |= {"model.network_args.layers": 1, "model.network_args.width": 8, "schedule.warmup_steps": 0}
    flags |= {"trainer.max_steps": epochs, "trainer.val_check_interval": 1, "run_dir": str(folder / "run")}
    return _timed_quietly(partial(wdd.fit, "gpt.yaml", flags))


def _explain(restarts: int, folder: Path) -> float:
    run = ["--lr", 1e-3, "--weight_decay", 1e-2, "--epochs", 2 * restarts, "--steps_per_epoch", 98]
    return time_wdd("explain", "--decay", "fixed", *run, "--schedule.restart_epochs", 2)


def _plan(points: int, folder: Path) -> float:
    grid = {
        "optimizer.lr": {"from": 1e-5, "to": 1e-2, "points": points // 10},
        "optimizer.weight_decay": {"from": 1e-5, "to": 1e-2, "points": 10},
    }
    return time_sweep(folder, {"grid": grid, "seeds": [0]}, "--dry_run", "--data.source", "digits")


def _report_arms(arms: int, folder: Path) -> float:
    """Each arm has two learning rates and three seeds."""
    runs = [
        run
        for index, lr in product(range(arms), (1e-3, 1e-2))
        for run in arm(
            f"arm{index}",
            [0.2 + lr + (index + seed * (1 + index % 3)) / 5000 for seed in range(3)],
            lr=lr,
            optimizer__eps=1e-8 * (1 + index),
        )
    ]
    return time_wdd("report", write_sweep(folder, runs))


def _report_runs(runs: int, folder: Path) -> float:
    """Two rules on a grid, with five seeds and 100 epochs."""
    cells = product(("l2", "decoupled"), range(runs // 100), range(10), range(5))
    finished = [
        (settings(rule, 1e-4 * 1.4**a, 1e-4 * 2**b, seed), 0.2 + (a + b + seed) / 500)
        for rule, a, b, seed in cells
    ]
    return time_wdd("report", write_sweep(folder, finished, epochs=100))


# A function of a size and an empty folder that gives seconds, and the large size.
JOBS: dict[str, tuple[Callable[[int, Path], float], int]] = {
    "watch_tensors": (_watch, 5000),
    "watch_groups": (partial(_watch, grouped=True), 5000),
    "audit_tensors": (_audit, 5000),
    "audit_groups": (partial(_audit, grouped=True), 5000),
    "fit_epochs": (_fit, 1000),
    "explain_restarts": (_explain, 50_000),
    "plan_points": (_plan, 20_000),
    "report_arms": (_report_arms, 200),
    "report_runs": (_report_runs, 2000),
}


def seconds_of(job: str, size: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return JOBS[job][0](size, Path(folder))


def scaling(source: str, device: str) -> Figures:
    """Seconds by size, measured once. Commands start a new process, and calls find their imports done."""
    for job in ("watch_tensors", "audit_tensors", "fit_epochs"):
        seconds_of(job, 4)
    for job, (_, large) in JOBS.items():
        yield job, {size: round(seconds_of(job, size), 3) for size in (large // 10, large)}
