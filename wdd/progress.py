"""The progress bar of runs and sweeps."""

import sys

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


def progress_bar(visible: bool = True) -> Progress:
    """A bar with the count, the time left and a status. It shows only on a terminal."""
    return Progress(
        BarColumn(bar_width=16),
        MofNCompleteColumn(),
        TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        TextColumn("{task.description}", markup=False),
        refresh_per_second=2,
        speed_estimate_period=3600,
        disable=not (visible and sys.stdout.isatty()),
    )
