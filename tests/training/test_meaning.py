"""Settings mean what the user meant."""

import logging
import math
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from PIL import Image

import wdd as package
from tests.running import REPOSITORY, TINY, checkpoint, config_of, curves, fit, metrics, result, wdd
from wdd.config.arguments import python_layers
from wdd.config.files import dump_yaml, parse_yaml
from wdd.errors import InputError
from wdd.sweep.study import read_study
from wdd.training.launch import read_launch

pytestmark = pytest.mark.usefixtures("workplace")


@pytest.mark.parametrize(
    "text", ["[0,01, 0,05]", "[0,1, 0,5]", "[0,001]", "[1,5e-3, 0.1]", "[1,000, 10,000]"]
)
def test_decimal_commas_in_a_list_are_refused(capsys, text):
    Path("study.yaml").write_text(f"configs: [demo.yaml]\ngrid:\n  optimizer.weight_decay: {text}\n")
    assert wdd("sweep", "study.yaml") == 2
    assert "study.yaml, line 3" in (message := capsys.readouterr().err)
    assert "with a point" in message


def test_sloppy_commas_between_whole_numbers_are_a_list_but_two_zeros_are_not(capsys):
    assert parse_yaml("[32,64, 128]", "") == [32, 64, 128]
    Path("study.yaml").write_text("configs: [demo.yaml]\ngrid: {optimizer.weight_decay: [0,1,0,5]}")
    assert wdd("sweep", "study.yaml") == 2
    assert "with a point" in capsys.readouterr().err


def test_the_short_printed_config_is_the_same_run(capsys):
    assert wdd("fit", *TINY, "--print_config=skip_default") == 0
    Path("short.yaml").write_text(printed := capsys.readouterr().out)
    assert ("null" in printed, config_of("-c", "short.yaml")) == (False, config_of(*TINY))


@given(
    st.lists(st.integers(0, 999) | st.floats(0, 1).map(lambda x: round(x, 3))), st.sampled_from([",", ", "])
)
def test_a_list_with_one_kind_of_comma_is_read_as_written(numbers, comma):
    assert parse_yaml(f"[{comma.join(map(str, numbers))}]", "") == numbers


@pytest.mark.parametrize("value", ["-1", ".nan", "true", "fast", "null"])
def test_a_number_in_a_grid_gets_a_lone_numbers_refusal(capsys, value):
    assert wdd("fit", *TINY, "--optimizer.weight_decay", value) == 2
    alone = capsys.readouterr().err.partition("error: ")[2]
    Path("study.yaml").write_text(f"configs: [demo.yaml]\ngrid: {{optimizer.weight_decay: [1, {value}]}}\n")
    assert wdd("sweep", "study.yaml") == 2
    assert capsys.readouterr().err.endswith(alone)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--trainer.max_epoch", 3],
        ["--config", "typo.yaml"],
        ["--optimizer.lr", 0],
        ["--optimizer.weight_decay", 100],
        ["--schedule.warmup_epochs", 3],
        ["--model.network", "nowhere.Net"],
        ["--model.network_args.depth", 3],
        ["--data.source", "nowhere"],
        ["--trainer.callbacks", "BatchSizeFinder"],
        ["--trainer.val_check_interval", 2],
        ["--trainer.devices", "foo"],
        ["--groups.head.match", "fc.*"],
        ["--data.train_size", 5000],
    ],
)
def test_print_config_refuses_what_fit_refuses(capsys, arguments):
    Path("typo.yaml").write_text("trainer: {max_epoch: 3}")
    assert wdd("fit", *TINY, *arguments) == wdd("fit", *TINY, *arguments, "--print_config") == 2
    out, err = capsys.readouterr()
    flags = [line.partition("--")[2].split()[0] for line in err.splitlines() if "error:" in line]
    assert (out, flags[0]) == ("", flags[1])


def test_the_cosine_of_a_single_epoch_moves_by_step():
    folder = fit(
        "run", "--trainer.max_epochs", 1, "--optimizer.decay=decoupled", "--trainer.log_every_n_steps=1"
    )
    cosine = [1e-2 * (1 + math.cos(math.pi * step / 5)) / 2 for step in range(5)]
    assert [value for _, value in curves(folder)["lr"]] == pytest.approx(cosine)
    assert result(folder)["decay_kept"] == pytest.approx(math.prod(1 - lr for lr in cosine))


@pytest.mark.parametrize("images", [138, 150, 186])
def test_accumulated_batches_equal_one_large_batch(images):
    plain = ["--model.network_args", "{batch_norm: false, dropout: 0}", "--trainer.precision", 64]
    large = fit("large", *plain, "--data.train_size", images, "--data.batch_size", 64)
    small = ["--data.batch_size", 16, "--trainer.accumulate_grad_batches", 4]
    accumulated = fit("small", *plain, "--data.train_size", images, *small)
    torch.testing.assert_close(checkpoint(accumulated)["state_dict"], checkpoint(large)["state_dict"])
    assert metrics(accumulated)[-1]["train/loss"] == pytest.approx(metrics(large)[-1]["train/loss"])


def test_lightnings_own_monitor_logs_each_steps_own_lr():
    arguments = ["--trainer.callbacks+=LearningRateMonitor", "--trainer.log_every_n_steps", 1]
    logged = curves(fit("run", *arguments, "--schedule.interval", "step"))
    cosine = [(step, pytest.approx(1e-2 * (1 + math.cos(math.pi * step / 15)) / 2)) for step in range(15)]
    assert logged["lr-Adam"] == cosine


def test_a_config_that_a_stock_lightningcli_printed_is_taken(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "fit", "--trainer.max_epochs=2", "--print_config"])
    with pytest.raises(SystemExit):
        LightningCLI(BoringModel)
    Path("stock.yaml").write_text(printed := capsys.readouterr().out)
    assert "lr_scheduler: null" in printed
    assert result(fit("run", "--config", "stock.yaml"))["steps"] == 10


@pytest.mark.parametrize(
    ("content", "way_on"),
    [
        ("lr_scheduler: {class_path: torch.optim.lr_scheduler.StepLR}", "--schedule.shape"),
        (
            "trainer: {callbacks: [{class_path: pytorch_lightning.callbacks.Timer}]}",
            "lightning.pytorch.callbacks.Timer",
        ),
        ("model: {class_path: my.Module}", "--task"),
        ('data: {source: "a\\0b"}', "NUL"),
        ('run_dir: "a\\0b"', "NUL"),
    ],
)
def test_what_cannot_be_taken_is_refused_with_the_way_on(capsys, content, way_on):
    Path("stock.yaml").write_text(content)
    assert wdd("fit", *TINY, "--config", "stock.yaml") == 2
    assert "stock.yaml: " in (message := capsys.readouterr().err)
    assert way_on in message


def test_a_checkpoint_is_no_config(capsys):
    assert wdd("fit", "--config", REPOSITORY / "tests/runs/format_1/stopped/checkpoints/last.ckpt") == 2
    assert "--ckpt_path" in capsys.readouterr().err


def test_an_arm_with_an_empty_name_has_its_configs():
    Path("study.yaml").write_text("configs:\n  - config: adam.yaml\n    name:\n")
    (arm,) = read_study("study.yaml", []).arms
    assert [layer.flags["name"] for layer in arm.layers if "name" in layer.flags] == ["adam"]


def pictures(folder, sides):
    """Two classes of noisy stripes, whose direction is the class."""
    for split, count in (("train", 12), ("test", 6)):
        for index in range(count):
            pixels = np.random.default_rng([count, index]).integers(0, 60, (8, 8), dtype=np.uint8)
            pixels[::2] += 150
            side = sides[index % len(sides)]
            (path := Path(folder, split, str(index // 2 % 2), f"{index}.png")).parent.mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray(pixels.T if index // 2 % 2 else pixels).resize((side, side), Image.NEAREST).save(
                path
            )


def test_test_prepares_images_as_the_run_did_and_says_when_they_are_others(capsys):
    pictures("small", sides=[8, 8, 9])
    pictures("large", sides=[32])
    data = ["--data.source", "small", "--data.train_size", "null", "--data.test_size", "null"]
    recorded = result(fit("run", *data, "--trainer.max_epochs", 9))
    assert (recorded["final_test_error"], recorded["data_facts"]["image_size"]) == (0, [8, 8])
    command = ["test", "--ckpt_path", "run/checkpoints/last.ckpt", "--model.network", "tests.networks.tiny"]
    assert wdd(*command) == 0
    assert "not the data" not in capsys.readouterr().out
    assert wdd(*command, "--data.source", "large") == 0
    assert "not the data" in (out := capsys.readouterr().out)
    assert "test error 0.00% of 6 images" in out
    pictures("small", sides=[16])
    assert wdd(*command) == 0
    assert "not the data" in capsys.readouterr().out


def process_state():
    levels = [logging.getLogger(name).level for name in ("lightning.pytorch", "lightning.fabric")]
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    switches = torch.tensor(1e-39).item(), torch.are_deterministic_algorithms_enabled()
    return list(warnings.filters), levels, generators, switches


def test_reading_a_config_changes_nothing_in_the_process_and_fit_undoes_what_it_does(monkeypatch):
    fit("warm")  # imports add warning filters of their own
    random.random(), np.random.random(), torch.rand(1)
    before = process_state()
    with monkeypatch.context() as patched:
        patched.setattr("ctypes.CDLL", None)
        config_of(*TINY, "--trainer.callbacks+=LearningRateMonitor")
    assert process_state() == before
    returned = package.fit(
        ["demo.yaml", REPOSITORY / "tests" / "tiny.yaml"],
        {"run_dir": Path("run"), "trainer.deterministic": True},
    )
    assert process_state() == before
    assert (returned.folder, returned.identity) == (Path("run"), result("warm")["identity"])


def test_fit_from_python_takes_python_values():
    flags = {"optimizer": torch.optim.AdamW, "optimizer.betas": (0.8, 0.9), "optimizer.lr": np.float64(0.01)}
    settings = package.fit([*TINY[1::2], {"trainer": {"max_epochs": 1}}], flags).settings
    assert [settings[flag] for flag in flags] == ["torch.optim.AdamW", [0.8, 0.9], 0.01]
    named = python_layers("demo.yaml", {"model.network": package.resnet18, "task": package.Classifier})
    assert read_launch(named).config.settings == config_of("--config", "demo.yaml").settings
    with pytest.raises(InputError, match="import paths"):
        package.fit("demo.yaml", {"model.network": torch.nn.Linear(2, 2)})
    assert parse_yaml(dump_yaml(settings), "") == settings
