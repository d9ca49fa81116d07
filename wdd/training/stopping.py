"""Signals only leave a note. The run acts on it between two steps, where a checkpoint is exact."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

OUT_OF_TIME = 124


class Stopped(Exception):
    """The run was told to stop, and can be resumed."""

    def __init__(self, exit_status: int, on_rank_zero: bool = True) -> None:
        self.exit_status, self.on_rank_zero = exit_status, on_rank_zero


class Diverged(Exception):
    """A loss was not finite at this step."""

    def __init__(self, step: int, cause: str = "the loss is not finite") -> None:
        self.step, self.cause = step, cause


class StopRequest:
    """What the signals so far ask for.

    Attributes:
        exit_status: 0, or the status to exit with once a checkpoint is saved.
        wants_checkpoint: SIGUSR1 has asked for a checkpoint, after which the run goes on.
    """

    def __init__(self) -> None:
        self.exit_status = 0
        self.wants_checkpoint = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take SIGTERM, SIGINT and SIGUSR1 for the length of the block."""
        names = (
            ("SIGTERM", "SIGINT", "SIGUSR1") if threading.current_thread() is threading.main_thread() else ()
        )
        numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
        previous = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number not in (signal.SIGTERM, signal.SIGINT):
            self.wants_checkpoint = True
            return
        self.exit_status = self.exit_status or 128 + number
        if number == signal.SIGINT:  # a second Ctrl-C ends the process at once
            signal.signal(signal.SIGINT, signal.SIG_DFL)
