import io
import logging
import math
import sys
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from tests import networks
from tests.running import (
    AUGMENTED,
    REPOSITORY,
    TINY,
    assert_same_run,
    checkpoint,
    config_of,
    curves,
    finish,
    fit,
    flags_of,
    fork,
    launch,
    metrics,
    result,
    wdd,
)
from wdd.data import DataSettings, TrainBatches, load_data
from wdd.tasks.networks import build_network

pytestmark = pytest.mark.usefixtures("workplace")


def test_the_demo_shows_the_explosion_and_reads_well():
    out, err = finish(launch("python", "-m", "wdd", "fit", "--config", "demo.yaml"))
    folder = Path("lightning_logs/demo/version_0")
    factors = [value for _, value in curves(folder)["decay/effective"]]
    assert factors[-1] > 100 * factors[0]
    assert result(folder)["final_test_error"] < 0.05
    assert err == ""
    for text in ("fixed", "λ′", "11,181,642 of 11,181,642 decayed", "precision", "exploding", str(folder)):
        assert text in out
    assert out.splitlines()[-2].endswith("tensorboard --logdir lightning_logs")
    assert not any(key.startswith("_") or "_orig_mod" in key for key in checkpoint(folder)["state_dict"])


def test_a_run_is_a_bare_pytorch_loop():
    folder = fit(
        "run", "--optimizer.decay", "decoupled", "--model.network_args.dropout", "0", "--seed_everything", 7
    )
    settings = DataSettings("digits", 32, train_size=150, test_size=101)
    data = load_data(settings)
    batches = TrainBatches(data.train, settings, seed=7, device="cpu")
    torch.manual_seed(7)
    network = networks.tiny(10, dropout=0)
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-2, weight_decay=1.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3)
    for epoch in range(3):
        loss_sum = 0
        for images, labels, _ in (batches.batch(epoch, index) for index in range(5)):
            optimizer.zero_grad()
            (loss := torch.nn.functional.cross_entropy(network(images), labels)).backward()
            optimizer.step()
            loss_sum += loss.item() * len(labels)
        scheduler.step()
    images = (data.test.images / 127.5 - 1).permute(0, 3, 1, 2).expand(-1, 3, -1, -1)
    wrong = (network.eval()(images).argmax(1) != data.test.labels).sum().item()

    weights = {key.removeprefix("network."): value for key, value in checkpoint(folder)["state_dict"].items()}
    torch.testing.assert_close(weights, dict(network.state_dict()), atol=1e-5, rtol=1e-4)
    assert metrics(folder)[-1]["train/loss"] == pytest.approx(loss_sum / 150, rel=1e-5)
    assert result(folder)["final_test_error"] == wrong / 101


@pytest.mark.parametrize(("decay", "power"), [("fixed", -1), ("decoupled", 0), ("corrected", 1)])
def test_the_logged_factor_and_lr_are_those_of_each_step(decay, power):
    logged = curves(
        fit("run", "--optimizer.decay", decay, "--trainer.max_epochs", 6, "--trainer.log_every_n_steps", 1)
    )
    multipliers = [(1 + math.cos(math.pi * (step // 5) / 6)) / 2 for step in range(30)]
    assert [value for _, value in logged["lr"]] == pytest.approx([1e-2 * s for s in multipliers])
    assert [value for _, value in logged["decay/effective"]] == pytest.approx([s**power for s in multipliers])
    assert logged["decay/kept"][-1][1] == pytest.approx(result("run")["decay_kept"])


@pytest.mark.parametrize(
    ("arguments", "steps", "epochs"),
    [
        (["--trainer.max_steps", 7], 7, 2),
        (["--trainer.max_epochs", -1, "--trainer.max_steps", 20], 20, 4),
        (["--trainer.accumulate_grad_batches", 2], 9, 3),
        (["--trainer.limit_train_batches", 2], 6, 3),
        (["--trainer.check_val_every_n_epoch", 2], 15, 3),
    ],
)
def test_the_schedule_and_the_last_evaluation_follow_the_trainers_length(arguments, steps, epochs):
    folder = fit("run", "--schedule.interval", "step", "--trainer.log_every_n_steps", 1, *arguments)
    cosine = [1e-2 * (1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]
    assert [value for _, value in curves(folder)["lr"]] == pytest.approx(cosine)
    assert len(metrics(folder)) == epochs
    assert curves(folder)["test/error"][-1] == (steps - 1, pytest.approx(result(folder)["final_test_error"]))


def test_config_yaml_alone_repeats_a_run_in_a_new_folder():
    assert wdd("fit", *TINY, *AUGMENTED, "--data.val_size", 50, "--seed_everything", 3) == 0
    assert wdd("fit", "--config", "lightning_logs/demo/version_0/config.yaml") == 0
    assert_same_run("lightning_logs/demo/version_0", "lightning_logs/demo/version_1")
    assert result("lightning_logs/demo/version_1")["final_val_error"] in [wrong / 50 for wrong in range(50)]


@pytest.mark.parametrize(
    ("config", "optimizer", "decay", "lr", "weight_decay"),
    [
        ("adam", "Adam", "l2", 1e-3, 1e-4),
        ("adamw", "Adam", "decoupled", 1e-3, 1e-2),
        ("adamw_fwd", "Adam", "fixed", 1e-3, 1e-2),
        ("adamw_independent", "Adam", "independent", 1e-3, 1e-5),
        ("adamc", "Adam", "corrected", 1e-3, 1e-2),
        ("adams", "Adam", "scheduled", 1e-3, 5e-4),
        ("sgd", "SGD", "l2", 0.1, 5e-4),
        ("sgdw", "SGD", "decoupled", 0.1, 5e-3),
        ("sgd_fwd", "SGD", "fixed", 0.1, 5e-3),
    ],
)
def test_each_shipped_config_is_the_papers_recipe(config, optimizer, decay, lr, weight_decay):
    flags = flags_of("--config", f"{config}.yaml")
    assert [flags[f"optimizer{key}"] for key in ("", ".decay", ".lr", ".weight_decay")] == [
        f"wdd.{optimizer}", decay, lr, weight_decay
    ]  # fmt: skip
    recipe = {"name": config, "data.source": "cifar10", "data.batch_size": 512, "trainer.max_epochs": 100}
    assert flags.items() >= (recipe | {"schedule.shape": "cosine", "schedule.interval": "epoch"}).items()


@pytest.mark.parametrize(
    "arguments",
    [
        ["--model.network", "tests.networks.Viewing"],
        ["--model.network", "tests.networks.ViewingInTraining"],
        ["--model.network", "tests.networks.viewing_weights"],
        ["--model.network", "tests.networks.Ghost"],
        ["--model.network", "torchvision.models.shufflenet_v2_x0_5", "--trainer.max_epochs", 1],
        ["--model.network", "tests.networks.pooled", "--data.train_size", 129],
        ["--optimizer", "torch.optim.RMSprop", "--optimizer.weight_decay", "1e-3"],
        ["--optimizer", "torch.optim.LBFGS", "--optimizer.lr", 0.1, "--optimizer.max_iter", 2],
        ["--trainer.precision", "64"],
        ["--trainer.precision", "bf16-true"],
        [
            *("--optimizer", "torch.optim.AdamW", "--optimizer.fused", "true"),
            *("--trainer.precision", "bf16-mixed", "--trainer.gradient_clip_val", 0.5),
        ],
    ],
)
def test_other_networks_optimizers_and_precisions_train(arguments):
    rows = metrics(fit("run", *arguments))
    assert rows[-1]["weight_norm/total"] > 0
    assert len(rows) == 1 or rows[-1]["train/loss"] < rows[0]["train/loss"]


def test_a_rule_of_the_users_own_in_yaml():
    rule = {"class_path": "wdd.PowerRule", "init_args": {"lr_power": 1, "schedule_power": 3}}
    Path("cubed.yaml").write_text(yaml.safe_dump({"optimizer": {"init_args": {"decay": rule}}}))
    factors = [row["decay/effective"] for row in metrics(fit("run", "--config", "cubed.yaml"))]
    assert factors == pytest.approx([1, 0.75**2, 0.25**2])
    assert wdd("fit", "--config", "run/config.yaml", "--run_dir", "again") == 0
    assert_same_run("run", "again")


def test_biases_and_norms_can_be_exempt(capsys):
    fit("run", "--model.decay_biases_and_norms", "false")
    assert "2,668 of 2,686 decayed" in capsys.readouterr().out


def test_the_monitors_stay_beside_a_configs_own_callbacks():
    stopping = {
        "class_path": "EarlyStopping",
        "init_args": {"monitor": "test/error", "min_delta": 1, "patience": 1},
    }
    per_layer = {"class_path": "wdd.callbacks.NormMonitor", "init_args": {"per_layer": True}}
    Path("extra.yaml").write_text(yaml.safe_dump({"trainer": {"callbacks": [stopping, per_layer]}}))
    logged = curves(fit("run", "--config", "extra.yaml"))
    assert (
        [step for step, _ in logged["decay/effective"]]
        == [step for step, _ in logged["grad_norm/loss"]]
        == [0, 5]
    )
    assert any(tag.startswith("layers/") for tag in logged)


def test_a_run_that_a_callback_ends_between_test_passes_has_its_final_weights_error(capsys):
    options = "{monitor: train/loss, stopping_threshold: 99, check_on_train_epoch_end: true}"
    stopping = f"{{class_path: EarlyStopping, init_args: {options}}}"
    fit("run", "--trainer.callbacks", stopping, "--trainer.check_val_every_n_epoch", 3)
    assert "after 5 of 15 steps" in capsys.readouterr().out
    error = metrics(fit("whole"))[0]["test/error"]
    assert result("run")["final_test_error"] == error
    assert curves("run")["test/error"] == [(4, pytest.approx(error))]


def test_a_profiler_prints_its_report(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "handlers", [caplog.handler])
    fit("run", "--trainer.profiler", "simple")
    assert "FIT Profiler Report" in caplog.text


def test_a_log_whose_encoding_has_no_greek(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="cp1252"))
    assert result(fit("run"))["status"] == "finished"


def test_printed_settings_repeat_the_run(capsys):
    arguments = [*TINY, "--trainer.callbacks+=LearningRateMonitor", "--name", "my.help"]
    assert wdd("fit", *arguments, "--print_config") == 0
    Path("printed.yaml").write_text(capsys.readouterr().out)
    assert config_of("--config", "printed.yaml").as_dict() == config_of(*arguments).as_dict()


@pytest.mark.parametrize(
    ("arguments", "described"),
    [
        (["--help", "all"], "--trainer.max_epochs"),
        (["--data.help"], "--data.crop_padding"),
        (["--optimizer.help"], "--optimizer.decay"),
        (["--optimizer.help=torch.optim.SGD"], "--optimizer.dampening"),
        (["--trainer.callbacks.help", "EarlyStopping", "--config", "demo.yaml"], "patience"),
    ],
)
def test_help_on_every_flag_or_one_class(capsys, arguments, described):
    with pytest.raises(SystemExit, match="0"):
        wdd("fit", *arguments)
    assert described in capsys.readouterr().out


def test_the_hparams_tab_compares_real_metrics():
    events = EventAccumulator(str(fit("run"))).Reload()
    content = events.PluginTagToContent("hparams")
    experiment = metadata.parse_experiment_plugin_data(content[metadata.EXPERIMENT_TAG])
    session = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    assert "test/error" in (compared := {metric.name.tag for metric in experiment.metric_infos})
    assert compared <= set(events.Tags()["scalars"])
    assert session.hparams["optimizer.decay"].string_value == "fixed"
    assert [point.step for point in events.Scalars("test/error")] == [4, 9, 14]


def test_divergence_is_recorded_with_its_step_and_has_no_test_error(capsys):
    arguments = ["fit", *TINY, "--optimizer", "wdd.SGD", "--optimizer.lr", "1e38", "--run_dir", "run"]
    assert wdd(*arguments, "--trainer.log_every_n_steps", 1) == 3
    recorded = result("run")
    first_bad = next(step for step, norm in curves("run")["grad_norm/loss"] if not math.isfinite(norm))
    assert (recorded["status"], recorded["final_test_error"], recorded["lowest_test_error"]) == (
        "diverged",
        None,
        None,
    )
    assert recorded["diverged_step"] == recorded["steps"] - 1 <= first_bad
    assert "%" not in capsys.readouterr().out.partition("diverged")[2]
    assert wdd(*arguments) == 3


def test_eight_runs_at_once_on_a_cold_cache_get_eight_folders_and_one_copy(monkeypatch):
    monkeypatch.setenv("WDD_CACHE_DIR", "cold")
    fit("alone", "--data.cache_dir", "single")
    processes = [fork("fit", *TINY) for _ in range(8)]
    for process in processes:
        process.join()
    folders = sorted(Path("lightning_logs/demo").iterdir())
    assert [folder.name for folder in folders] == [f"version_{number}" for number in range(8)]
    assert all(metrics(folder) == metrics("alone") for folder in folders)
    cold, single = ([path.name for path in sorted(Path(cache).rglob("*"))] for cache in ("cold", "single"))
    assert cold == single


def test_test_scores_a_checkpoint_as_its_run_did(capsys):
    fit("run")
    assert (
        wdd("test", "--ckpt_path", "run/checkpoints/last.ckpt", "--model.network", "tests.networks.tiny") == 0
    )
    error = result("run")["final_test_error"]
    assert f"after 15 steps\ntest error {error:.2%} of 101 images" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["", "fit", "test", "explain", "theorem", "sweep", "report"])
def test_help_is_short_has_an_example_and_imports_no_torch(command):
    out, err = finish(
        launch("python", "-X", "importtime", "-m", "wdd", *command.split(), "--help", cwd=REPOSITORY)
    )
    assert "example" in out
    assert len(out.splitlines()) < 50
    assert " torch\n" not in err


def test_a_factory_that_shares_its_modules_name_is_found():
    with torch.device("meta"):
        network = build_network("torchvision.models.alexnet", {}, {"num_classes": 7})
    assert network.classifier[-1].out_features == 7
