import gc
import json
import signal
import threading
from pathlib import Path

import psutil
import pytest
import yaml

import wdd as package
from tests.running import (
    REPOSITORY,
    TINY,
    assert_same_run,
    curves,
    finish,
    launch,
    metrics,
    result,
    sweep_in_this_process,
    wait_for,
    wdd,
)
from wdd.config.arguments import Layer, read_layers
from wdd.sweep import launch as launching
from wdd.sweep import worker
from wdd.sweep.plan import plan_runs
from wdd.sweep.study import read_study
from wdd.sweep.supervisor import Supervisor
from wdd.tasks.images import Classifier
from wdd.training.cli import complete_config
from wdd.training.stopping import StopRequest
from wdd.training.task import DataCache

pytestmark = pytest.mark.usefixtures("workplace")
SWEEP = Path("lightning_logs/study")


def write_study(**content):
    configs = [{"config": ["demo.yaml", str(REPOSITORY / "tests" / "tiny.yaml")]}]
    Path("study.yaml").write_text(yaml.safe_dump({"configs": configs} | content, sort_keys=False))


def planned(name="study.yaml", *flags):
    plan = plan_runs(read_study(name, read_layers(list(flags))), SWEEP, {"trainer.precision": 32}, here=True)
    return [(each.run, each.identity.settings) for each in plan]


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
        ("reduced", 36),
        ("full_length", 6),
        ("full_length_strong", 2),
        ("text", 54),
    ],
)
def test_each_shipped_study_plans(study, runs):
    Path("play.txt").write_text("To be, or not to be, that is the question.\n" * 100)
    source = "play.txt" if study == "text" else "digits"
    offline = [f"--data.source={source}", "--data.train_size=null"]
    assert len(planned(f"{study}.yaml", *offline, "--data.test_size=100")) == runs


def test_the_papers_grids_are_powers_of_two():
    adam, adamw = (arm.axes for arm in read_study("lr_wd.yaml", []).arms)
    for flag, largest in {"optimizer.lr": 0.1, "optimizer.weight_decay": 1e-3}.items():
        assert adam[flag] == adamw[flag] == [largest * 2.0**power for power in range(-10, 1)]


def test_the_planner_gives_each_run_the_settings_that_fit_would():
    grid = {
        "optimizer": {"decay": ["fixed", "l2"], "betas.0": {"from": 0.25, "to": 0.9, "points": 2}},
        "optimizer.weight_decay": [1, 0.5],
        "data.batch_size": [16, 32],
        "trainer.precision": [32, 64],
        "trainer.devices": 1,
    }
    write_study(grid=grid, seeds=[0, 5])
    runs = planned()
    assert len(runs) == 64
    for run, settings in runs[::7]:
        assert json.dumps(
            complete_config([Layer(run.flags | {"seed_everything": run.seed})]).settings
        ) == json.dumps(settings)


@pytest.mark.parametrize(
    ("free", "flags", "threads_of_each"),
    [(2**50, [], ["2"] * 4), (2**20, [], [None]), (2**50, ["--workers=2"], ["4"] * 2)],
)
def test_workers_share_a_cpu_as_far_as_its_memory_allows(monkeypatch, free, flags, threads_of_each):
    started = []
    monkeypatch.setattr(launching.torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(launching, "free_memory", lambda device: free)
    monkeypatch.setattr(Supervisor, "run", lambda _, environments: started.extend(environments))
    write_study(seeds=[0, 1, 2, 3])
    wdd("sweep", "study.yaml", "--trainer.accelerator=cpu", *flags)
    assert [environment.get("OMP_NUM_THREADS") for environment in started] == threads_of_each


def test_the_plan_knows_that_a_larger_batch_takes_more_memory():
    write_study(grid={"data.batch_size": [16, 32]}, seeds=[0])
    small, large = plan_runs(read_study("study.yaml", []), SWEEP, {"trainer.precision": 32}, here=True)
    assert 0 < small.memory < large.memory


def test_identity_follows_the_mathematics_alone():
    write_study(grid={"optimizer.weight_decay": [1, 1.0, 0.5]})

    def identities(*flags):
        return {run.digest for run, _ in planned("study.yaml", *flags)}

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
            "study.yaml: --optimizer.weight_decay 100 at lr 0.01 gives d = 1",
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
        ({"grid": {"trainer.num_nodes": [1, 2]}}, "leave out --trainer.num_nodes"),
        ({"grid": {"model.network_args.dropout": [0.1, 7]}}, "between 0 and 1"),
        ({"grid": {"optimizer.lr": {}}}, "a range has"),
        ({"set": {"data.source": ["digits", "other"]}}, "data.source takes one path or name"),
    ],
)
def test_the_whole_grid_is_checked_before_any_run(capsys, content, cause):
    write_study(**content)
    assert wdd("sweep", "study.yaml") == 2
    assert cause in capsys.readouterr().err
    assert not SWEEP.exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--run_dir here", "takes no --run_dir"),
        ("--ckpt_path last.ckpt", "takes no --ckpt_path"),
        ("--trainer.max_time 00:00:00:01", "takes no --trainer.max_time"),
        ("--dry-run", "unrecognized arguments: --dry-run"),
        ("-c adamx.yaml", "adamx.yaml: no such file"),
        ("--dry_run --slurm.gpus 1 --trainer.accelerator cuda --trainer.profiler slow", "profiler"),
    ],
)
def test_flags_that_cannot_work_are_refused(capsys, words, cause):
    write_study()
    assert wdd("sweep", "study.yaml", *words.split()) == 2
    assert cause in capsys.readouterr().err


def test_paths_are_relative_to_the_study():
    paths = {"data.source": "images", "data.cache_dir": "cache", "trainer.default_root_dir": "out"}
    write_study(set=paths, grid={"data.source": ["digits", "images"]})
    Path("a b").mkdir()
    (arm,) = read_study(str(Path("study.yaml").rename("a b/study.yaml")), []).arms
    assert {flag: f"a b/{name}" for flag, name in paths.items()} in [layer.flags for layer in arm.layers]
    assert arm.axes == {"data.source": ["digits", "a b/images"]}


def test_a_flag_replaces_only_its_own_axis():
    write_study(grid={"optimizer.betas.0": [0.5, 0.9], "model.network_args.width2": [1, 2]})
    flags = read_layers(["--optimizer.betas=[0.8, 0.9]", "--model.network_args.width=3"])
    assert list(read_study("study.yaml", flags).arms[0].axes) == ["model.network_args.width2"]


def test_a_swept_run_is_the_same_fit_alone_and_is_reused(capsys, monkeypatch):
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
    sweep_in_this_process(monkeypatch)
    assert wdd("sweep", "study.yaml") == 0
    assert ended().keys() == {*first, *pending}
    assert ended().items() >= first.items()
    assert len(list(SWEEP.rglob("*.ckpt"))) == 1
    assert len(package.load_runs(SWEEP).summary) == 8


def test_a_study_keeps_its_first_precision(capsys, monkeypatch):
    sweep_in_this_process(monkeypatch)
    write_study()
    assert wdd("sweep", "study.yaml", "--trainer.precision", "64-true") == 0
    assert wdd("sweep", "study.yaml", "--dry_run") == 0
    assert "0 to do" in capsys.readouterr().out


def test_one_configs_precision_does_not_spread_on_resume(capsys, monkeypatch):
    monkeypatch.setattr(Supervisor, "run", lambda *_: None)
    config = ["demo.yaml", str(REPOSITORY / "tests" / "tiny.yaml")]
    write_study(configs=[{"config": config, "set": {"trainer.precision": 64}}, {"config": config}])
    assert wdd("sweep", "study.yaml") == 1
    first = (SWEEP / "sweep.json").read_text()
    assert wdd("sweep", "study.yaml") == 1
    assert (SWEEP / "sweep.json").read_text() == first
    assert capsys.readouterr().out.count("2 runs") == 2


def test_time_left_counts_from_the_launch(monkeypatch):
    bar, now = launching.progress_bar(), [0.0]
    bar.get_time = lambda: now[0]
    monkeypatch.setattr(launching, "progress_bar", lambda: bar)
    write_study(seeds=[0, 1])
    with launching._progress(total=7, pending=6) as on_settled:
        for now[0], (run, _) in zip((7199, 7200), planned(), strict=True):
            on_settled(run)
    assert bar.tasks[0].time_remaining == pytest.approx(2 * 7200, abs=1)


def test_a_worker_is_no_rank_of_srun_and_knows_when_it_kept_nothing(monkeypatch):
    write_study(grid={"trainer.max_epochs": [1, 10**5]}, set={"trainer.enable_checkpointing": False})
    (short, _), (endless, _) = planned()
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setenv("SLURM_PROCID", "1")
    SWEEP.mkdir(parents=True)
    stop, progressed = StopRequest(), []

    def on_settled(run):
        progressed.append(supervisor.has_progressed)
        supervisor.has_progressed = False

    def stop_in_the_endless_run():
        wait_for(endless.folder.config.exists)
        stop.exit_status = 1

    supervisor = Supervisor([short, endless], stop, on_settled, patient=False)
    threading.Thread(target=stop_in_the_endless_run, daemon=True).start()
    supervisor.run([{}])
    assert (progressed, supervisor.has_progressed, endless.is_settled) == ([True], False, False)
    assert result(short.path)["device"] == "CPU"
    assert "test/error" in curves(short.path)


def test_crashes_stop_no_other_run_and_are_named(capsys, monkeypatch):
    monkeypatch.setenv("WDD_TEST_FAULT", "fault")
    Path("fault").touch()
    grid = {"model.network": "tests.networks.Faulty", "model.network_args.fault": ["raise", "none", "kill"]}
    write_study(grid=grid)
    assert wdd("sweep", "study.yaml") == 1
    out, err = capsys.readouterr()
    assert "3/3  demo,fault=kill" in out
    raised, _, killed, *_ = err.splitlines()
    assert ("fault=raise" in raised, "planted fault" in raised) == (True, True)
    assert ("fault=kill" in killed, "-9" in killed) == (True, True)
    assert len(ended()) == 1
    Path("fault").unlink()
    sweep_in_this_process(monkeypatch)
    assert wdd("sweep", "study.yaml") == 0
    assert len(ended()) == 3


def test_killed_then_run_twice_at_once_it_gives_an_unbroken_sweeps_results(monkeypatch):
    stalling = {"model.network": "tests.networks.Stalling", "trainer.max_epochs": 40}
    write_study(set=stalling, grid={"model.network_args.seconds": [0, 0.3]}, seeds=[0, 1, 2])
    with monkeypatch.context() as patched:
        sweep_in_this_process(patched)
        assert wdd("sweep", "study.yaml", "--trainer.default_root_dir", "unbroken") == 0
    Path("stall").touch()
    process = launch("wdd", "sweep", "study.yaml", "--checkpoint_seconds", 0.01)
    wait_for(lambda: list(SWEEP.glob("*seconds=0.3*/checkpoints/last.ckpt")))
    for each in [process, *psutil.Process(process.pid).children()][::-1]:
        each.send_signal(signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    before = ended()
    assert before
    Path("stall").unlink()

    other = launch("wdd", "sweep", "study.yaml")
    assert wdd("sweep", "study.yaml") == 0
    finish(other)
    assert ended().items() >= before.items()
    assert ended().keys() == ended("unbroken" / SWEEP).keys()
    assert all(metrics(SWEEP / name) == metrics("unbroken" / SWEEP / name) for name in ended())
    logs = [(SWEEP / name / "log.txt").read_text() for name in ended()]
    assert [log.count("tensorboard --logdir") for log in logs] == [1] * 6
    assert sum("resuming at step" in log for log in logs) == 1


def test_a_worker_frees_each_run_before_the_next():
    def alive():
        return sum(type(each) is Classifier for each in gc.get_objects())

    write_study()
    ((run, _),) = planned()
    gc.collect()
    before = alive()
    assert worker._attempt(run, StopRequest(), DataCache(1))
    assert (run.folder.has_ended, alive()) == (True, before)
