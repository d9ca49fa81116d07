"""The files of one run."""

import csv
import dataclasses
import io
import json
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Literal

from filelock import BaseFileLock, FileLock

from wdd.atomic import remove, replacing
from wdd.config.files import dump_yaml
from wdd.errors import InputError
from wdd.runs.formats import FORMAT, require_readable, upgrade_plan, upgrade_result
from wdd.runs.identity import Identity, with_code

LOGS_FOLDER = "lightning_logs"
RESULT_FILE = "result.json"
PLAN_FILE = "sweep.json"
_CONFIG_HEADER = "# A wdd run. `wdd fit --config` with this file repeats it in a new folder.\n"


@dataclass(frozen=True, kw_only=True)
class Result:
    """`result.json`, whose fields docs/runs.md describes. Scores are None for a diverged run."""

    format: int = FORMAT
    status: Literal["finished", "diverged"]
    name: str
    identity: str
    task: str = "images"
    metric: str = "error"
    final_test_metric: float | None = None
    lowest_test_metric: float | None = None
    final_test_loss: float | None = None
    final_test_error: float | None = None
    lowest_test_error: float | None = None
    final_val_error: float | None = None
    diverged_step: int | None = None
    steps: int
    steps_per_epoch: int
    counts_steps: bool = False
    decay_kept: float | None
    seconds: float
    device: str
    precision: str
    execution: str | None = None
    data_source: str
    data_fingerprint: str
    data_facts: dict[str, Any] = field(default_factory=dict)
    code: dict[str, str] | None = field(default_factory=dict)
    harmless_edits: list[dict[str, str | None]] = field(default_factory=list)
    versions: dict[str, str]
    settings: dict[str, Any]

    def as_identity(self) -> Identity:
        return Identity(self.settings, self.data_fingerprint, self.code, self.harmless_edits)

    def with_code_of(self, identity: Identity) -> "Result":
        """This result, as if from the code in `identity`, whose edits the user has declared harmless."""
        return dataclasses.replace(
            self,
            identity=with_code(self.identity, identity.code),
            code=identity.code,
            harmless_edits=identity.continuing(self.as_identity()).harmless_edits,
        )


@dataclass(frozen=True)
class RunFolder:
    """A folder that holds one run. Whoever writes to it holds its `lock`."""

    path: Path

    @classmethod
    def create(cls, parent: Path) -> "RunFolder":
        """A new `version_N` under `parent`, which no other process can be given too."""
        parent.mkdir(parents=True, exist_ok=True)
        taken = [int(path.name[8:]) for path in parent.glob("version_*") if path.name[8:].isdecimal()]
        for number in count(max(taken, default=-1) + 1):
            try:
                (path := parent / f"version_{number}").mkdir()
            except FileExistsError:
                continue
            break
        return cls(path)

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def crash_report(self) -> Path:
        """Why a sweep's run crashed. The next launch removes it and tries again."""
        return self.path / "crash.txt"

    @property
    def holds_run(self) -> bool:
        """Whether a run has started here, so that its files are wdd's to replace."""
        if not self.config.is_file():
            return False
        content = self.config.read_bytes()  # which a power cut can leave empty
        return content.startswith(b"# A wdd run.") or (
            not content.strip(b"\0") and self.checkpoint.parent.is_dir()
        )

    @property
    def has_ended(self) -> bool:
        """Whether it has a whole result. A power cut can leave an empty file, and that run is done again."""
        return _is_whole(self.path / RESULT_FILE)

    def lock(self) -> BaseFileLock:
        """Raises `filelock.Timeout` at once if another process has the run. A killed holder frees it."""
        return FileLock(self.path / ".lock", timeout=0, is_singleton=True)

    def write_config(self, config: Mapping[str, Any]) -> None:
        _write(self.config, _CONFIG_HEADER + dump_yaml(dict(config)))

    def write_metrics(self, rows: Sequence[Mapping[str, float]]) -> None:
        """One row an epoch, with `epoch`, `step` and a column for each logged tag."""
        table = io.StringIO()
        writer = csv.DictWriter(table, list({tag: None for row in rows for tag in row}) or ["epoch", "step"])
        writer.writeheader()
        writer.writerows(rows)
        _write(self.metrics, table.getvalue())

    def write_result(self, result: Result) -> None:
        _write(self.path / RESULT_FILE, json.dumps(dataclasses.asdict(result), indent=2))

    def backdate_event_files(self) -> None:
        """Rename the event files if need be, so that TensorBoard reads them before the next one.

        It orders them by the time in their names. A quick resume can start within the same second, and
        another node's clock can be behind.
        """
        files = sorted(self.path.glob("events.out.tfevents.*"))
        if files and files[-1].name >= f"events.out.tfevents.{int(time.time())}":
            for number, file in enumerate(files):
                file.rename(file.with_name(f"events.out.tfevents.{number:010}"))

    def append_log(self, text: str) -> None:
        """Keep what a sweep's run would have printed."""
        with (self.path / "log.txt").open("a", encoding="utf-8") as file:
            file.write(text)

    def remove_checkpoint(self) -> None:
        remove(self.checkpoint)

    def read_result(self) -> Result:
        try:
            return Result(**upgrade_result(_read(self.path / RESULT_FILE), self.config, self.metrics))
        except (TypeError, KeyError) as error:
            raise InputError(f"{self.path / RESULT_FILE} is not a wdd result: {error}") from None


@dataclass(frozen=True)
class PlannedRun:
    """A run that a sweep means to do, in `folder` under the sweep's own."""

    folder: str
    name: str
    settings: dict[str, Any]


def write_plan(sweep_dir: Path, precision: str, runs: Iterable[PlannedRun]) -> None:
    """Record a sweep's precision, which it keeps for good, and the runs of its latest launch."""
    plan = {"format": FORMAT, "precision": precision, "runs": [vars(run) for run in runs]}
    with plan_lock(sweep_dir):
        _write(sweep_dir / PLAN_FILE, json.dumps(plan))


def plan_lock(sweep_dir: Path) -> BaseFileLock:
    """Held while a launch chooses its runs' folders."""
    return FileLock(sweep_dir / ".plan.lock", is_singleton=True)


def read_plan(sweep_dir: Path) -> tuple[str | None, list[PlannedRun]]:
    """The precision and runs of the sweep in `sweep_dir`, or None and no runs if none has started."""
    if not _is_whole(sweep_dir / PLAN_FILE):
        return None, []
    plan = upgrade_plan(_read(sweep_dir / PLAN_FILE))
    return plan["precision"], [PlannedRun(**run) for run in plan["runs"]]


def logs_folder(root: str | None, name: str) -> Path:
    """Where the runs of the config or study called `name` go."""
    return Path(str(root or "")).expanduser() / LOGS_FOLDER / folder_name(name)


def folder_name(text: str) -> str:
    """`text`, made safe as one component of a path.

    >>> folder_name("../<b>=1+1")
    '_b_=1+1'
    """
    return re.sub(r"[^\w.,=+-]+", "_", text).strip(".")[:60] or "run"


def _write(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def _is_whole(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return True


def _read(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    require_readable(content.get("format") if isinstance(content, dict) else None, path)
    return content
