"""The self-contained HTML page."""

from base64 import b64encode
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from wdd.decay.wording import count, share
from wdd.report.analysis import Analysis
from wdd.report.claims import CLAIMS
from wdd.report.experiments import METRICS
from wdd.report.wording import describe, percent, signed, span, symbol
from wdd.runs.tables import Runs


class Exhibit(NamedTuple):
    """A figure on the page."""

    stem: str
    caption: str
    png: bytes
    inches: float

    @property
    def source(self) -> str:
        return f"data:image/png;base64,{b64encode(self.png).decode()}"


def render_page(
    runs: Runs,
    analyses: list[Analysis],
    exhibits: list[list[Exhibit]],
    *,
    metric: str,
    margin: float,
    most_drawn: int,
) -> str:
    """The page, with each analysis followed by its exhibits."""
    environment = Environment(
        loader=PackageLoader("wdd.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {f.__name__: f for f in (count, describe, percent, share, signed, span, symbol)}
    by_run = runs.summary.set_index("run")
    sections = [
        (
            analysis,
            shown,
            by_run.loc[[run.folder for run in analysis.experiment.runs], ["data_source", "device"]],
        )
        for analysis, shown in zip(analyses, exhibits, strict=True)
    ]
    return environment.get_template("page.html").render(
        title=runs.root.resolve().name,
        ended=len(runs.summary),
        awaited=len({*runs.planned["run"], *runs.unfinished} - {*runs.summary["run"]}),
        sections=sections,
        claims=CLAIMS,
        error_name=METRICS[metric],
        margin=f"{100 * margin:g}",
        most_drawn=most_drawn,
    )
