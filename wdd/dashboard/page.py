"""The tab's content: for each group of runs, the charts and their last values."""

import base64
import itertools
from collections.abc import Callable
from typing import Any

import jinja2

from wdd.dashboard.charts import CHARTS, Chart, Run, by_length
from wdd.dashboard.drawing import Curve, svg_of
from wdd.palette import COLOURS

# The steps and values of one run's tag.
Reader = Callable[[str, str], tuple[tuple[int, ...], tuple[float, ...]]]
_DASHES = ("solid", "dashed", "dotted")  # matplotlib and CSS share these names
_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("wdd.dashboard", "."), autoescape=True)


def page_of(runs: list[Run], read: Reader) -> str:
    sections = [_section(group, read) for group in by_length(runs)]
    return _TEMPLATES.get_template("page.html").render(sections=sections)


def _section(group: list[Run], read: Reader) -> dict[str, Any]:
    # In order of name, so that runs which take turns to write keep their colours.
    shown = dict(zip(COLOURS, sorted(group[: len(COLOURS)]), strict=False))
    panels = [panel for chart in CHARTS if (panel := _panel(chart, shown, read))]
    return {"runs": shown, "total": len(group), "panels": panels}


def _panel(chart: Chart, runs: dict[str, Run], read: Reader) -> dict[str, Any] | None:
    main = [(colour, tag) for colour, run in runs.items() for tag in chart.tags(run.tags)]
    if not main:
        return None
    side = [(colour, tag) for colour, run in runs.items() for tag in chart.side_tags(run.tags)]
    dashes = dict(zip(dict.fromkeys(tag for _, tag in main + side), itertools.cycle(_DASHES)))
    curves = tuple(
        Curve(*read(runs[colour].name, tag), colour, dashes[tag], sets_axis=(colour, tag) in main)
        for colour, tag in main + side
    )
    return {
        "title": chart.title,
        "dashes": dashes,
        "picture": base64.b64encode(svg_of(curves, chart.logarithmic)).decode(),
        "last": {
            colour: [_short(curve.values[-1]) for curve in curves if curve.colour == colour]
            for colour in runs
        },
    }


def _short(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"
