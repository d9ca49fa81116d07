"""What the figures share: a style, a width, titled panels, one legend, and users' names kept as text."""

import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.rcsetup import cycler

from wdd.decay.rules import RULES
from wdd.palette import COLOURS
from wdd.report.grid import Method

# The user's own matplotlib style overrides these. Font sizes follow the user's `font.size`.
_DEFAULTS: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.labelsize": "small",
    "axes.linewidth": 0.7,
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlepad": 8,
    "axes.titlesize": "medium",
    "grid.color": "0.92",
    "image.cmap": "viridis_r",
    "legend.fontsize": "small",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "savefig.dpi": 180,
    "xtick.labelsize": "small",
    "ytick.labelsize": "small",
}
# These override it. Users' names must not reach LaTeX, cropping would change the width, and the same runs
# should give the same bytes.
_FIXED: dict[Any, Any] = {
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "text.usetex": False,
    "text.parse_math": True,
    "savefig.bbox": None,
    "svg.hashsalt": "wdd",
}
FORMATS: dict[str, Any] = {"png": None, "pdf": {"CreationDate": None}, "svg": {"Date": None}}
SIDE_BY_SIDE = 6.0  # the inches that two unlike panels need
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "osD^v"
_LONGEST_LABEL = 60
_LETTER_WIDTH = 0.56  # of the font's size


def style(width: float | None) -> dict[Any, Any]:
    """The matplotlib settings to draw under. A figure for one column of a paper gets smaller letters."""
    defaults: dict[Any, Any] = _DEFAULTS | ({"font.size": 8.5} if width and width < SIDE_BY_SIDE else {})
    untouched = [name for name in defaults if mpl.rcParams[name] == mpl.rcParamsDefault[name]]
    return {name: defaults[name] for name in untouched} | _FIXED


class Picture(Figure):
    """A figure that keeps the style it was drawn in, and that a notebook shows with no pyplot."""

    def __init__(self, width: float, height: float, columns: int = 1) -> None:
        super().__init__(figsize=(width, height), layout="constrained")
        FigureCanvasAgg(self)
        self.panel_width = width / columns
        self._style: dict[Any, Any] = {
            name: value for name, value in mpl.rcParams.items() if name != "backend"
        }

    @classmethod
    def of_panels(
        cls,
        how_many: int,
        size: tuple[float, float],
        across: int,
        width: float | None,
        *,
        narrowest: float = 2.2,
        sharey: bool = False,
    ) -> "Picture":
        """Panels of about `size` inches in even rows of at most `across`, or as many as `width` holds."""
        if width:
            across = max(1, min(across, int(width / narrowest)))
        rows = math.ceil(how_many / across)
        columns = math.ceil(how_many / rows)
        width = width or size[0] * columns + 0.5
        shrink = min(1, width / columns / size[0]) ** 0.5
        figure = cls(width, size[1] * shrink * rows, columns)
        for unused in figure.subplots(rows, columns, squeeze=False, sharey=sharey).flat[how_many:]:
            unused.remove()
        return figure

    def title(self, axes: Axes, text: str, margins: float = 0.9) -> None:
        """Title a panel, wrapped to its width less `margins` inches."""
        axes.set_title(_wrapped(text, self.panel_width - margins, mpl.rcParams["axes.titlesize"]))

    def legend_below(self, entries: dict[str, Artist]) -> None:
        """One legend for the figure, in as many columns as fit. The figure grows taller to hold it."""
        room = self.get_figwidth() - 0.1
        labels = [_wrapped(label, room - 0.6, mpl.rcParams["legend.fontsize"]) for label in entries]
        for columns in sorted(
            {math.ceil(len(labels) / rows) for rows in range(1, len(labels) + 1)}, reverse=True
        ):
            legend = self.legend(entries.values(), labels, loc="outside lower center", ncols=columns)
            with _no_glyph_warnings():
                box = legend.get_window_extent()
            if box.width / self.dpi <= room or columns == 1:
                self.set_figheight(self.get_figheight() + box.height / self.dpi + 0.05)
                return
            legend.remove()

    def render(self, file_format: str) -> bytes:
        """The figure in one of `FORMATS`."""
        content = io.BytesIO()
        with mpl.rc_context(self._style), _no_glyph_warnings():
            self.savefig(content, format=file_format, metadata=FORMATS[file_format])
            self.set_layout_engine(None)  # laying out takes longer than drawing, and once is enough
        return content.getvalue()

    def _repr_png_(self) -> bytes:
        return self.render("png")


@contextmanager
def _no_glyph_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def _wrapped(text: str, inches: float, font_size: str | float) -> str:
    points = FontProperties(size=font_size).get_size_in_points()
    letters = max(8, int(inches * 72 / (_LETTER_WIDTH * points)))
    # A space that cannot break holds "λ = 0.1" on one line.
    lines = (textwrap.fill(line.replace(" = ", "\xa0=\xa0"), letters) for line in text.split("\n"))
    return "\n".join(lines).replace("\xa0", " ")


class Look(NamedTuple):
    """How a method is drawn. Dashes show curves that coincide."""

    colour: Any
    dashes: str
    marker: str

    @property
    def line(self) -> dict[str, Any]:
        return {"color": self.colour, "linestyle": self.dashes}


def looks(methods: list[Method]) -> dict[Method, Look]:
    """The first method with a built-in rule gets that rule's look, which is the same in every study."""
    colours = mpl.rcParams["axes.prop_cycle"].by_key().get("color", [mpl.rcParams["text.color"]])
    unclaimed = {rule: place for place, rule in enumerate(RULES.values()) if place < len(colours)}
    places = {method: unclaimed.pop(method.rule) for method in methods if method.rule in unclaimed}
    free = (place for place in itertools.count() if place not in places.values())
    places |= {method: next(free) for method in methods if method not in places}
    return {
        method: Look(colours[at % len(colours)], _DASHES[at % len(_DASHES)], _MARKERS[at % len(_MARKERS)])
        for method, at in places.items()
    }


def plain(label: str, detail: str = "") -> str:
    """A user's label, cut to fit, which matplotlib will neither read as maths nor hide from a legend."""
    if len(label) > _LONGEST_LABEL:
        label = f"{label[: _LONGEST_LABEL // 2]}…{label[1 - _LONGEST_LABEL // 2 :]}"
    text = f"{label}, {detail}" if detail else label
    return " " * text.startswith("_") + text.replace("$", r"\$")
