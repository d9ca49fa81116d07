"""The manual's regression gets `fit`, resume, `test`, `sweep` and `report` with no other code."""

import shlex
from pathlib import Path

import pandas as pd
import pytest
import torch

from tests.running import assert_same_run, blocks, checkpoint, result, save_files_of, wdd

FIT = ["fit", "--config", "regression.yaml"]


@pytest.fixture(autouse=True)
def example(workplace):
    save_files_of("docs/tasks.md")


def test_the_manuals_commands_run():
    for command in blocks("docs/tasks.md", "sh")[-1].splitlines():
        assert wdd(*shlex.split(command)[1:]) == 0
    alone = result("lightning_logs/regression/version_0")
    (swept,) = Path("lightning_logs/rules").glob("adamw,seed=0,*")
    assert (alone["identity"], alone["final_test_metric"]) == tuple(
        map(result(swept).get, ("identity", "final_test_metric"))
    )
    (row,) = pd.read_csv("lightning_logs/rules/report/comparisons.csv").itertuples()
    assert (row.method, row.baseline) == ("fixed", "adamw")
    assert row.low < row.difference < row.high


def test_its_metric_is_that_of_its_weights(capsys):
    assert wdd(*FIT, "--run_dir", "run", "--data.noise", 0.1, "--model.network_args.width", 32) == 0
    from regression import Regression

    torch.manual_seed(0)
    inputs = torch.randn(1256, 4)[:1000]
    model = Regression.load_from_checkpoint("run/checkpoints/last.ckpt")
    error = (model(inputs) - inputs.sin().sum(1, keepdim=True)).abs().mean().item()
    assert (result("run")["metric"], result("run")["final_test_metric"]) == (
        "mae",
        pytest.approx(error, rel=1e-5),
    )
    assert wdd("test", "--ckpt_path", "run/checkpoints/last.ckpt", "--task", "regression.Regression") == 0
    assert f"{error:.3f}"[:-1] in capsys.readouterr().out.splitlines()[-2]


def test_it_resumes_exactly(capsys):
    assert wdd(*FIT, "--run_dir", "unbroken") == 0
    assert wdd(*FIT, "--run_dir", "run", "--trainer.max_time", "{microseconds: 1}") == 124
    assert checkpoint("run")["global_step"] == 1
    assert wdd(*shlex.split(capsys.readouterr().out.splitlines()[-1])[1:], "--trainer.max_time", "null") == 0
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ("def loss", "def cost", "needs a method loss"),
        ("def score", "def mark", "needs a method score"),
        ("def load_data", "def data", "load_data"),
        ("def make_network", "def network_of", "make_network"),
        ("outputs, targets)\n\n", "outputs, targets, reduction='none')\n\n", "one number"),
        ("(wdd.Task)", "", "not a subclass of wdd.Task"),
        ("@dataclass(frozen=True)", "", "@dataclass"),
    ],
)
def test_a_task_that_lacks_a_part_is_refused_by_name(capsys, before, after, cause):
    Path("regression.py").write_text(Path("regression.py").read_text().replace(before, after))
    assert wdd(*FIT) == 2
    assert cause in capsys.readouterr().err
