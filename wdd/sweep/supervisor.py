"""Handing runs to workers on this machine, and replacing any worker that dies."""

import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import ceil
from multiprocessing.connection import wait
from typing import Any

from filelock import Timeout

from wdd.sweep.swept_run import SweptRun
from wdd.sweep.worker import serve
from wdd.training.stopping import StopRequest

_POLL_SECONDS = 0.2
# The share of a run's time on one thread that more threads do not shorten: about that of ResNet-18.
_SERIAL_SHARE = 0.05


def cpu_workers(runs: int, threads: int, room: int) -> int:
    """The number of workers that finishes these runs soonest on a CPU, if memory has `room` for so many.

    Runs side by side use the cores better than one run's threads do, but leave some idle in the last round.

    >>> cpu_workers(runs=100, threads=8, room=99), cpu_workers(runs=100, threads=8, room=5)
    (8, 4)
    >>> cpu_workers(runs=2, threads=8, room=99), cpu_workers(runs=3, threads=2, room=99)
    (2, 1)
    """

    def duration(workers: int) -> float:
        return ceil(runs / workers) * (_SERIAL_SHARE + (1 - _SERIAL_SHARE) / (threads // workers))

    return min(range(1, min(threads, room) + 1), key=duration, default=1)


def worker_environments(workers: int | None, gpus: int, threads: int) -> list[dict[str, str]]:
    """The variables that give each worker its GPU, or its share of the CPU's threads.

    >>> worker_environments(2, gpus=0, threads=4)
    [{'OMP_NUM_THREADS': '2'}, {'OMP_NUM_THREADS': '2'}]
    """
    count = workers or max(gpus, 1)
    share = {"OMP_NUM_THREADS": str(max(1, threads // count))} if count > 1 else {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    return [share | ({"CUDA_VISIBLE_DEVICES": visible[at % gpus]} if gpus else {}) for at in range(count)]


class _Worker:
    def __init__(self, environment: dict[str, str]) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA and OpenMP do not survive a fork
        self.environment = environment
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, environment))
        self.process.start()
        theirs.close()
        self.run: SweptRun | None = None
        self.is_idle = False


class Supervisor:
    """Works through `runs`. Locks on the run folders keep any number of supervisors out of each other's way.

    Args:
        on_settled: Called once for each run that ends or crashes, under this supervisor or another.
        patient: Wait for runs that another process holds, and take them over if it dies.

    Attributes:
        has_progressed: Whether a run of these workers has ended, crashed or left a checkpoint.
    """

    def __init__(
        self,
        runs: Sequence[SweptRun],
        stop: StopRequest,
        on_settled: Callable[[SweptRun], None],
        patient: bool,
    ) -> None:
        self._queue, self._elsewhere = deque(runs), list[SweptRun]()
        self._stop, self._on_settled, self._patient = stop, on_settled, patient
        self._workers: dict[Any, _Worker] = {}
        self.has_progressed = False

    def run(self, environments: Sequence[dict[str, str]]) -> None:
        """Returns when nothing is left to do here or, after a stop request, when every run has saved."""
        try:
            for environment in environments[: len(self._queue)]:
                self._start(environment)
            while not self._stop.exit_status and self._hand_out():
                for connection in wait(list(self._workers), _POLL_SECONDS):
                    self._hear(self._workers[connection])
        finally:
            self._dismiss()

    def _start(self, environment: dict[str, str]) -> None:
        worker = _Worker(environment)
        self._workers[worker.connection] = worker

    def _hand_out(self) -> bool:
        """Give each idle worker a run. False once there is nothing to wait for."""
        for worker in self._workers.values():
            if worker.is_idle and (run := self._next_free()):
                worker.run, worker.is_idle = run, False
                with suppress(ConnectionError):  # the worker has died, which `_hear` finds next
                    worker.connection.send(run)
        is_busy = any(not worker.is_idle for worker in self._workers.values())
        return is_busy or (self._patient and bool(self._elsewhere))

    def _next_free(self) -> SweptRun | None:
        for _ in range(2):  # the second pass looks again at those that were held
            while self._queue:
                run = self._queue.popleft()
                if run.is_settled:
                    self._on_settled(run)
                elif _is_held(run):
                    self._elsewhere.append(run)
                else:
                    return run
            self._queue, self._elsewhere = deque(self._elsewhere), []
        self._queue, self._elsewhere = deque(), list(self._queue)
        return None

    def _hear(self, worker: _Worker) -> None:
        run, worker.run = worker.run, None
        try:
            worker.connection.recv()
            worker.is_idle = True
        except (EOFError, ConnectionError):
            self._replace(worker, run)
        if run:
            self._take_back(run)

    def _take_back(self, run: SweptRun) -> None:
        is_settled = run.is_settled
        self.has_progressed |= is_settled or run.folder.checkpoint.exists()
        if is_settled:
            self._on_settled(run)
        else:
            self._queue.appendleft(run)

    def _replace(self, worker: _Worker, run: SweptRun | None) -> None:
        worker.process.join()
        del self._workers[worker.connection]
        status = worker.process.exitcode
        if status and run and not run.is_settled and not _is_held(run):
            run.report_crash(f"The worker died with exit status {status}.")
        elif status and not run and not worker.is_idle and not self._stop.exit_status:
            raise ChildProcessError(f"a worker failed to start, with exit status {status}")
        if not self._stop.exit_status and (self._queue or self._elsewhere or (run and not run.is_settled)):
            self._start(worker.environment)

    def _dismiss(self) -> None:
        for worker in self._workers.values():
            worker.connection.close()
            if not worker.is_idle:
                worker.process.terminate()  # it saves a checkpoint first
        for worker in self._workers.values():
            worker.process.join()
            if worker.run:
                self._take_back(worker.run)


def _is_held(run: SweptRun) -> bool:
    if not run.path.exists():
        return False
    try:
        with run.folder.lock():
            return False
    except Timeout:
        return True
