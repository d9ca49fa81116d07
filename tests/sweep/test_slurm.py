"""These submit real jobs, so they run only on a one-node Slurm, such as the one that .ci/slurm starts."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.running import TINY, finish, launch, metrics, result, wait_for, wdd
from tests.sweep.test_sweep import SWEEP, ended, write_study


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


@pytest.fixture(autouse=True)
def one_node_slurm(workplace):
    nodes = (
        shutil.which("sinfo") and subprocess.run(["sinfo", "-hNo", "%N"], capture_output=True).stdout.split()
    )
    if len(set(nodes or [])) != 1:
        pytest.skip("needs a one-node Slurm")


def test_a_sweep_outlives_its_shell_a_cancelled_job_and_a_time_limit():
    write_study(set={"trainer.max_epochs": 60}, seeds=list(range(8)))
    assert wdd("sweep", "study.yaml", "--trainer.default_root_dir", "local") == 0

    options = ["--slurm.jobs", 2, "--slurm.time", "0:20:00", "--slurm.comment", "a b; c", "--slurm.mem", "1G"]
    shell = launch("wdd", "sweep", "study.yaml", *options, "--slurm.setup", "echo $SLURM_JOB_ID >> started")
    job = next(line for line in shell.stdout if line.startswith("slurm")).split()[2].rstrip(".")
    shell.kill()
    shell.communicate()
    try:
        assert set(slurm("squeue", "-hj", job, "-o", "%k|%l|%m").splitlines()) == {"a b; c|20:00|1G"}
        wait_for(lambda: len(list(SWEEP.glob("*/config.yaml"))) >= 2)
        slurm("scancel", f"{job}_0")
        slurm("scancel", "--signal=USR2", f"{job}_1")  # Slurm's warning of the time limit
        wait_for(lambda: slurm("squeue", "-hj", job, "-o", "%T").split() == ["PENDING"])
        assert len(ended()) < 8
        slurm("scontrol", "update", f"JobId={job}_1", "StartTime=now")  # Slurm holds a requeued job a while
        wait_for(lambda: len(ended()) == 8)
    finally:
        subprocess.run(["scancel", job])
    assert len(Path("started").read_text().split()) == 3
    assert all(metrics(SWEEP / name) == metrics("local" / SWEEP / name) for name in ended())
    assert any("resuming at step" in log.read_text() for log in SWEEP.glob("*/log.txt"))


def test_an_option_that_sbatch_refuses_is_reported(capsys):
    write_study()
    assert wdd("sweep", "study.yaml", "--slurm.partition", "nowhere") == 2
    assert "nowhere" in capsys.readouterr().err
    assert not (SWEEP / "sweep.json").exists()  # which would have fixed the precision


def test_srun_starts_ddp():
    finish(launch(shutil.which("srun"), "--ntasks", 2, sys.executable, "-m", "wdd", "fit", *TINY))
    (folder,) = Path("lightning_logs/demo").iterdir()
    assert (result(folder)["device"], result(folder)["steps"]) == ("CPU × 2", 15)
