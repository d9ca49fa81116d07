"""The report's folder: one page, its figures and its tables."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from filelock import FileLock

from wdd.atomic import replacing
from wdd.errors import require
from wdd.report.analysis import Analysis
from wdd.report.figures import draw_answer, draw_curves, draw_heatmaps
from wdd.report.figures.canvas import FORMATS
from wdd.report.frames import FRAMES, frame
from wdd.report.latex import latex
from wdd.report.page import Exhibit, Section, render_page
from wdd.report.tables import tables
from wdd.report.wording import file_name
from wdd.runs.tables import Runs

PAGE = "index.html"
_MANIFEST = ".wdd-report"


def write_report(
    runs: Runs, analyses: list[Analysis], out: Path, most_drawn: int, width: float | None
) -> None:
    """Write the report into `out`, with figures for the first `most_drawn` experiments."""
    sections = [Section(analysis, list(tables(analysis))) for analysis in analyses]
    files: dict[str, bytes] = {}
    for section, stem in zip(sections[:most_drawn], _stems(analyses), strict=False):
        for name, caption, picture in (
            *draw_answer(section.analysis, width),
            *draw_curves(section.analysis, runs, width),
            *draw_heatmaps(section.analysis, width, interpolate=True),
            *draw_heatmaps(section.analysis, width, interpolate=False),
        ):
            files |= {f"{stem}-{name}.{kind}": picture.render(kind) for kind in FORMATS}
            section.exhibits[name] = Exhibit(
                f"{stem}-{name}", caption, files[f"{stem}-{name}.png"], picture.get_figwidth()
            )
    frames = {name: frame(name, analyses) for name in FRAMES} | {"runs": runs.summary}
    files |= {f"{name}.csv": _csv(content) for name, content in frames.items()}
    tabulars = defaultdict(list)
    for section in sections:
        for table in section.tables:
            tabulars[table.name].append(latex(table, section.analysis.experiment.title))
    files |= {f"{name}.tex": "\n".join(some).encode() for name, some in tabulars.items()}
    _replace(out, files | {PAGE: render_page(runs, sections, most_drawn).encode()})


def _stems(analyses: list[Analysis]) -> Iterator[str]:
    """A start for each experiment's file names: its study's name, numbered from the second use on."""
    uses: Counter[str] = Counter()
    for analysis in analyses:
        uses[stem := file_name(analysis.experiment.study.rpartition("/")[2])] += 1
        yield stem if uses[stem] == 1 else f"{stem}-{uses[stem]}"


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
    with FileLock(out / f"{_MANIFEST}.lock"):
        earlier = _earlier_report(out)
        foreign = sorted(name for name in files.keys() - earlier.keys() if (out / name).exists())
        require(
            not foreign,
            f"{out} holds {', '.join(foreign)}, which no report wrote or which has changed since: "
            "move it, or choose another --out",
        )
        for name in earlier.keys() - files.keys():
            (out / name).unlink()
        # The manifest goes first and lists both reports' files, so it stays right if this is killed.
        lines = [*earlier.values(), *(_manifest_line(name, content) for name, content in files.items())]
        for name, content in {_MANIFEST: "\n".join(lines).encode(), **files}.items():
            with replacing(out / name) as file:
                file.write(content)


def _earlier_report(out: Path) -> dict[str, str]:
    """The files in `out` that are still as a report wrote them, each with its line for a manifest."""
    manifest = out / _MANIFEST
    listed = set(manifest.read_text("utf-8").splitlines() if manifest.exists() else ())
    names = {line.rpartition(" ")[2] for line in listed}
    contents = {
        path.name: path.read_bytes() for path in out.iterdir() if path.name in names and path.is_file()
    }
    # wdd 0.1.0 listed names without digests. Its list is trusted as long as the page is still a report.
    is_format_1 = PAGE in listed and b": wdd report</title>" in contents.get(PAGE, b"")
    lines = {name: _manifest_line(name, content) for name, content in contents.items()}
    return {name: line for name, line in lines.items() if line in listed or is_format_1}


def _manifest_line(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()} {name}"
