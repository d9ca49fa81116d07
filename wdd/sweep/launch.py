"""One launch of a sweep: plan it, do what is pending, and say how it went."""

import math
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from wdd.config.flags import Flags, stack
from wdd.decay.wording import count, line
from wdd.progress import progress_bar
from wdd.runs.folder import PlannedRun, logs_folder, plan_lock, read_plan, write_plan
from wdd.sweep import slurm
from wdd.sweep.plan import plan_runs
from wdd.sweep.study import Study
from wdd.sweep.supervisor import Supervisor, worker_environments
from wdd.sweep.task import Task
from wdd.training.devices import accelerator_of, precision_of
from wdd.training.stopping import StopRequest


def launch(study: Study, slurm_flags: list[tuple[str, str]], workers: int | None, dry_run: bool) -> int:
    """Returns the exit status."""
    cluster = slurm.SlurmOptions.parse(slurm_flags) if slurm_flags else None
    if cluster and not dry_run:
        cluster.check()
    given = {"trainer.accelerator": "auto"} | stack(
        layer.flags for layer in study.arms[0].layers + study.arms[0].overrides
    )
    sweep_dir = logs_folder(given, study.name)
    precision = read_plan(sweep_dir)[0] or _default_precision(given, cluster)
    runs = plan_runs(study, sweep_dir.absolute(), precision, here=cluster is None)
    if dry_run:
        pending = _announce(study, _in_known_folders(runs, sweep_dir), sweep_dir)
        sys.stdout.writelines(f"{task.path.name}\n" for task in pending)
        return 0
    with _recording(runs, sweep_dir, precision) as tasks:
        pending = _announce(study, tasks, sweep_dir)
        for task in pending:
            task.folder.crash_report.unlink(missing_ok=True)
        job_id = slurm.submit(pending, cluster, workers, sweep_dir) if pending and cluster else None

    stop = StopRequest()
    if job_id:
        note = f"job {job_id}. It goes on without this command; `scancel {job_id}` stops it."
        print(line("slurm", note), flush=True)
    with stop.listening(), _progress(len(tasks), len(pending)) as on_settled:
        if job_id:
            slurm.follow(job_id, pending, stop, on_settled)
        else:
            gpus = torch.cuda.device_count() if accelerator_of(given) == "cuda" else 0
            supervisor = Supervisor(pending, stop, on_settled, patient=True)
            supervisor.run(worker_environments(workers, gpus, torch.get_num_threads()))
    return _summarise(pending, sweep_dir, stop, job_id)


def _announce(study: Study, tasks: list[Task], sweep_dir: Path) -> list[Task]:
    """Say how much is left, and return it."""
    pending = [task for task in tasks if not task.folder.has_ended]
    state = f"{study.name}: {count(len(tasks), 'run')}, {len(pending):,} to do, in {sweep_dir}"
    print(line("study", state), flush=True)
    return pending


def _default_precision(given: Flags, cluster: slurm.SlurmOptions | None) -> str:
    if cluster:  # the login node's devices say nothing of the jobs'
        return "bf16-mixed" if cluster.wants_gpus else "32-true"
    return precision_of(given | {"trainer.precision": None})


def _in_known_folders(runs: list[tuple[Task, Flags]], sweep_dir: Path) -> list[Task]:
    """A run keeps the folder that it was first given, even if the study now labels it otherwise."""
    names = [run.folder for run in read_plan(sweep_dir)[1]] + [path.name for path in sweep_dir.glob("*")]
    known = {name.rpartition(",")[2]: name for name in names}
    return [
        task._replace(path=task.path.with_name(known.get(task.identity, task.path.name))) for task, _ in runs
    ]


@contextmanager
def _recording(runs: list[tuple[Task, Flags]], sweep_dir: Path, precision: str) -> Iterator[list[Task]]:
    """The tasks, which become the sweep's plan unless the block fails, as a refused submission does."""
    sweep_dir.mkdir(parents=True, exist_ok=True)
    with plan_lock(sweep_dir):
        tasks = _in_known_folders(runs, sweep_dir)
        yield tasks
        planned = [
            PlannedRun(task.path.name, task.shared.get("name", "run"), settings)
            for task, (_, settings) in zip(tasks, runs, strict=True)
        ]
        # One config's own precision must not become that of the others when they resume.
        shared, *others = {settings["trainer.precision"] for _, settings in runs}
        write_plan(sweep_dir, read_plan(sweep_dir)[0] or (precision if others else shared), planned)


@contextmanager
def _progress(total: int, pending: int) -> Iterator[Callable[[Task], None]]:
    bar = progress_bar()
    row = bar.add_task("runs", total=total, completed=total - pending)
    # The pace is counted from the launch: runs can take hours, and those that start together end together.
    bar.speed_estimate_period = math.inf
    bar.advance(row, 0)

    def on_settled(task: Task) -> None:
        bar.advance(row)
        if bar.disable:
            print(f"{bar.tasks[row].completed:.0f}/{total}  {task.path.name}  {_outcome(task)}", flush=True)

    bar.start()
    try:
        yield on_settled
    finally:
        bar.live.stop()


def _outcome(task: Task) -> str:
    if not task.folder.has_ended:
        return "crashed"
    result = task.folder.read_result()
    return "diverged" if result.status == "diverged" else f"test error {result.final_test_error:.2%}"


def _summarise(attempted: list[Task], sweep_dir: Path, stop: StopRequest, job_id: str | None) -> int:
    unfinished = [task for task in attempted if not task.folder.has_ended]
    for task in unfinished:
        if (report := task.folder.crash_report).exists():
            cause = report.read_text(encoding="utf-8").partition("\n")[0]
            print(line("crashed", f"{task.path.name}: {cause}"), file=sys.stderr)
            print(line("", f"see {report}"), file=sys.stderr)
    if unfinished:
        remedy = "The same command does them."
        if job_id and stop.exit_status:
            remedy = f"Job {job_id} goes on with them."
        elif job_id:
            remedy += f" The jobs' output is in {sweep_dir / slurm.FOLDER}"
        print(line("unfinished", f"{len(unfinished):,} of the runs. {remedy}"), file=sys.stderr)
    print(line("report", f"wdd report {shlex.quote(str(sweep_dir))}"))
    return (stop.exit_status or 1) if unfinished else 0
