"""One run of a sweep, as it is handed to a worker."""

from pathlib import Path
from typing import NamedTuple

from wdd.config.flags import Flags
from wdd.runs.code import Code
from wdd.runs.folder import RunFolder


class SweptRun(NamedTuple):
    """A run's folder and settings. All seeds share one `flags` and one `code`, to keep a large plan small.

    Attributes:
        digest: Of its settings and data. Its folder's name ends with this.
    """

    path: Path
    digest: str
    flags: Flags
    seed: int
    code: Code | None
    harmless_edits: tuple[str, ...] = ()

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.path)

    @property
    def is_settled(self) -> bool:
        """Whether the run has a result, or has crashed since the sweep was launched."""
        return self.folder.has_ended or self.folder.crash_report.exists()

    def report_crash(self, cause: str, details: str = "") -> None:
        """The first line of `cause` is what the sweep prints at its end."""
        self.path.mkdir(exist_ok=True)
        self.folder.crash_report.write_text(f"{cause}\n\n{details}", encoding="utf-8")
