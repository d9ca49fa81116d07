"""A process that does one run after another, keeping its imports, data and compiled code."""

import gc
import io
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import lru_cache
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from filelock import Timeout

from wdd.config.arguments import Layer
from wdd.errors import require
from wdd.sweep.task import Task
from wdd.training.stopping import Stopped, StopRequest

READY = "ready"


def serve(connection: Connection, environment: dict[str, str]) -> None:
    """Do each task received, and send READY whenever there is room for the next."""
    os.environ.update(environment)  # before torch reads it
    for name in ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"):
        os.environ.pop(name, None)  # or srun's tasks would take each other for the ranks of one run
    if hasattr(signal, "SIGUSR2"):
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning of the time limit is the supervisor's
    stop = StopRequest()
    threading.Thread(target=_stop_with_parent, args=(stop,), daemon=True).start()
    with stop.listening():
        from wdd.data import load_data

        import_module("wdd.training.run")
        gc.freeze()  # so that the collection after each run need not walk the libraries
        data_of = lru_cache(maxsize=2)(load_data)
        try:
            while not stop.exit_status:
                connection.send(READY)
                if not _attempt(connection.recv(), stop, data_of):
                    break
        except (EOFError, ConnectionError):
            pass  # the supervisor has gone


def _stop_with_parent(stop: StopRequest) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    stop.exit_status = 128 + signal.SIGTERM


def _attempt(task: Task, stop: StopRequest, data_of: Callable[..., Any]) -> bool:
    """False if this process should end: after a crash, its device or imports may be unusable."""
    folder, printed = task.folder, io.StringIO()
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        with folder.lock():
            if task.is_settled:
                return True
            try:
                with redirect_stdout(printed):
                    _fit(task, stop, data_of)
            except Stopped:
                return False
            except (Exception, SystemExit) as error:
                if not stop.exit_status:  # the signal may have ended a subprocess, such as the compiler
                    task.report_crash(f"{type(error).__name__}: {error}", traceback.format_exc())
                return False
            finally:
                folder.append_log(printed.getvalue())
    except Timeout:
        pass  # another sweep has it
    return True


def _fit(task: Task, stop: StopRequest, data_of: Callable[..., Any]) -> None:
    from wdd.training.run import fit_run
    from wdd.training.setup import resolve

    flags = task.shared | task.own
    keep_checkpoint = flags.get("trainer.enable_checkpointing") is True
    setup = resolve([Layer(flags)])
    setup.run_dir = task.path
    data = data_of(setup.data)
    require(
        setup.identity(data.fingerprint) == task.identity, "the data or wdd has changed since the sweep began"
    )
    fit_run(setup, stop, data, keep_checkpoint)
    gc.collect()  # a Trainer is a cycle, which would keep each run's weights and graphs for many runs more
