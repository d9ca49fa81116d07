"""One launch of a sweep: plan it, do what is pending, and say how it went."""

import math
import shlex
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from wdd.config.arguments import stack_layers
from wdd.config.fields import read_fields
from wdd.config.trainer import TrainerConfig
from wdd.data.memory import free_memory
from wdd.decay.wording import count, line
from wdd.progress import progress_bar
from wdd.runs.folder import PlannedRun, logs_folder, plan_lock, read_plan, write_plan
from wdd.sweep import slurm
from wdd.sweep.earlier_runs import bring_up_to_date, earlier_runs, in_known_folders, require_up_to_date
from wdd.sweep.plan import Planned, plan_runs
from wdd.sweep.study import Study
from wdd.sweep.supervisor import Supervisor, cpu_workers, worker_environments
from wdd.sweep.swept_run import SweptRun
from wdd.training.console import score_text
from wdd.training.devices import accelerator_of, precision_of
from wdd.training.process import tuned_process
from wdd.training.stopping import StopRequest


def launch(
    study: Study,
    slurm_flags: list[tuple[str, str]],
    workers: int | None,
    dry_run: bool,
    run_again: bool,
    harmless_edits: tuple[str, ...],
) -> int:
    """Plan the study, do or submit its pending runs, and return the command's exit status."""
    cluster = slurm.SlurmOptions.parse(slurm_flags) if slurm_flags else None
    if cluster and not dry_run:
        cluster.check()
    trainer = _place_of(study)
    sweep_dir = logs_folder(trainer.default_root_dir, study.name)
    precision = read_plan(sweep_dir)[0] or _default_precision(trainer, cluster)
    # A job that has asked for a GPU must fail where it finds none, and not train on the CPU.
    defaults = {"trainer.accelerator": "cuda"} if cluster and cluster.wants_gpus else {}
    with tuned_process():
        plan = plan_runs(
            study, sweep_dir.absolute(), defaults | {"trainer.precision": precision}, not cluster
        )
    placed = in_known_folders(plan, sweep_dir)
    earlier = earlier_runs(placed, sweep_dir, harmless_edits)
    if not run_again:
        require_up_to_date(earlier, sweep_dir)
    if dry_run:
        outdated = {run.folder.path.name for run in earlier if run.is_outdated}
        pending = _announce(study, [each.run for each in placed], sweep_dir, outdated)
        sys.stdout.writelines(f"{run.path.name}\n" for run in pending)
        return 0
    bring_up_to_date(earlier, sweep_dir)
    with _recording(plan, sweep_dir, precision) as runs:
        pending = [run._replace(harmless_edits=harmless_edits) for run in _announce(study, runs, sweep_dir)]
        for run in pending:
            run.folder.crash_report.unlink(missing_ok=True)
        job_id = slurm.submit(pending, cluster, workers, sweep_dir) if pending and cluster else None

    stop = StopRequest()
    if job_id:
        note = f"job {job_id}. It goes on without this command; `scancel {job_id}` stops it."
        print(line("slurm", note), flush=True)
    with stop.listening(), _progress(len(runs), len(pending)) as on_settled:
        if job_id:
            slurm.follow(job_id, pending, stop, on_settled)
        else:
            gpus = torch.cuda.device_count() if accelerator_of(trainer) == "cuda" else 0
            threads = torch.get_num_threads()
            if workers is None and accelerator_of(trainer) == "cpu":
                workers = cpu_workers(len(pending), threads, _room_for_workers(plan))
            supervisor = Supervisor(pending, stop, on_settled, patient=True)
            supervisor.run(worker_environments(workers, gpus, threads))
    return _summarise(pending, sweep_dir, stop, job_id)


def _room_for_workers(plan: list[Planned]) -> int:
    """How many of the largest run fit in half of the free memory. The rest allows for a poor estimate."""
    imports_and_data = psutil.Process().memory_info().rss  # planning has loaded both, as each worker will
    return free_memory(torch.device("cpu")) // 2 // (imports_and_data + max(run.memory for run in plan))


def _place_of(study: Study) -> TrainerConfig:
    """Where the first config runs and stores its runs, which holds for the whole sweep."""
    flags = stack_layers(study.arms[0].layers + study.arms[0].overrides)
    given = {
        name: flags[flag]
        for name in ("accelerator", "default_root_dir")
        if (flag := f"trainer.{name}") in flags
    }
    return TrainerConfig(**read_fields(TrainerConfig, given, "trainer."))


def _announce(
    study: Study, runs: list[SweptRun], sweep_dir: Path, outdated: Collection[str] = ()
) -> list[SweptRun]:
    """Say how much is left, and return it."""
    pending = [run for run in runs if run.path.name in outdated or not run.folder.has_ended]
    state = f"{study.name}: {count(len(runs), 'run')}, {len(pending):,} to do, in {sweep_dir}"
    print(line("study", state), flush=True)
    return pending


def _default_precision(trainer: TrainerConfig, cluster: slurm.SlurmOptions | None) -> str:
    if cluster:  # the login node's devices say nothing of the jobs'
        return "bf16-mixed" if cluster.wants_gpus else "32-true"
    return precision_of(trainer)


@contextmanager
def _recording(plan: list[Planned], sweep_dir: Path, precision: str) -> Iterator[list[SweptRun]]:
    """The runs, which become the sweep's plan unless the block fails, as a refused submission does."""
    sweep_dir.mkdir(parents=True, exist_ok=True)
    with plan_lock(sweep_dir):
        plan = in_known_folders(plan, sweep_dir)
        yield [planned.run for planned in plan]
        records = [
            PlannedRun(run.path.name, run.flags.get("name", "run"), identity.settings)
            for run, identity, *_ in plan
        ]
        # One config's own precision must not become that of the others when they resume.
        shared, *others = {record.settings["trainer.precision"] for record in records}
        write_plan(sweep_dir, read_plan(sweep_dir)[0] or (precision if others else shared), records)


@contextmanager
def _progress(total: int, pending: int) -> Iterator[Callable[[SweptRun], None]]:
    bar = progress_bar()
    row = bar.add_task("runs", total=total, completed=total - pending)
    # The pace is counted from the launch: runs can take hours, and those that start together end together.
    bar.speed_estimate_period = math.inf
    bar.advance(row, 0)

    def on_settled(run: SweptRun) -> None:
        bar.advance(row)
        if bar.disable:
            print(f"{bar.tasks[row].completed:.0f}/{total}  {run.path.name}  {_outcome(run)}", flush=True)

    bar.start()
    try:
        yield on_settled
    finally:
        bar.live.stop()


def _outcome(run: SweptRun) -> str:
    if not run.folder.has_ended:
        return "crashed"
    result = run.folder.read_result()
    if result.status == "diverged":
        return "diverged"
    return f"test {result.metric} {score_text(result.metric, result.final_test_metric)}"


def _summarise(attempted: list[SweptRun], sweep_dir: Path, stop: StopRequest, job_id: str | None) -> int:
    unfinished = [run for run in attempted if not run.folder.has_ended]
    for run in unfinished:
        if (report := run.folder.crash_report).exists():
            cause = report.read_text(encoding="utf-8").partition("\n")[0]
            print(line("crashed", f"{run.path.name}: {cause}"), file=sys.stderr)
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
