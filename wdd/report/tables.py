"""The findings as tables for readers, which the page shows and the .tex files hold."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from wdd.decay.wording import share
from wdd.report.analysis import Analysis
from wdd.report.comparison import Gap
from wdd.report.metric import Metric
from wdd.report.wording import MISSING, describe, signed, symbol

_MOST_ROWS_OPEN = 12
_HELD_OUT = (
    "Each seed is scored at the setting that was best on other seeds, since luck flatters the best mean."
)


class Column(NamedTuple):
    head: str
    kind: Literal["text", "number", "verdict", "note", "command"]
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """A table. `name` is that of the CSV file with the same numbers, and `folded` hides it at first."""

    name: str
    title: str
    introduction: str
    all_columns: list[Column]
    folded: bool = False

    @property
    def columns(self) -> list[Column]:
        """The columns that have something to say."""
        return [column for column in self.all_columns if set(column.cells) - {"", MISSING}]


def tables(analysis: Analysis) -> Iterator[Table]:
    """An experiment's tables, in the page's order."""
    if analysis.comparisons:
        yield _comparisons(analysis)
    under_claim_1 = [claim.comparison.methods for claim in analysis.claims if claim.number == 1]
    for comparison in analysis.comparisons:
        if (
            comparison.is_tuned
            and (gaps := comparison.by_setting)
            and comparison.methods not in under_claim_1
        ):
            title = f"{comparison.title}, setting by setting"
            yield Table("by_setting", title, "", _pair_columns(gaps), folded=len(gaps) > _MOST_ROWS_OPEN)
    for claim in analysis.claims:
        is_summary = claim.number == 1 and len(claim.comparison.by_setting) > 1
        gaps = claim.details if is_summary else [claim.overall, *claim.details]
        title = f"The paper's claim {claim.number} {claim.status}"
        introduction = f"It says that {claim.statement()}."
        yield Table("verdicts", title, introduction, _pair_columns(gaps), folded=len(gaps) > _MOST_ROWS_OPEN)
    if analysis.separability:
        yield _separability(analysis)
    if analysis.best:
        yield _best(analysis)


def _in_units(head: str, metric: Metric) -> str:
    return f"{head}, points" if metric.is_error else head


def _gap_columns(gaps: list[Gap], value_heads: tuple[str, str]) -> list[Column]:
    metric = gaps[0].experiment.metric
    return [
        Column("Verdict", "verdict", [gap.reading for gap in gaps]),
        *(
            Column(head, "number", [_side(gap, side) for gap in gaps])
            for side, head in enumerate(value_heads)
        ),
        Column(_in_units("Gap", metric), "number", [metric.gap(gap.difference.mean) for gap in gaps]),
        Column("95% interval", "number", [metric.span(gap.interval) for gap in gaps]),
        Column("Seeds", "number", [str(gap.difference.seeds) for gap in gaps]),
    ]


def _side(gap: Gap, side: int) -> str:
    all_diverged = gap.diverged[side] == gap.difference.seeds > 0
    return "diverged" if all_diverged else gap.experiment.metric.value(gap.values[side])


def _notes(gaps: list[Gap]) -> Column:
    return Column("Notes", "note", ["; ".join(gap.notes) for gap in gaps])


def _comparisons(analysis: Analysis) -> Table:
    comparisons, metric = analysis.comparisons, analysis.experiment.metric
    gaps, baseline = [comparison.at_best for comparison in comparisons], comparisons[0].baseline.title
    tuned = ", each at its best setting" if any(comparison.is_tuned for comparison in comparisons) else ""
    columns = [
        Column("Method", "text", [comparison.method.title for comparison in comparisons]),
        *_gap_columns(gaps, (f"Its {metric.name}", baseline)),
        Column("What differs", "note", [comparison.differs for comparison in comparisons]),
        _notes(gaps),
    ]
    return Table(
        "comparisons", f"Every method against {baseline}{tuned}", _HELD_OUT if tuned else "", columns
    )


def _pair_columns(gaps: list[Gap]) -> list[Column]:
    """Gaps between one pair of methods."""
    kept = [" and ".join(_kept(cell.kept) for cell in gap.cells or ()) for gap in gaps]
    return [
        Column("Compared", "text", [gap.scope for gap in gaps]),
        *_gap_columns(gaps, (gaps[0].method.title, gaps[0].baseline.title)),
        Column("Decay alone keeps", "number", [text if "%" in text else "" for text in kept]),
        _notes(gaps),
    ]


def _kept(kept: float | None) -> str:
    if kept is None:
        return MISSING
    return "under 0.1%" if kept < 0.001 else f"{kept:.1%}" if kept < 0.999 else share(kept)


def _separability(analysis: Analysis) -> Table:
    found, metric = analysis.separability, analysis.experiment.metric
    slopes = [each.slope for each in found]
    columns = [
        Column("Method", "text", [each.plane.method.title for each in found]),
        Column("Settings", "text", [f"{symbol(each.plane.x)} and {symbol(each.plane.y)}" for each in found]),
        Column(_in_units("Lost", metric), "number", [metric.gap(each.loss.mean) for each in found]),
        Column("95% interval", "number", [metric.span(each.loss.interval()) for each in found]),
        Column("Slope", "number", [signed(slope.mean) for slope in slopes]),
        Column(
            "95% interval",
            "number",
            [" to ".join(map(signed, s.interval())) if s.seeds > 1 else "" for s in slopes],
        ),
        Column(
            "Notes",
            "note",
            [
                f"{symbol(each.plane.y)} has a clear best at {each.columns} of {len(each.plane.xs)} values "
                f"of {symbol(each.plane.x)}"
                for each in found
            ],
        ),
    ]
    introduction = (
        f"“Lost” is how much higher the {metric.name} is after tuning one setting and then the other than "
        "after trying every pair. “Slope” is how the best value of the second moves with the first, on log "
        "scales: 0 if it stays where it is, and −1 if only their product matters."
    )
    return Table("separability", "Can the settings be tuned one at a time?", introduction, columns)


def _best(analysis: Analysis) -> Table:
    found, metric = analysis.best, analysis.experiment.metric
    cells = [best.method.best for best in found]
    intervals = [np.clip(best.held_out.interval(), *metric.limits) for best in found]
    notes = [
        [f"chosen on {best.method.chosen_on}", *map(best.next_try, best.edges)] if best.method.axes else []
        for best in found
    ]
    columns = [
        Column("Method", "text", [best.method.title for best in found]),
        Column("Setting", "text", [describe(cell.point) for cell in cells]),
        Column("As selected", "number", [metric.value(cell.score) for cell in cells]),
        Column("Held out", "number", [metric.value(best.held_out.mean) for best in found]),
        Column(
            "95% interval",
            "number",
            ["" if np.isnan(ends[0]) else " to ".join(map(metric.value, ends)) for ends in intervals],
        ),
        Column("Seeds", "number", [str(len(cell.runs)) for cell in cells]),
        Column("Decay alone keeps", "number", [_kept(cell.kept) for cell in cells]),
        Column("Notes", "note", ["; ".join(some) for some in notes]),
        Column("Command", "command", [best.command for best in found]),
    ]
    introduction = (
        f"The {metric.name} “as selected” is the best mean, which luck flatters. “Held out” scores each "
        "seed at the setting that was best on other seeds. Each command repeats a run of the setting."
    )
    return Table("best", "Best settings", introduction, columns)
