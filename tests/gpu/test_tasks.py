"""Tasks other than images go through the same capture."""

from pathlib import Path

import pytest
import torch

import wdd
from tests.gpu.runs import CUDA, EAGER, activity_of_each_step, assert_close_runs
from tests.running import result
from tests.running import wdd as command


class Regression(wdd.Task):
    @classmethod
    def load_data(cls, settings):
        inputs = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
        targets = inputs.sum(1, keepdim=True)
        return wdd.TensorData((inputs[:40], targets[:40]), (inputs[40:], targets[40:]), batch_size=16)

    @classmethod
    def make_network(cls):
        return torch.nn.Linear(4, 1)

    def loss(self, outputs, targets):
        return torch.nn.functional.mse_loss(outputs, targets)


def fit_text(folder, *flags):
    Path("text.txt").write_text("the quick brown fox jumps over the lazy dog. " * 40)
    small = ["--data.context", 8, "--model.network_args", "{layers: 1, heads: 2, width: 16, dropout: 0.1}"]
    short = ["--trainer.max_steps", 12, "--trainer.val_check_interval", 6, "--schedule.warmup_steps", 2]
    source = ["--config", "gpt.yaml", "--data.source", "text.txt", "--trainer.deterministic", "true"]
    assert command("fit", *source, *small, *short, *CUDA, "--run_dir", folder, *flags) == 0
    return folder


@pytest.mark.gpu
def test_a_language_model_is_captured_by_default():
    assert_close_runs(fit_text("run"), fit_text("eager", *EAGER))
    assert (result("run")["execution"], result("eager")["execution"]) == ("captured", "eager")


def test_a_language_models_step_is_one_replay_and_at_most_12_other_operations(simulation):
    with activity_of_each_step(simulation) as steps:
        fit_text("run", "--trainer.gradient_clip_val", "null")
    for step in steps[8:11]:  # earlier steps capture, are tested after, or are measured by the monitors
        assert (step["operations"].pop("replay"), step["waits"]) == (1, {})
        assert sum(step["operations"].values()) <= 12, str(step)


@pytest.mark.gpu
def test_a_users_task_is_captured_only_when_asked(capsys):
    config = {"task": f"{__name__}.Regression", "trainer": {"accelerator": "cuda", "max_epochs": 3}}
    config["optimizer"] = {"class_path": "wdd.Adam"}
    unasked, asked = wdd.fit(config), wdd.fit(config, {"model.cuda_graph": True})
    assert (unasked.execution, asked.execution) == ("eager", "captured")
    assert capsys.readouterr().out.count("Regression might act differently") == 1
    assert_close_runs(unasked.folder, asked.folder)
