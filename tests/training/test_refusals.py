import json
from pathlib import Path

import pytest
import torch

from tests.running import REPOSITORY, TINY, checkpoint, config_of, fit, flags_of, wdd
from wdd.training.optimizers import build_optimizer

pytestmark = pytest.mark.usefixtures("workplace")


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert wdd(*arguments) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert len(err.splitlines()) <= 6
    assert not Path("lightning_logs").exists()
    return err


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("optimizer.weight_decay", "-1", "at least 0"),
        ("optimizer.weight_decay", ".nan", "finite"),
        ("optimizer.weight_decay", "nan", "expected float"),
        ("optimizer.weight_decay", "", "empty"),
        ("optimizer.weight_decay", "100", "d = 1"),
        ("optimizer.weight_decai", "1", "Did you mean --optimizer.weight_decay?"),
        ("optimizer.lr", "0,001", "with a point"),
        ("optimizer.lr", "0", "above 0"),
        ("optimizer.lr", "true", "float"),
        ("optimizer.betas", "[0.9, 1]", "under 1"),
        ("optimizer.betas", "0.9", "tuple"),
        ("optimizer.betas.2", "0.5", "element 2"),
        ("optimizer.decay", "decopled", "l2, decoupled, fixed"),
        ("optimizer.decay", "nowhere.Rule", "nowhere"),
        ("optimizer", "torch.optim.Adum", "Adum"),
        ("optimizer", "torch.optim.SparseAdam", "dense gradients"),
        ("schedule.shape", "sine", "cosine"),
        ("schedule.floor", "2", "between 0 and 1"),
        ("schedule.warmup_epochs", "3", "not shorter than the run"),
        ("model.network", "nowhere.Net", "nowhere"),
        ("model.network", "torch.nn.Flatten", "10 classes"),
        ("model.network", "torchvision.models.squeezenet1_0", "8×8"),
        ("data.batch_size", "1", "at least 2"),
        ("data.batch_size", "3.5", "int"),
        ("data.source", "nowhere", "neither a folder"),
        ("seed_everything", "-1", "from 0"),
        ("seed_everything", "false", "from 0"),
        ("checkpoint_seconds", "-1", "at least 0"),
        ("trainer.max_epochs", "0", "at least 1"),
        ("trainer.max_epochs", "-1", "must end the run"),
        ("trainer.max_time", "soon", "DD:HH:MM:SS"),
        ("trainer.precision", "16-mixed", "CUDA"),
        ("trainer.precision", "12", "32-true"),
        ("trainer.devices", "0", "a count"),
        ("trainer.strategy", "ddp_spawn", "auto or ddp"),
        ("trainer.overfit_batches", "2", "not supported"),
        ("trainer.accumulate_grad_batches", "0", "at least 1"),
        ("trainer.gradient_clip_val", "-1", "at least 0"),
        ("trainer.default_root_dir", "/dev/null/logs", "cannot create"),
        ("ckpt_path", "last", "no such file"),
        ("epochs", "3", "not a setting"),
        ("ckpt_path", "", "empty"),
        ("run_dir", "", "empty"),
        ("optimizer", "Adam", "torch.optim.Adam, wdd.Adam"),
        ("optimizer.decay", "0.01", "l2, decoupled, fixed"),
        ("model.network_args", "{dropout: .inf}", "finite"),
        ("model.network_args.dropout", "{class_path: a.B, init_args: {c: 1}}", "both a value and keys"),
        ("trainer.max_time", "00:00:00:00", "above 0"),
        ("trainer.max_time", "{hour: 1}", "'hour'"),
        ("trainer.num_nodes", "2", "srun"),
        ("trainer.logger", "CSVLogger", "required: save_dir"),
        ("trainer.callbacks", "EarlyStopping", "required: monitor"),
        ("trainer.callbacks", "[{class_path: EarlyStopping, init_args: {monitr: a}}]", "monitr"),
        ("trainer.callbacks", "{class_path: EarlyStopping, init_args: {monitor: val_loss}}", "test/error"),
        ("trainer.callbacks", "{class_path: ModelCheckpoint, init_args: {monitor: val/loss}}", "val_size"),
        (
            "trainer.callbacks",
            "[{class_path: EarlyStopping, init_args: {monitor: a, min_delta: .inf}}]",
            "finite",
        ),
        ("trainer.callbacks", "BatchSizeFinder", "the run's length"),
    ],
)
def test_a_bad_flag_is_named_with_its_cause(capsys, flag, value, cause):
    message = refusal(capsys, "fit", *TINY, f"--{flag}", value)
    assert f"--{flag}" in message
    assert cause in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            b"data:\n  flip: true\ntrainer: {}\ndata:\n  batch_size: 8\n",
            "line 4: the key 'data' appears twice",
        ),
        (b"optimizer:\n  lr: 1\n  init_args:\n    lr: 2\n", "'optimizer.lr' appears twice"),
        (b"optimizer:\n  init_args:\n    weight_decay:\n", "--optimizer.weight_decay is empty"),
        (b"optimizer:\n  init_args:\n    weight_decay: .nan\n", "--optimizer.weight_decay must be a finite"),
        (
            b"optimizer:\n  init_args:\n    weight_decay: -0.1\n",
            "--optimizer.weight_decay must be at least 0",
        ),
        (b"optimizer:\n  init_args:\n    lr: 0,001\n", "--optimizer.lr cannot be '0,001'"),
        (b"data:\n\tflip: true\n", "line 2: YAML does not allow tabs"),
        ("# Größe\ndata: {}\n".encode("cp1252"), "not UTF-8"),
        ("data: {}\n".encode("utf-16"), "not UTF-8"),
        (b"- adamw.yaml\n", "key: value"),
        (b"data: digits\n", "--data cannot be"),
        (b"name: !!python/object/apply:os.getcwd []\n", "could not determine a constructor"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(capsys, content, cause):
    Path("mine.yaml").write_bytes(content)
    message = refusal(capsys, "fit", *TINY, "--config", "mine.yaml")
    assert "mine.yaml" in message
    assert cause in message


@pytest.mark.parametrize(
    "content",
    [
        "optimizer:\n  init_args:\n    lr: 2e-3\n",
        "\ufeffoptimizer:\r\n  init_args:\r\n    lr: 2E-3  # λ\r\n",
        "---\noptimizer: {lr: '0.002'}\nmodel:\n",
        '{"optimizer.lr": 2.0e-3}',
    ],
)
def test_a_file_as_people_save_it(content):
    Path("my config.yml").write_bytes(content.encode())
    assert config_of("--config", "adamw", "--config", "my config.yml").settings == (
        config_of("--config", "adamw.yaml", "--optimizer.lr=0.002").settings
    )


@pytest.mark.parametrize(
    "change",
    [["--optimizer", "torch.optim.SGD"], ["--config", '{"optimizer": {"class_path": "torch.optim.SGD"}}']],
)
def test_no_value_crosses_from_one_optimizer_class_to_another(change):
    flags = flags_of("--config", "sgdw.yaml", *change)
    own = torch.optim.SGD([torch.ones(1)]).defaults
    assert (flags["optimizer.lr"], flags["optimizer.weight_decay"]) == (own["lr"], own["weight_decay"])


def test_no_argument_crosses_from_one_network_to_another():
    arguments = ["--config", "adamw.yaml", "--config", "stem.yaml"]
    Path("stem.yaml").write_text("model: {network: wdd.resnet18, network_args: {stem: cifar}}")
    assert config_of(*arguments).model.network_args == {"stem": "cifar"}
    assert config_of(*arguments, "--model.network", "wdd.resnet18").model.network_args == {"stem": "cifar"}
    assert config_of(*arguments, "--model.network", "torchvision.models.resnet34").model.network_args == {}


def test_a_network_gets_its_arguments_as_they_were_written():
    written = {"widths": {"stem": 8, "head": {"in": 4, "out": 2}}, "tag": "1e3", "act": "null", "pool": None}
    arguments = ["--config", "adamw.yaml", "--model.network_args", json.dumps(written)]
    assert config_of(*arguments).model.network_args == written


def test_an_optimizer_gets_its_arguments_as_they_were_written():
    arguments = ["--optimizer.decay", "0.25", "--optimizer.scales", "{body: 2, head: 8}"]
    config = config_of("--optimizer", "tests.networks.Scaled", *arguments)
    assert build_optimizer(config, torch.nn.Linear(1, 1)).defaults["lr"] == 0.4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--optimizer", "null"], "no optimizer"),
        (["--optimizer.decay", "wdd.PowerRule"], "required: lr_power"),
        (["--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitr=a"], "'monitr' is not accepted"),
        (["--trainer.callbacks+=NormMonitor"] * 2, "more than one"),
        (
            ["--model.network=torchvision.models.resnet18", "--model.network_args.weights=a"],
            "cannot be built",
        ),
    ],
)
def test_flags_that_fail_together(capsys, arguments, cause):
    assert cause in refusal(capsys, "fit", *TINY, *arguments)


def test_names_and_paths_stay_text():
    flags = flags_of("--config", "adamw.yaml", "--name", "1e3", "--data.source", "010")
    assert (flags["name"], flags["data.source"]) == ("1e3", str(Path("010").resolve()))


def test_what_is_missing_is_named(capsys):
    assert "--config adamw.yaml" in refusal(capsys, "fit", "--data.source", "digits")
    assert "adamw_fwd.yaml" in refusal(capsys, "fit", "--config", "adamx.yaml")
    assert "--optimizer.lr comes before" in refusal(
        capsys, "fit", *TINY, "--optimizer.lr=1", "--optimizer=wdd.SGD"
    )
    assert "--ckpt_path" in refusal(capsys, "test", *TINY)
    assert "--optimizer.lr needs a value" in refusal(capsys, "fit", *TINY, "--optimizer.lr")


def test_a_gpu_that_is_not_there(capsys):
    message = refusal(capsys, "fit", *TINY, "--trainer.accelerator", "cuda", "--trainer.devices", "[63]")
    assert "CUDA GPU" in message


def test_a_checkpoint_folder_that_cannot_be_written(capsys):
    Path("run").mkdir()
    Path("run/checkpoints").touch()
    assert "cannot write checkpoints" in refusal(capsys, "fit", *TINY, "--run_dir", "run")


def test_a_run_dir_never_replaces_the_users_files(capsys):
    Path("config.yaml").write_text("name: mine\n")
    assert "did not write" in refusal(capsys, "fit", *TINY, "--run_dir", ".")
    assert Path("config.yaml").read_text() == "name: mine\n"


@pytest.mark.parametrize("damage", ["cut", "flipped", "text", "foreign", "newer"])
def test_a_checkpoint_that_cannot_be_trusted_to_be_whole(capsys, damage):
    path = fit("run") / "checkpoints" / "last.ckpt"
    content, loaded = path.read_bytes(), torch.load(path)
    at = content.index(loaded["state_dict"]["network.5.weight"].numpy().tobytes())
    Path("cut").write_bytes(content[:-100])
    Path("flipped").write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
    Path("text").write_text("weights")
    torch.save({"state_dict": {}}, "foreign")
    torch.save(loaded | {"wdd": loaded["wdd"] | {"format": 99}}, "newer")
    cause = {"foreign": "not written by wdd", "newer": "newer wdd"}.get(damage, "damaged")
    assert cause in refusal(capsys, "test", "--ckpt_path", damage)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("stored_format", [1, 2])
@pytest.mark.parametrize(
    "flags",
    [
        {"name": Payload()},
        {"model.network": "stranger.Net"},
        {"model.network": "torchvision.models.resnet.torch.load"},
        {"model.network_args.stem": {"class_path": "stranger.Net"}},
        {"model.network_args.stem": "{class_path: stranger.Net}"},
        {"model.network_args.stem.class_path": "stranger.Net"},
        {"model": "stranger.yaml"},
        {"optimizer": "stranger.Net"},
        {"optimizer.decay": "stranger.Net"},
        {"trainer.callbacks": [{"class_path": "stranger.Net"}]},
        {"trainer.logger": "stranger.Net"},
        {"trainer.plugins": ["stranger.Net"]},
        {"config": "stranger.yaml"},
    ],
)
def test_a_strangers_checkpoint_runs_no_code(capsys, stored_format, flags):
    Path("stranger.py").write_text("open('ran', 'w').close()\n")
    Path("stranger.yaml").write_text("model: {network: stranger.Net}\nnetwork: stranger.Net\n")
    stored = checkpoint(REPOSITORY / "tests" / "runs" / "format_1" / "stopped")
    stored["wdd"]["format"] = stored_format  # format 1 is read once more, as it is upgraded
    stored["wdd"]["flags"] = {"optimizer": "wdd.Adam", "data.source": "digits"}
    torch.save(stored, "honest.ckpt")
    assert config_of("--ckpt_path", "honest.ckpt").data.source == "digits"

    stored["wdd"]["flags"] |= flags
    torch.save(stored, "gift.ckpt")
    assert "gift.ckpt" in refusal(capsys, "fit", "--ckpt_path", "gift.ckpt")
    # `test` leaves out the settings that it does not need, so it may accept the file.
    wdd("test", "--ckpt_path", "gift.ckpt", "--print_config")
    assert not Path("ran").exists()


def test_a_batch_that_would_exhaust_the_host_is_refused(capsys, monkeypatch):
    monkeypatch.setattr("wdd.training.trial.PEAK_OVER_KEPT", 1e12)
    assert "smaller --data.batch_size" in refusal(capsys, "fit", *TINY)
