"""The CPU time of a step that replays a CUDA graph, which no faster GPU can cut. It needs no GPU.

The real `wdd fit` trains the paper's network through the captured path, monitors on. The graph's replay and
the optimizer's kernels do nothing, and a batch has two images, so what is left is Lightning's and wdd's own
Python. CUDA's cost for each of a step's dozen launches is not in it.
"""

import statistics
import time
from itertools import pairwise
from typing import Any
from unittest import mock

import torch

from benchmarks.figures import spread
from benchmarks.fitting import fit_quietly
from wdd.training.capture import Execution, passes


class _IdleGraph:
    def __init__(self) -> None:
        self.replays: list[float] = []

    def replay(self) -> None:
        self.replays.append(time.perf_counter())


def _nothing(*args: Any, **kwargs: Any) -> None: ...


def host(source: str, device: str, steps: int = 500, rounds: int = 7) -> dict[str, Any]:
    """Each round is an epoch, and gives the median time from one replay to the next."""
    graphs: list[_IdleGraph] = []

    def record(work: Any, *args: Any) -> Any:
        graphs.append(_IdleGraph())
        return graphs[-1], work()

    with (
        mock.patch.object(Execution, "on_fit_start", Execution._capture_if_safe),  # on a CPU too
        mock.patch.object(torch.nn.Parameter, "is_cpu", False),  # the optimizer then takes a GPU's branches
        mock.patch.object(passes, "record", record),
        mock.patch.object(torch.cuda, "Stream", _nothing),
        mock.patch.multiple(torch, _fused_adamw_=_nothing, _foreach_add_=_nothing),
    ):
        sizes = {"data.train_size": 2 * steps, "data.test_size": 10, "data.batch_size": 2}
        fit_quietly(
            {"data.source": "digits", "trainer.accelerator": "cpu", "trainer.max_epochs": rounds} | sizes
        )
    replays = graphs[0].replays
    epochs = [replays[start : start + steps] for start in range(0, len(replays), steps)]
    medians = (statistics.median(after - before for before, after in pairwise(each)) for each in epochs)
    return {"steps": len(replays), "milliseconds_a_step": spread(1000 * median for median in medians)}
