"""`wdd sweep` on a CPU: its runs an hour against tuned loops, and its results in either precision."""

import json
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Barrier
from typing import Any

import torch

from benchmarks.commands import time_sweep
from benchmarks.figures import Figures, timed
from benchmarks.training import FLOAT32, image_loop, short_epoch
from wdd.training.process import tuned_process

EPOCHS, STEPS, BATCH_SIZE = 3, 10, 512
_RUNS_A_THREAD = 3


def swept_runs_an_hour(flags: dict[str, Any], runs: int, *arguments: object) -> float:
    """From the start of the first run's training to the end of the last run, so without Python's start."""
    study = {"set": flags | {"trainer.max_epochs": EPOCHS}, "seeds": list(range(runs))}
    with tempfile.TemporaryDirectory() as name:
        time_sweep(Path(name), study, "--trainer.accelerator", "cpu", *arguments)
        began = min(path.stat().st_mtime for path in Path(name).rglob("config.yaml"))
        ended = max(path.stat().st_mtime for path in Path(name).rglob("result.json"))
    return 3600 * runs / (ended - began)


def tuned_runs_an_hour(flags: dict[str, Any], baseline: str, processes: int, threads: int) -> float:
    """From warm epochs alone, as if a run cost nothing to start, compile or record."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        together = manager.Barrier(processes)
        loops = [pool.submit(_warm_epoch, flags, baseline, threads, together) for _ in range(processes)]
        return sum(3600 / (EPOCHS * loop.result()) for loop in loops)


@tuned_process()
def _warm_epoch(flags: dict[str, Any], baseline: str, threads: int, together: Barrier) -> float:
    torch.set_num_threads(threads)
    seconds = []
    try:
        loop = image_loop(baseline, flags, torch.device("cpu"))
        for _ in range(1 + EPOCHS):
            together.wait()
            seconds.append(timed(loop.epoch))
    except Exception:
        together.abort()  # or the other processes would wait for ever
        raise
    return statistics.median(seconds[1:])


def sweep(source: str, device: str) -> Figures:
    """Short runs of the paper's network in float32. `--device` is ignored: see gpu_check.py for a GPU."""
    flags, threads = {"data.source": source} | short_epoch(STEPS, BATCH_SIZE), torch.get_num_threads()
    default = swept_runs_an_hour(flags, _RUNS_A_THREAD * threads)
    yield "wdd", round(default)
    yield "wdd_1_worker", round(swept_runs_an_hour(flags, _RUNS_A_THREAD * threads, "--workers", 1))
    tuned = []
    for processes in (count for count in range(1, threads + 1) if threads % count == 0):
        for baseline in FLOAT32:
            tuned.append(tuned_runs_an_hour(flags, baseline, processes, threads // processes))
            yield f"{baseline}_{processes}_at_a_time", round(tuned[-1])
    yield "times_as_fast_as_tuned", round(default / max(tuned), 2)


def precisions(source: str, device: str, flags: dict[str, Any] | None = None) -> dict[str, list[float]]:
    """Each seed's test error after five of the paper's epochs. It needs no quiet machine."""
    errors: dict[str, list[float]] = {"32-true": [], "bf16-mixed": []}
    study = {
        "set": {"trainer.max_epochs": 5} | (flags or {}),
        "grid": {"trainer.precision": list(errors)},
        "seeds": [0, 1, 2],
    }
    with tempfile.TemporaryDirectory() as name:
        time_sweep(Path(name), study, "--data.source", source, "--trainer.accelerator", device)
        for path in sorted(Path(name).rglob("result.json")):
            result = json.loads(path.read_text())
            errors[result["precision"]].append(result["final_test_error"])
    return errors
