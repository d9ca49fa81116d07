"""Every run under a folder, as DataFrames."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from wdd.config.flags import Flags
from wdd.errors import InputError, require
from wdd.runs.folder import PLAN_FILE, RESULT_FILE, Result, RunFolder, read_plan

_NOT_FLAGS = {"run", "study", *(entry.name for entry in fields(Result))}
_SCORES = ["final_test_metric", "lowest_test_metric", "final_test_loss"]
_OTHER_NUMBERS = ["final_test_error", "lowest_test_error", "final_val_error", "diverged_step", "decay_kept"]


@dataclass(frozen=True, eq=False)
class Runs:
    """The runs under `root`. Every table has a `run` column: the run's folder, relative to `root`.

    Attributes:
        summary: A row for each run that has ended: `study` (its sweep's folder, or "" for a plain fit), the
            fields of result.json, and the settings by dotted flag. A repeated run has a row of its own, with
            the same `identity`. A diverged run's `final_test_metric`, `lowest_test_metric` and
            `final_test_loss` are infinite, so that it ranks last and no mean skips it.
        planned: A row for each run of each sweep's latest launch, ended or not: `study`, `name` and settings.
        unfinished: The folders of runs that have started and not ended, or whose result is damaged.
    """

    root: Path
    summary: pd.DataFrame = field(repr=False)
    planned: pd.DataFrame = field(repr=False)
    unfinished: list[str] = field(repr=False)

    @cached_property
    def epochs(self) -> pd.DataFrame:
        """A row for each epoch of each run in `summary`: `epoch` (from 0), `step` and the logged tags.

        A run counted in steps has a row for each time that it was scored.
        """
        tables = [self.metrics_of(run) for run in self.summary["run"]]
        return pa.concat_tables(tables, promote_options="default").to_pandas()

    def metrics_of(self, run: str) -> pa.Table:
        """One run's rows of `epochs`, without reading the others'."""
        return _read_metrics(RunFolder(self.root / run).metrics, run)

    @cached_property
    def last_logged(self) -> dict[str, dict[str, float]]:
        """The last value that each run logged, by tag and then by run. NaN where a run never logged it."""
        return self.epochs.drop(columns=["epoch", "step"]).groupby("run").last().to_dict()

    @property
    def flags(self) -> list[str]:
        """The columns of `summary` and `planned` that are settings."""
        return [flag for flag in dict.fromkeys([*self.summary, *self.planned]) if flag not in _NOT_FLAGS]


def load_runs(path: str | PathLike[str]) -> Runs:
    """Read one run, a sweep, or a folder of both. Nothing that the files name is imported or run."""
    root = Path(path).expanduser()
    require(root.is_dir(), f"{root} is not a folder")
    ended, planned, unfinished = [], [], []
    for folder, study in _walk(root, Path(), "", set()):
        run = RunFolder(root / folder)
        if run.has_ended:
            result = dict(vars(run.read_result()))
            settings = _columns(result.pop("settings"))
            ended.append({"run": folder.as_posix(), "study": study, **result, **settings})
        elif run.config.exists() or (run.path / RESULT_FILE).exists():
            unfinished.append(folder.as_posix())
        elif study == folder.as_posix():
            planned += [
                {"run": (folder / entry.folder).as_posix(), "study": study, "name": entry.name}
                | _columns(entry.settings)
                for entry in read_plan(root / folder)[1]
            ]
    require(ended, f"no run under {root} has ended: there is no result.json in it or its subfolders")
    summary = pd.DataFrame(ended).astype(dict.fromkeys([*_SCORES, *_OTHER_NUMBERS], float))
    summary.loc[summary["status"] == "diverged", _SCORES] = math.inf
    return Runs(
        root,
        summary,
        pd.DataFrame(planned, columns=None if planned else ["run", "study", "name"]),
        unfinished,
    )


def _walk(root: Path, folder: Path, study: str, seen: set[Path]) -> Iterator[tuple[Path, str]]:
    """Each folder once, however many links lead to it, with the sweep that it lies in."""
    path = root / folder
    if (real := path.resolve()) in seen:
        return
    seen.add(real)
    if (path / PLAN_FILE).exists():
        study = folder.as_posix()
    yield folder, study
    # Links come last, so that a run is known by its own name.
    children = [child for child in path.iterdir() if child.is_dir() and not child.name.startswith(".")]
    for child in sorted(children, key=lambda child: (child.is_symlink(), child.name)):
        yield from _walk(root, folder / child.name, study, seen)


def _columns(settings: Flags) -> dict[str, Any]:
    """A list of numbers becomes a tuple, which pandas can group by, and a column for each element."""
    columns = dict(settings)
    for flag, value in settings.items():
        if value and isinstance(value, list) and all(isinstance(element, int | float) for element in value):
            columns |= {flag: tuple(value)} | {f"{flag}.{at}": element for at, element in enumerate(value)}
    return columns


def _read_metrics(path: Path, run: str) -> pa.Table:
    table = pa.table({"epoch": [], "step": []})
    try:
        if path.exists():
            table = pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(use_threads=False))
        # Alone, a file may suggest another type: a column can be empty, or hold only whole numbers.
        types = [
            (tag, pa.int64() if tag in ("epoch", "step") else pa.float64()) for tag in table.column_names
        ]
        table = table.cast(pa.schema(types))
    except pa.ArrowException as error:
        raise InputError(f"{path} is damaged: {error}") from None
    require({"epoch", "step"} <= set(table.column_names), f"{path} is damaged: it lacks `epoch` or `step`")
    return table.add_column(0, "run", pa.repeat(run, len(table)))
