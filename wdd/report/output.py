"""The report's folder: one page, its figures and its tables."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from filelock import FileLock

from wdd.atomic import replacing
from wdd.errors import require
from wdd.report.analysis import TABLES, Analysis, table
from wdd.report.curves import History
from wdd.report.figures import draw_curves, draw_heatmaps
from wdd.report.page import Exhibit, render_page
from wdd.runs.folder import folder_name
from wdd.runs.tables import Runs

PAGE = "index.html"
_MANIFEST = ".wdd-report"


def write_report(
    runs: Runs, analyses: list[Analysis], out: Path, metric: str, margin: float, most_drawn: int
) -> None:
    """Write the report into `out`, with figures for the first `most_drawn` experiments."""
    history = History(runs)
    files: dict[str, bytes] = {}
    exhibits: list[list[Exhibit]] = [[] for _ in analyses]
    for analysis, stem, shown in zip(analyses[:most_drawn], _stems(analyses), exhibits, strict=False):
        for name, caption, picture in (
            *draw_curves(analysis.experiment, history, metric),
            *draw_heatmaps(analysis.experiment, metric, interpolate=True),
            *draw_heatmaps(analysis.experiment, metric, interpolate=False),
        ):
            files |= {f"{stem}-{name}.{kind}": picture.render(kind) for kind in ("png", "pdf")}
            shown.append(
                Exhibit(f"{stem}-{name}", caption, files[f"{stem}-{name}.png"], picture.get_figwidth())
            )
    tables = {name: table(name, analyses, metric) for name in TABLES} | {"runs": runs.summary}
    files |= {f"{name}.csv": _csv(content) for name, content in tables.items()}
    page = render_page(runs, analyses, exhibits, metric=metric, margin=margin, most_drawn=most_drawn)
    _replace(out, files | {PAGE: page.encode()})


def _stems(analyses: list[Analysis]) -> Iterator[str]:
    """A start for each experiment's file names, unique even where case is ignored."""
    taken = set()
    for number, analysis in enumerate(analyses, start=1):
        stem = folder_name(analysis.experiment.title).strip("_-").lower()
        while stem in taken:
            stem = f"{stem}-{number}"
        taken.add(stem)
        yield stem


def _csv(content: pd.DataFrame) -> bytes:
    """A spreadsheet would run text that starts like a formula, and an apostrophe stops it."""

    def as_text(value: object) -> object:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    texts = {name: content[name].map(as_text) for name in content.select_dtypes(exclude=["number", "bool"])}
    safe = content.assign(**texts).rename(columns=as_text)
    return safe.to_csv(index=False, lineterminator="\r\n").encode()


def _replace(out: Path, files: dict[str, bytes]) -> None:
    """Take the place of an earlier report, figures that no longer apply included, and of nothing else."""
    out.mkdir(parents=True, exist_ok=True)
    manifest = out / _MANIFEST
    with FileLock(out / f"{_MANIFEST}.lock"):
        present = {path.name for path in out.iterdir()}
        ours = present & set(manifest.read_text("utf-8").splitlines() if manifest.exists() else ())
        foreign = sorted(present & files.keys() - ours)
        require(not foreign, f"{out} holds {', '.join(foreign)}, which no report wrote: choose another --out")
        for name in ours - files.keys():
            (out / name).unlink()
        for name, content in {_MANIFEST: "\n".join(files).encode(), **files}.items():
            with replacing(out / name) as file:
                file.write(content)
