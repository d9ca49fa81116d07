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
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from filelock import Timeout

from wdd.config.arguments import Layer
from wdd.errors import require
from wdd.sweep.swept_run import SweptRun
from wdd.training.stopping import Stopped, StopRequest

READY = "ready"


def serve(connection: Connection, environment: dict[str, str]) -> None:
    """Do each run received, and send READY whenever there is room for the next."""
    os.environ.update(environment)  # before torch reads it
    for name in ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"):
        os.environ.pop(name, None)  # or srun's tasks would take each other for the ranks of one run
    if hasattr(signal, "SIGUSR2"):
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Slurm's warning of the time limit is the supervisor's
    stop = StopRequest()
    threading.Thread(target=_stop_with_parent, args=(stop,), daemon=True).start()
    with stop.listening():
        from wdd.training.task import DataCache

        import_module("wdd.training.fit")
        gc.freeze()  # so that the collection after each run need not walk the libraries
        data_of = DataCache(size=2)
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


def _attempt(run: SweptRun, stop: StopRequest, data_of: Callable[..., Any]) -> bool:
    """False if this process should end: after a crash, its device or imports may be unusable."""
    folder, printed = run.folder, io.StringIO()
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        with folder.lock():
            if run.is_settled:
                return True
            try:
                with redirect_stdout(printed):
                    _fit(run, stop, data_of)
            except Stopped:
                return False
            except (Exception, SystemExit) as error:
                if not stop.exit_status:  # the signal may have ended a subprocess, such as the compiler
                    run.report_crash(f"{type(error).__name__}: {error}", traceback.format_exc())
                return False
            finally:
                folder.append_log(printed.getvalue())
    except Timeout:
        pass  # another sweep has it
    return True


def _fit(run: SweptRun, stop: StopRequest, data_of: Callable[..., Any]) -> None:
    from wdd.runs.identity import Identity
    from wdd.training.cli import complete_config
    from wdd.training.fit import train
    from wdd.training.launch import Launch
    from wdd.training.process import tuned_process

    config = complete_config([Layer(run.flags | {"seed_everything": run.seed})])
    with tuned_process():
        data = data_of(config)
        identity = Identity.of(config, data.fingerprint)
        changed = identity.edited_since(Identity({}, "", run.code))
        require(
            identity.settings_digest(config.defaults) == run.digest and not changed,
            f"{', '.join(changed) or 'the data or wdd'} has changed since the sweep began",
        )
        launch = Launch(config, run_dir=run.path, harmless_edits=run.harmless_edits)
        train(launch, stop, data, keep_checkpoint=config.trainer.enable_checkpointing is True)
    gc.collect()  # a Trainer is a cycle, which would keep each run's weights and graphs for many runs more
