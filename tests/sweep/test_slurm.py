"""These submit and pre-empt real jobs, so they run only on the one-node Slurm that .ci/slurm starts."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

from tests.running import TINY, finish, launch, metrics, result, wait_for, wdd
from tests.sweep.test_sweep import SWEEP, ended, write_study

STALLING = {"model.network": "tests.networks.Stalling", "trainer.max_epochs": 60}


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


@pytest.fixture(autouse=True)
def own_cluster(workplace, tmp_path_factory):
    if "ClusterName=wdd\n" not in Path(os.environ.get("SLURM_CONF", os.devnull)).read_text():
        pytest.skip("needs the Slurm that .ci/slurm starts")
    with FileLock(tmp_path_factory.getbasetemp().parent / "slurm.lock"):  # or they would pre-empt each other
        yield


@contextmanager
def submitted(*options):
    """The id of a sweep's jobs, whose shell has been killed. Their runs stall until `go_on` is called."""
    Path("stall").touch()
    setup = "set -eu; echo ${SRUN_CPUS_PER_TASK-} >> started"
    shell = launch("wdd", "sweep", "study.yaml", *options, "--slurm.setup", setup)
    job = next(line for line in shell.stdout if line.startswith("slurm")).split()[2].rstrip(".")
    shell.kill()
    shell.communicate()
    try:
        yield job
    finally:
        subprocess.run(["scancel", job])
        print(*(log.read_text() for log in SWEEP.glob("slurm/*.out")))  # shown if the test fails


def states(job):
    return slurm("squeue", "-hj", job, "-o", "%T").split()


def wait_for_runs_to_start(count):
    wait_for(lambda: len(list(SWEEP.glob("*/config.yaml"))) == count)


def go_on(job):
    """Let a requeued job finish. Slurm would hold it for two minutes."""
    wait_for(lambda: states(job) == ["PENDING"])
    assert not ended()
    Path("stall").unlink()
    # A node refuses a job in the same second in which it ended it.
    slurm(
        "scontrol", "update", "JobId=" + slurm("squeue", "-hrj", job, "-o", "%i").strip(), "StartTime=now+2"
    )
    wait_for(lambda: not states(job))


def preempt():
    slurm("sbatch", "--partition=urgent", "--exclusive", "--output=/dev/null", "--wrap=true")


def starts():
    return Path("started").read_text().count("\n")


def test_a_sweep_outlives_its_shell_a_cancelled_job_and_a_time_limit():
    write_study(set=STALLING, seeds=[0, 1, 2])
    assert wdd("sweep", "study.yaml", "--trainer.default_root_dir", "local") == 0
    options = ["--slurm.jobs", 2, "--slurm.time", "0:20:00", "--slurm.comment", "a b; c", "--slurm.mem", "1G"]
    with submitted(*options, "--slurm.cpus-per-task", 2) as job:
        assert set(slurm("squeue", "-hj", job, "-o", "%k|%l|%m").splitlines()) == {"a b; c|20:00|1G"}
        wait_for_runs_to_start(2)
        slurm("scancel", f"{job}_0")
        slurm("scancel", "--signal=USR2", f"{job}_1")  # Slurm's warning of the time limit
        go_on(job)
    assert (Path("started").read_text().split(), len(ended())) == (["2"] * 3, 3)
    assert all(metrics(SWEEP / name) == metrics("local" / SWEEP / name) for name in ended())
    assert sum("resuming at step" in log.read_text() for log in SWEEP.glob("*/log.txt")) == 2


@pytest.mark.parametrize("partition", ["main", "graceful"])
def test_a_preempted_job_comes_back_and_resumes(partition):
    write_study(set=STALLING)
    with submitted("--slurm.partition", partition) as job:
        wait_for_runs_to_start(1)
        preempt()
        go_on(job)
    (name,) = ended()
    assert (starts(), "resuming at step" in (SWEEP / name / "log.txt").read_text()) == (2, True)


def test_a_job_with_nothing_to_show_at_its_time_limit_says_so_and_ends():
    write_study(set=STALLING | {"trainer.enable_checkpointing": False})
    with submitted() as job:
        wait_for_runs_to_start(1)
        slurm("scancel", "--signal=USR2", job)
        wait_for(lambda: not states(job))
    assert "Raise --slurm.time" in next(SWEEP.glob("slurm/*.out")).read_text()


def test_an_option_that_sbatch_refuses_is_reported(capsys):
    write_study()
    assert wdd("sweep", "study.yaml", "--slurm.partition", "nowhere") == 2
    assert "nowhere" in capsys.readouterr().err
    assert not (SWEEP / "sweep.json").exists()  # which would have fixed the precision


def test_srun_starts_ddp():
    finish(launch(shutil.which("srun"), "--ntasks", 2, sys.executable, "-m", "wdd", "fit", *TINY))
    (folder,) = Path("lightning_logs/demo").iterdir()
    assert (result(folder)["device"], result(folder)["steps"]) == ("CPU × 2", 15)
