"""One launch of a sweep: plan it, do what is pending, and say how it went."""

import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from wdd.progress import progress_bar
from wdd.runs.folder import PlannedRun, folder_name, plan_lock, read_plan, write_plan
from wdd.settings.flags import Flags, stack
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
    root = Path(str(given.get("trainer.default_root_dir") or "")).expanduser()
    sweep_dir = root / "lightning_logs" / folder_name(study.name)
    precision = read_plan(sweep_dir)[0] or _default_precision(given, cluster)
    runs = plan_runs(study, sweep_dir.absolute(), precision, here=cluster is None)
    tasks = _in_known_folders(runs, sweep_dir) if dry_run else _recorded(runs, sweep_dir)
    pending = [task for task in tasks if not task.folder.has_ended]

    print(
        f"{'study':11}{study.name}: {len(tasks):,} runs, {len(pending):,} to do, in {sweep_dir}", flush=True
    )
    if dry_run:
        sys.stdout.writelines(f"{task.path.name}\n" for task in pending)
        return 0
    for task in pending:
        task.folder.crash_report.unlink(missing_ok=True)
    stop = StopRequest()
    if pending and cluster:
        job_id = slurm.submit(pending, cluster, workers, sweep_dir)
        print(
            f"{'slurm':11}job {job_id}. It goes on without this command; `scancel {job_id}` stops it.",
            flush=True,
        )
        with stop.listening(), _progress(len(tasks), len(pending)) as on_settled:
            slurm.follow(job_id, pending, stop, on_settled)
    elif pending:
        gpus = torch.cuda.device_count() if accelerator_of(given) == "cuda" else 0
        with stop.listening(), _progress(len(tasks), len(pending)) as on_settled:
            supervisor = Supervisor(pending, stop, on_settled, patient=True)
            supervisor.run(worker_environments(workers, gpus, torch.get_num_threads()))
    return _summarise(pending, sweep_dir, stop)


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


def _recorded(runs: list[tuple[Task, Flags]], sweep_dir: Path) -> list[Task]:
    sweep_dir.mkdir(parents=True, exist_ok=True)
    with plan_lock(sweep_dir):
        tasks = _in_known_folders(runs, sweep_dir)
        planned = [
            PlannedRun(task.path.name, task.shared.get("name", "run"), settings)
            for task, (_, settings) in zip(tasks, runs, strict=True)
        ]
        write_plan(sweep_dir, read_plan(sweep_dir)[0] or planned[0].settings["trainer.precision"], planned)
    return tasks


@contextmanager
def _progress(total: int, pending: int) -> Iterator[Callable[[Task], None]]:
    bar = progress_bar()
    row = bar.add_task("runs", total=total, completed=total - pending)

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


def _summarise(attempted: list[Task], sweep_dir: Path, stop: StopRequest) -> int:
    unfinished = [task for task in attempted if not task.folder.has_ended]
    for task in unfinished:
        if (report := task.folder.crash_report).exists():
            cause = report.read_text(encoding="utf-8").strip().rpartition("\n")[2]
            print(f"{'crashed':11}{task.path.name}: {cause}\n{'':11}see {report}", file=sys.stderr)
    if unfinished:
        print(
            f"{'unfinished':11}{len(unfinished):,} of the runs. The same command does them.", file=sys.stderr
        )
    print(f"{'report':11}wdd report {shlex.quote(str(sweep_dir))}")
    return (stop.exit_status or 1) if unfinished else 0
