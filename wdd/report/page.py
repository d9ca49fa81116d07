"""The self-contained HTML page."""

from base64 import b64encode
from dataclasses import dataclass, field
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from wdd.decay.wording import count
from wdd.report.analysis import Analysis
from wdd.report.answer import PAPER, advice, answer, key_to_verdicts, not_ended
from wdd.report.names import what_differs
from wdd.report.sorting import differences
from wdd.report.tables import Table
from wdd.report.wording import describe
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


@dataclass(frozen=True)
class Section:
    """One experiment's part of the page."""

    analysis: Analysis
    tables: list[Table]
    exhibits: dict[str, Exhibit] = field(default_factory=dict)

    @property
    def settings(self) -> list[tuple[str, str]]:
        """The settings that every run has, and then each method's own."""
        methods = self.analysis.experiment.methods
        own = differences([method.constants for method in methods])
        shared = {flag: value for flag, value in methods[0].constants.items() if flag not in own[0]}
        names = [m.title if m.title == m.label else f"{m.title} ({m.label})" for m in methods]
        return list(zip(["Every run", *names], map(describe, [shared, *own]), strict=True))


def render_page(runs: Runs, sections: list[Section], most_drawn: int) -> str:
    environment = Environment(
        loader=PackageLoader("wdd.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {f.__name__: f for f in (advice, answer, count, key_to_verdicts, what_differs)}
    return environment.get_template("page.html").render(
        title=runs.root.resolve().name,
        not_ended=not_ended(runs, [section.analysis for section in sections]),
        paper=PAPER,
        sections=sections,
        most_drawn=most_drawn,
    )
