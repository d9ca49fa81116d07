import json
import signal
from pathlib import Path

import psutil
import pytest
import yaml

import wdd as package
from tests.running import REPOSITORY, TINY, assert_same_run, finish, launch, metrics, result, wait_for, wdd
from wdd.settings.arguments import Layer, read_layers
from wdd.sweep.plan import plan_runs
from wdd.sweep.study import read_study
from wdd.training.setup import resolve

pytestmark = pytest.mark.usefixtures("workplace")
SWEEP = Path("lightning_logs/study")


def write_study(**content):
    configs = [{"config": ["demo.yaml", str(REPOSITORY / "tests" / "tiny.yaml")]}]
    Path("study.yaml").write_text(yaml.safe_dump({"configs": configs} | content, sort_keys=False))


def planned(name="study.yaml", *flags):
    return plan_runs(read_study(name, read_layers(list(flags))), SWEEP, "32-true", here=True)


def ended(sweep=SWEEP):
    return {path.parent.name: path.stat().st_mtime_ns for path in sweep.glob("*/result.json")}


@pytest.mark.parametrize(
    ("study", "runs"),
    [
        ("formulations", 90),
        ("lr_wd", 1210),
        ("lr_beta1", 660),
        ("sgd", 50),
        ("xie", 12),
        ("strong_decay", 540),
        ("demo", 18),
        ("reduced", 60),
    ],
)
def test_each_shipped_study_plans(study, runs):
    digits = ["--data.source=digits", "--data.train_size=null", "--data.test_size=null"]
    assert len(planned(f"{study}.yaml", *digits)) == runs


def test_the_papers_grids_are_powers_of_two():
    values = {flag: set() for flag in ("optimizer.lr", "optimizer.weight_decay")}
    for _, settings in planned("lr_wd.yaml", "--data.source", "digits"):
        for flag, seen in values.items():
            seen.add(settings[flag])
    assert sorted(values["optimizer.lr"]) == [0.1 * 2.0**power for power in range(-10, 1)]
    assert sorted(values["optimizer.weight_decay"]) == [1e-3 * 2.0**power for power in range(-10, 1)]


def test_the_planner_gives_each_run_the_settings_that_fit_would():
    grid = {
        "optimizer": {"decay": ["fixed", "l2"], "betas.0": {"from": 0.25, "to": 0.9, "points": 2}},
        "optimizer.weight_decay": [1, 0.5],
        "data.batch_size": [16, 32],
    }
    write_study(grid=grid, seeds=[0, 5])
    runs = planned()
    assert len(runs) == 32
    for task, settings in runs[::3]:
        assert json.dumps(resolve([Layer(task.shared | task.own)]).settings) == json.dumps(settings)


def test_identity_follows_the_mathematics_alone():
    write_study(grid={"optimizer.weight_decay": [1, 1.0, 0.5]})

    def identities(*flags):
        return {task.identity for task, _ in planned("study.yaml", *flags)}

    assert len(base := identities()) == 2
    assert identities("--trainer.log_every_n_steps=1", "--name=other", "--schedule.floor=0") == base
    assert identities("--optimizer.weight_decay=0.5") < base
    for change in (
        "--schedule.floor=0.1",
        "--data.flip=true",
        "--trainer.precision=64",
        "--seed_everything=1",
    ):
        assert not identities(change) & base


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            {"grid": {"optimizer.weight_decay": [1, 100]}},
            "wd=100: --optimizer.weight_decay 100 at lr 0.01 gives d = 1",
        ),
        ({"grid": {"optimizer.lr": [1e-3, -1]}}, "--optimizer.lr must be above 0"),
        ({"grid": {"optimizer.lr": [1e-3, "0,01"]}}, "--optimizer.lr cannot be '0,01'"),
        ({"grid": {"optimizer.lr": []}}, "no values"),
        ({"grid": {"optimizer.rate": [1, 2]}}, "--optimizer.rate is not a setting"),
        ({"grid": {"data.batch_size": [32, 33.5]}}, "expected int"),
        ({"grid": {"data.train_size": [150, 10**6]}}, "--data.train_size"),
        ({"grid": {"model.network": ["tests.networks.tiny", "nowhere.Net"]}}, "nowhere"),
        ({"grid": {"optimizer.lr": {"from": 0, "to": 1, "points": 3}}}, "above 0"),
        (
            {"grid": {flag: {"from": 1, "to": 2, "points": 1000} for flag in "abc"}},
            "1,000,000,000 runs, and the limit",
        ),
        ({"seeds": 3}, "must be a list"),
        ({"seeds": [0, -1]}, "--seed_everything"),
        ({"seed": [0]}, "`seed:` is not a key"),
        ({"configs": ["adamx.yaml"]}, "adamx.yaml: no such file"),
        ({"set": {"trainer.devices": 2}}, "one device"),
    ],
)
def test_the_whole_grid_is_checked_before_any_run(capsys, content, cause):
    write_study(**content)
    assert wdd("sweep", "study.yaml") == 2
    assert cause in capsys.readouterr().err
    assert not SWEEP.exists()


def test_a_swept_run_is_the_same_fit_alone_and_is_reused(capsys):
    write_study(grid={"optimizer.lr": [1e-2, 1e38], "optimizer.weight_decay": 0}, seeds=[1])
    assert wdd("sweep", "study.yaml", "--trainer.enable_checkpointing", "true") == 0
    first = ended()
    assert sorted(result(SWEEP / name)["status"] for name in first) == ["diverged", "finished"]
    assert wdd("fit", *TINY, "--optimizer.weight_decay", 0, "--seed_everything", 1, "--run_dir", "alone") == 0
    assert_same_run(next(SWEEP.glob("*lr=0.01,*")), "alone")

    write_study(grid={"optimizer.lr": [1e-2, 1e38], "optimizer.weight_decay": [0, 1e-40]}, seeds=[1, 2])
    capsys.readouterr()
    assert wdd("sweep", "study.yaml", "--dry_run") == 0
    heading, *pending = capsys.readouterr().out.splitlines()
    assert ("8 runs, 6 to do" in heading, len(pending), ended()) == (True, 6, first)
    assert wdd("sweep", "study.yaml") == 0
    assert ended().keys() == {*first, *pending}
    assert ended().items() >= first.items()
    assert len(list(SWEEP.rglob("*.ckpt"))) == 1
    assert len(package.load_runs(SWEEP).summary) == 8


def test_a_study_keeps_its_first_precision(capsys):
    write_study()
    assert wdd("sweep", "study.yaml", "--trainer.precision", "64-true") == 0
    assert wdd("sweep", "study.yaml", "--dry_run") == 0
    assert "0 to do" in capsys.readouterr().out


def test_crashes_stop_no_other_run_and_are_named(capsys, monkeypatch):
    monkeypatch.setenv("WDD_TEST_FAULT", "fault")
    Path("fault").touch()
    grid = {"model.network": "tests.networks.Faulty", "model.network_args.fault": ["raise", "kill", "none"]}
    write_study(grid=grid)
    assert wdd("sweep", "study.yaml") == 1
    raised, _, killed, *_ = capsys.readouterr().err.splitlines()
    assert ("fault=raise" in raised, "planted fault" in raised) == (True, True)
    assert ("fault=kill" in killed, "-9" in killed) == (True, True)
    assert len(ended()) == 1
    Path("fault").unlink()
    assert wdd("sweep", "study.yaml") == 0
    assert len(ended()) == 3


def test_killed_then_run_twice_at_once_it_gives_an_unbroken_sweeps_results():
    write_study(set={"trainer.max_epochs": 40}, seeds=list(range(5)))
    assert wdd("sweep", "study.yaml", "--trainer.default_root_dir", "unbroken") == 0
    process = launch("wdd", "sweep", "study.yaml", "--checkpoint_seconds", 0.01)
    wait_for(lambda: ended() and list(SWEEP.glob("*seed=1*/checkpoints/last.ckpt")))
    for each in [process, *psutil.Process(process.pid).children()][::-1]:
        each.send_signal(signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    before = ended()

    other = launch("wdd", "sweep", "study.yaml")
    assert wdd("sweep", "study.yaml") == 0
    finish(other)
    assert ended().items() >= before.items()
    assert ended().keys() == ended("unbroken" / SWEEP).keys()
    assert all(metrics(SWEEP / name) == metrics("unbroken" / SWEEP / name) for name in ended())
    logs = [(SWEEP / name / "log.txt").read_text() for name in ended()]
    assert [log.count("tensorboard --logdir") for log in logs] == [1] * 5
    assert sum("resuming at step" in log for log in logs) == 1
