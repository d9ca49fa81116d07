"""Runs of the tiny network on a GPU, and how two of them are compared."""

import random
from contextlib import contextmanager

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.running import checkpoint, curves, fit, result

CUDA = ["--trainer.accelerator", "cuda"]
FLOAT32 = ["--trainer.precision", "32-true"]
EAGER = ["--model.cuda_graph", "false"]
ASKED = ["--model.cuda_graph", "true"]
# A learning rate that changes at every step, and all steps logged, show whatever a graph has frozen.
WATCHED = [
    *(*CUDA, "--trainer.deterministic", "true", "--trainer.max_epochs", 2),
    *("--schedule.interval", "step", "--trainer.log_every_n_steps", 1),
]


def assert_close_runs(one, other):
    weights = [checkpoint(folder)["state_dict"] for folder in (one, other)]
    torch.testing.assert_close(*weights, rtol=1e-5, atol=1e-6)
    assert curves(one).keys() == curves(other).keys()
    for tag, points in curves(one).items():
        assert dict(points) == pytest.approx(dict(curves(other)[tag]), rel=1e-4, nan_ok=True), tag


def assert_gives_the_eager_run(*flags, execution="captured"):
    for folder, path in {"run": [], "eager": EAGER}.items():
        random.seed(0)
        fit(folder, *WATCHED, *flags, *path)
    assert_close_runs("run", "eager")
    assert (result("run")["execution"], result("eager")["execution"]) == (execution, "eager")


@contextmanager
def activity_of_each_step(activity):
    """A list that gains the simulated device's operations and waits at the end of each optimizer step."""
    steps = []

    def close_step(*_):
        steps.append({"operations": dict(activity.operations), "waits": dict(activity.waits)})
        activity.operations.clear()
        activity.waits.clear()

    with register_optimizer_step_post_hook(close_step):
        yield steps
