"""The progress bar of runs and sweeps."""

import sys

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column


def progress_bar(visible: bool = True) -> Progress:
    """A bar with the count, the time left and a status. It shows only on a terminal."""
    return Progress(
        BarColumn(bar_width=16),
        MofNCompleteColumn(),
        TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        # On a narrow terminal the status wraps, and leaves the count and the time whole.
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False)),
        refresh_per_second=2,
        speed_estimate_period=3600,
        disable=not (visible and sys.stdout.isatty()),
    )
