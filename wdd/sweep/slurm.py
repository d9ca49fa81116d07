"""A sweep as a Slurm job array. Each job supervises workers of its own, on the same list of runs."""

import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import compress, count
from pathlib import Path
from typing import Any

import torch

from wdd.errors import InputError, require
from wdd.sweep.supervisor import Supervisor, worker_environments
from wdd.sweep.swept_run import SweptRun
from wdd.training.stopping import StopRequest

FOLDER = "slurm"
_TIME_LIMIT_WARNING = 128 + getattr(signal, "SIGUSR2", 0)
_SECONDS_BETWEEN_LOOKS = 2
_LOOKS_BETWEEN_QUERIES = 5
_WANTS_MORE_TIME = 75  # the exit status with which a job asks to be requeued
# The srun of Slurm 22.05 to 23.02 does not inherit sbatch's --cpus-per-task, and may bind a job to one CPU.
_PASS_ON_CPUS = "[[ -z $SLURM_CPUS_PER_TASK ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK"
# Slurm forgets a pre-empted job that ends within its grace time. The shell asks for the requeue, since the
# signal can come before Python is ready for it. A job that is not RUNNING is cancelled or requeued already.
_REQUEUE = f"""\
status=$?
element=${{SLURM_ARRAY_JOB_ID:+${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID}}
job=${{element:-$SLURM_JOB_ID}}
preempted_at=$(squeue --noheader --jobs "$job" --states RUNNING --Format PreemptTime)
if [[ $preempted_at == *[0-9]* || ( -n $preempted_at && $status == {_WANTS_MORE_TIME} ) ]]; then
    scontrol requeue "$job"
fi
exit $status"""


@dataclass
class SlurmOptions:
    """The `--slurm.*` flags: the number of jobs, set-up lines, and any option of sbatch."""

    jobs: int = 1
    setup: list[str] = field(default_factory=list)
    sbatch: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, flags: list[tuple[str, str]]) -> "SlurmOptions":
        options = cls()
        for option, text in flags:
            options._add(option, text)
        return options

    def _add(self, option: str, text: str) -> None:
        if option == "jobs":
            require(text.isdecimal() and int(text) > 0, f"--slurm.jobs must be at least 1, not {text}")
            self.jobs = int(text)
        elif option == "setup":
            self.setup.append(text)
        else:
            require(text.isprintable() and option.isprintable(), f"--slurm.{option} must be one line of text")
            require(option != "array", "--slurm.array is wdd's to set: give --slurm.jobs")
            self.sbatch[option.replace("-", "_")] = True if text == "true" else text

    @property
    def wants_gpus(self) -> bool:
        return any(option.startswith("gpus") for option in self.sbatch) or "gpu" in str(
            self.sbatch.get("gres")
        )

    def check(self) -> None:
        require(shutil.which("sbatch"), "--slurm.* needs Slurm, and sbatch is not on the PATH")
        require(
            find_spec("submitit"), 'Slurm support is an extra: run `pip install ".[slurm]"` in a clone of wdd'
        )


def submit(runs: Sequence[SweptRun], options: SlurmOptions, workers: int | None, sweep_dir: Path) -> str:
    """Submit the array, and return its job id."""
    import submitit

    executor = submitit.SlurmExecutor(sweep_dir.absolute() / FOLDER)
    jobs = min(options.jobs, len(runs))
    executor.update_parameters(
        job_name=f"wdd-{sweep_dir.name}",
        time=None,  # the partition's own limit, in place of submitit's five minutes
        array_parallelism=jobs,
        stderr_to_stdout=True,
        setup=[_PASS_ON_CPUS, *options.setup, "set +e"],
        teardown=[_REQUEUE],
        additional_parameters={"requeue": True} | options.sbatch,
    )
    try:
        submitted = executor.map_array(_job, [runs] * jobs, [workers] * jobs)
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"sbatch refused the jobs: {str(error).strip()}") from None
    return submitted[0].job_id.partition("_")[0]


def _job(runs: Sequence[SweptRun], workers: int | None) -> None:
    stop = StopRequest()
    signal.signal(signal.SIGUSR2, lambda *_: setattr(stop, "exit_status", _TIME_LIMIT_WARNING))
    supervisor = Supervisor(runs, stop, lambda run: None, patient=False)
    with stop.listening():
        supervisor.run(worker_environments(workers, torch.cuda.device_count(), torch.get_num_threads()))
    if stop.exit_status == _TIME_LIMIT_WARNING:
        # A job that saves nothing before its time limit would be requeued for ever.
        stuck = "Not requeued: the time limit came before any result or checkpoint. Raise --slurm.time."
        sys.exit(_WANTS_MORE_TIME if supervisor.has_progressed else stuck)


def follow(
    job_id: str, runs: Sequence[SweptRun], stop: StopRequest, on_settled: Callable[[SweptRun], None]
) -> None:
    """Watch the run folders until every run has settled, or no job is left. The jobs need no watcher."""
    waiting, jobs_live = list(runs), True
    for look in count(1):
        settled = [run.is_settled for run in waiting]
        for run in compress(waiting, settled):
            on_settled(run)
        waiting = [run for run, is_settled in zip(waiting, settled, strict=True) if not is_settled]
        if not waiting or not jobs_live or stop.exit_status:
            return
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        if look % _LOOKS_BETWEEN_QUERIES == 0:
            queue = subprocess.run(["squeue", "--noheader", "--jobs", job_id], capture_output=True, text=True)
            # Any other failure is a busy controller, which says nothing of the jobs.
            jobs_live = bool(queue.stdout) or (queue.returncode != 0 and "Invalid job id" not in queue.stderr)
