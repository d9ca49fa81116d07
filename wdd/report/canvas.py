"""What the figures share: panels, colours, log axes, and users' names kept as plain text."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from wdd.decay.wording import number

STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.7,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "text.usetex": False,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
}
# Okabe and Ito's colours, which colour-blind readers can tell apart. Dashes show curves that coincide.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_LONGEST_LABEL = 44


class Picture(Figure):
    """A figure that a notebook shows with no pyplot."""

    def render(self, file_format: str) -> bytes:
        """The figure as "png" or "pdf"."""
        content = io.BytesIO()
        # Journals refuse Type 3 fonts. With no date, the same runs give the same bytes.
        with mpl.rc_context(STYLE | {"pdf.fonttype": 42}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            metadata = {"CreationDate": None} if file_format == "pdf" else None
            self.savefig(content, format=file_format, dpi=180, metadata=metadata)
        self.set_layout_engine("none")  # laying out takes longer than drawing, and once is enough
        return content.getvalue()

    def _repr_png_(self) -> bytes:
        return self.render("png")


def panels(
    how_many: int, size: tuple[float, float], across: int, *, sharey: bool = False
) -> tuple[Picture, list[Axes]]:
    """A figure of panels of `size` inches, in even rows of at most `across`, with room for a legend below."""
    rows = math.ceil(how_many / across)
    columns = math.ceil(how_many / rows)
    figure = Picture(figsize=(size[0] * columns + 0.6, size[1] * rows + 0.4), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, sharey=sharey).flat)
    for unused in grid[how_many:]:
        unused.remove()
    return figure, grid[:how_many]


def line_style(index: int) -> dict[str, Any]:
    """The look of an experiment's method, the same in every figure."""
    return {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}


def plain(label: str, detail: str = "") -> str:
    """A user's label, cut to fit, which matplotlib will neither read as maths nor hide from a legend."""
    if len(label) > _LONGEST_LABEL:
        label = f"{label[: _LONGEST_LABEL // 2]}…{label[1 - _LONGEST_LABEL // 2 :]}"
    text = f"{label}, {detail}" if detail else label
    return " " * text.startswith("_") + text.replace("$", r"\$")


def legend_below(figure: Figure, entries: dict[str, Artist]) -> None:
    """One legend for the figure, in as many columns as fit."""
    if entries:
        inches_each = 0.45 + 0.058 * max(map(len, entries))
        columns = max(1, int(figure.get_figwidth() / inches_each))
        figure.set_figheight(figure.get_figheight() + 0.17 * (math.ceil(len(entries) / columns) - 1))
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns)


def log_places(values: Sequence[float]) -> np.ndarray:
    """Where sorted values lie on a log axis, with 0 one step before the rest."""
    places = np.log10([value for value in values if value > 0])
    step = np.median(np.diff(places)) if len(places) > 1 else 1.0
    first = places[0] if len(places) else 0.0
    return np.concatenate([first - step * np.arange(len(values) - len(places), 0, -1), places])


def ticks(values: Sequence[float], places: np.ndarray, most: int) -> tuple[list[float], list[str]]:
    """Places and labels for those of the values that have room, at three digits."""
    room = (places[-1] - places[0]) / most
    shown: dict[float, float] = {}
    for value, place in zip(values, places, strict=True):
        if not shown or place - max(shown) >= room:
            shown[float(place)] = value
    scientific_below = 0.1 if any(0 < value < 1e-3 for value in values) else 0
    return list(shown), [
        np.format_float_scientific(value, precision=2, trim="-", exp_digits=1).replace(".e", "e")
        if 0 < value < scientific_below
        else number(float(f"{value:.3g}"))
        for value in shown.values()
    ]
