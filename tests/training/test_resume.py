import random
import resource
import shlex
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from tests.running import (
    AUGMENTED,
    TINY,
    assert_same_run,
    checkpoint,
    fit,
    fork,
    metrics,
    result,
    wait_for,
    wdd,
)
from wdd.decay.rules import RULES
from wdd.runs.folder import RunFolder
from wdd.tasks.images import Classifier

pytestmark = pytest.mark.usefixtures("workplace")
LAST = "run/checkpoints/last.ckpt"
NETWORK = ["--model.network", "tests.networks.tiny"]


@pytest.fixture
def signals(monkeypatch):
    """Put {(epoch, batch): signal} in here, and each is sent once, in the middle of that training step."""
    planned, step = {}, Classifier.training_step

    def training_step(self, batch, batch_idx):
        if number := planned.pop((self.current_epoch, batch_idx), None):
            signal.raise_signal(number)
        return step(self, batch, batch_idx)

    monkeypatch.setattr(Classifier, "training_step", training_step)
    return planned


@pytest.fixture
def stopped(signals):
    signals[1, 1] = signal.SIGTERM
    assert wdd("fit", *TINY, "--run_dir", "run") == 143


@pytest.mark.parametrize(
    "arguments",
    [
        *(["--optimizer.decay", rule, "--optimizer.weight_decay", "1e-4"] for rule in RULES),
        ["--optimizer", "wdd.SGD", "--optimizer.momentum", 0.9, "--optimizer.weight_decay", 0.1],
        ["--optimizer", "torch.optim.AdamW", "--schedule.interval", "step", "--schedule.warmup_epochs", 0.5],
        ["--trainer.accumulate_grad_batches", 2, "--trainer.log_every_n_steps", 2],
        ["--trainer.max_steps", 13, "--data.val_size", 20],
    ],
)
def test_a_run_stopped_anywhere_ends_as_an_unbroken_one(signals, arguments):
    fit("unbroken", *AUGMENTED, *arguments)
    signals |= {(0, 0): signal.SIGTERM, (0, 4): signal.SIGINT, (1, 2): signal.SIGTERM}
    assert wdd("fit", *TINY, *AUGMENTED, *arguments, "--run_dir", "run") == 143
    assert [wdd("fit", "--ckpt_path", LAST, *NETWORK) for _ in range(3)] == [130, 143, 0]
    assert_same_run("run", "unbroken")
    assert not Path("lightning_logs").exists()


@pytest.mark.parametrize("network", ["tests.networks.tiny", "torchvision.models.shufflenet_v2_x0_5"])
def test_the_printed_command_goes_on(signals, capsys, network):
    signals[0, 1] = signal.SIGINT
    arguments = ["--model.network", network, "--trainer.max_steps", 3, "--run_dir", "my $HOME; run"]
    assert wdd("fit", *TINY, *arguments) == 130
    program, *command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert (program, "--config" in command) == ("wdd", network.startswith("tests"))
    assert wdd(*command) == 0
    assert "resuming at step 2" in capsys.readouterr().out
    assert result("my $HOME; run")["steps"] == 3


def test_twenty_kills_at_random_moments_change_nothing():
    arguments = [*AUGMENTED, "--trainer.max_epochs", 120, "--trainer.log_every_n_steps", 1]
    fit("unbroken", *arguments)
    moments, path = random.Random(0), Path(LAST)
    for _ in range(20):
        saved = path.stat().st_mtime_ns if path.exists() else 0
        process = fork("fit", *TINY, *arguments, "--run_dir", "run", "--checkpoint_seconds", 0.005)
        wait_for(lambda: path.exists() and path.stat().st_mtime_ns != saved)  # noqa: B023
        time.sleep(moments.uniform(0, 0.02))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert_same_run(fit("run", *arguments), "unbroken")


def test_what_a_callback_does_at_an_epochs_start_is_done_once(signals):
    Path("epochly.py").write_text("""
import lightning

class Epochly(lightning.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.optimizers[0].param_groups[0]["weight_decay"] *= 2  # which a checkpoint holds
        module.network[4].p = 0.1 * trainer.current_epoch  # which it does not
""")
    arguments = ["--trainer.callbacks", "epochly.Epochly"]
    fit("unbroken", *arguments)
    signals[1, 1] = signal.SIGTERM
    assert wdd("fit", *TINY, *arguments, "--run_dir", "run") == 143
    assert_same_run(fit("run", *arguments), "unbroken")


def test_steps_after_the_checkpoint_are_logged_once(stopped):
    shutil.copy(LAST, "older.ckpt")
    fit("run")
    shutil.copy("older.ckpt", LAST)
    Path("run/result.json").unlink()
    assert_same_run(fit("run"), fit("unbroken"))


def test_a_kill_just_before_the_result_loses_nothing():
    (fit("run") / "result.json").unlink()
    assert_same_run(fit("run"), fit("unbroken"))


def test_a_full_disk_leaves_the_checkpoint_before_it_whole(stopped, capsys):
    before, limits = Path(LAST).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        assert wdd("fit", *TINY, "--run_dir", "run") == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write" in capsys.readouterr().err
    assert [(path.name, path.read_bytes()) for path in Path(LAST).parent.iterdir()] == [("last.ckpt", before)]
    assert_same_run(fit("run"), fit("unbroken"))


def test_checkpoints_follow_the_first_epoch_then_the_clock(monkeypatch):
    steps, save = [], torch.save
    monkeypatch.setattr(
        torch, "save", lambda content, file: (steps.append(content["global_step"]), save(content, file))
    )
    fit("run", "--trainer.max_epochs", 10)
    assert steps == [5, 50]


@pytest.mark.parametrize("resume", [["--ckpt_path", LAST, *NETWORK], [*TINY, "--run_dir", "run"]])
@pytest.mark.parametrize("ended", [False, True])
def test_a_changed_setting_is_refused_by_name(stopped, capsys, resume, ended):
    if ended:
        fit("run")
    before = Path("run/config.yaml").read_text()
    assert wdd("fit", *resume, "--optimizer.weight_decay", 0.7) == 2
    assert "--optimizer.weight_decay is 0.7, but was 1.0" in capsys.readouterr().err
    assert Path("run/config.yaml").read_text() == before


def test_logging_and_paths_may_change_on_resume(stopped):
    Path("run").rename("moved")
    changes = ["--trainer.log_every_n_steps", 3, "--data.cache_dir", "elsewhere"]
    assert wdd("fit", "--ckpt_path", "moved/checkpoints/last.ckpt", *NETWORK, *changes) == 0
    assert result("moved")["identity"] == result(fit("unbroken"))["identity"]
    assert metrics("moved")[-1]["train/loss"] == metrics("unbroken")[-1]["train/loss"]


def test_a_copied_checkpoint_goes_on_in_a_new_folder(stopped):
    shutil.copy(LAST, "copy.ckpt")
    assert wdd("fit", "--ckpt_path", "copy.ckpt", *NETWORK) == 0
    assert metrics("lightning_logs/demo/version_0") == metrics(fit("unbroken"))
    assert checkpoint("run")["global_step"] == 7


def test_a_finished_run_dir_is_left_alone():
    files = {path: path.stat().st_mtime_ns for path in fit("run").rglob("*")}
    assert {path: path.stat().st_mtime_ns for path in fit("run").rglob("*")} == files


def test_two_processes_never_share_a_folder(stopped):
    with RunFolder(Path("run")).lock():
        (process := fork("fit", *TINY, "--run_dir", "run")).join()
    assert (process.exitcode, checkpoint("run")["global_step"]) == (2, 7)


def test_max_time_stops_a_run_without_calling_it_finished():
    assert wdd("fit", *TINY, "--run_dir", "run", "--trainer.max_time", "{microseconds: 1}") == 124
    assert not Path("run/result.json").exists()
    assert_same_run(fit("run"), fit("unbroken"))


def test_the_first_command_with_ckpt_path_goes_on(signals):
    command = ["fit", *TINY, "--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=test/loss"]
    signals[1, 1] = signal.SIGTERM
    assert wdd(*command, "--run_dir", "run") == 143
    assert wdd(*command, "--ckpt_path", LAST) == 0
    assert len(result("run")["settings"]["trainer.callbacks"]) == 1


def test_one_batch_an_epoch_is_not_every_batch(capsys):
    fit("run", "--trainer.limit_train_batches", "1")
    assert wdd("fit", *TINY, "--run_dir", "run", "--trainer.limit_train_batches", "1.0") == 2
    assert "--trainer.limit_train_batches" in capsys.readouterr().err


def test_a_signal_is_heard_while_min_epochs_holds_off_an_early_stop(signals):
    stopping = "{class_path: EarlyStopping, init_args: {monitor: test/loss, stopping_threshold: 99}}"
    signals[1, 1] = signal.SIGTERM
    arguments = ["--trainer.callbacks", stopping, "--trainer.min_epochs", 2]
    assert wdd("fit", *TINY, *arguments, "--run_dir", "run") == 143
    assert checkpoint("run")["global_step"] == 7
    assert_same_run(fit("run", *arguments), fit("unbroken", *arguments))
    assert result("run")["steps"] == 10


def test_last_ckpt_is_the_latest_beside_a_checkpoint_that_monitors(monkeypatch):
    options = "monitor: test/error, mode: max, save_last: true, save_weights_only: true"
    written, save = [], torch.save
    monkeypatch.setattr(
        torch, "save", lambda content, file: (written.append((file.name, content)), save(content, file))
    )
    fit("run", "--trainer.callbacks", f"{{class_path: ModelCheckpoint, init_args: {{{options}}}}}")
    assert ["optimizer_states" in content for name, content in written if "last" in Path(name).name] == [
        True
    ] * 2
    assert checkpoint("run")["global_step"] == 15
    assert wdd("test", "--ckpt_path", next(Path("run").rglob("epoch=0*.ckpt")), *NETWORK) == 0


def test_under_slurm_a_stray_checkpoint_is_ignored_and_sigusr1_saves_to_the_runs_folder(signals, monkeypatch):
    stray = fit("other", "--optimizer.weight_decay", 0.01) / "checkpoints" / "last.ckpt"
    shutil.copy(stray, "hpc_ckpt_1.ckpt")
    fit("unbroken")
    for name, value in {
        "NTASKS": "1",
        "JOB_ID": "7",
        "JOB_NAME": "job",
        "PROCID": "0",
        "LOCALID": "0",
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    steps, save = [], torch.save
    monkeypatch.setattr(
        torch, "save", lambda content, file: (steps.append(content["global_step"]), save(content, file))
    )
    signals[1, 2] = signal.SIGUSR1
    assert_same_run(fit("run"), "unbroken")
    assert steps == [5, 8, 15]
    assert [path.name for path in Path().glob("*.ckpt")] == ["hpc_ckpt_1.ckpt"]
