"""Ending a run early.

A signal handler only sets a flag. The loop reads it between two steps, where a checkpoint is exact, and under
DDP the ranks vote, so that all stop at the same step.
"""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning.pytorch.strategies import Strategy

OUT_OF_TIME = 124
_SECONDS_BETWEEN_VOTES = 2
_MOST_STEPS_BETWEEN_VOTES = 500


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
        previous = {number: signal.signal(number, self._set_flag) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _set_flag(self, number: int, frame: FrameType | None) -> None:
        if number not in (signal.SIGTERM, signal.SIGINT):
            self.wants_checkpoint = True
            return
        self.exit_status = self.exit_status or 128 + number
        if number == signal.SIGINT:  # a second Ctrl-C ends the process at once
            signal.signal(signal.SIGINT, signal.SIG_DFL)


class Vote:
    """The ranks' agreement on whether to save or stop, taken about every two seconds.

    Reading a vote's result waits for the GPU, so it is not taken at every step. The ranks' clocks differ, so
    each vote also settles after how many steps the next one comes.
    """

    def __init__(self) -> None:
        self._steps, self._next_after = 0, 1
        self._last_taken = time.monotonic()

    def is_due(self) -> bool:
        """Count one step, and say whether to vote after it. A single process votes after every step."""
        self._steps += 1
        return self._steps >= self._next_after

    def highest(self, strategy: "Strategy", *values: int) -> list[int]:
        """For each of `values`, the highest that any rank has. All ranks must call it together."""
        if getattr(strategy, "world_size", 1) == 1:
            return list(values)
        import torch  # a sweep's worker loads this module before it has chosen its GPU

        if strategy.root_device.type == "cuda":  # time the GPU's steps, not the host's queueing of them
            torch.cuda.synchronize(strategy.root_device)
        seconds = max(time.monotonic() - self._last_taken, 1e-9)
        steps = min(int(self._steps * _SECONDS_BETWEEN_VOTES / seconds), _MOST_STEPS_BETWEEN_VOTES)
        ballot = torch.tensor([*values, -steps], device=strategy.root_device)  # the fewest steps win
        torch.distributed.all_reduce(ballot, torch.distributed.ReduceOp.MAX)
        *agreed, fewest = ballot.tolist()
        if self._steps:  # with no step since the last vote, nothing is known of the pace
            self._next_after = -fewest
        self._steps, self._last_taken = 0, time.monotonic()
        return agreed
