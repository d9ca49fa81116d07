"""The findings as DataFrames, which are also the CSV files. Errors are fractions."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from wdd.report.analysis import Analysis
from wdd.report.comparison import Comparison, Gap
from wdd.report.intervals import Estimate

Row = dict[str, Any]


def _estimate_columns(
    name: str, estimate: Estimate, limits: tuple[float, float] = (-math.inf, math.inf)
) -> Row:
    low, high = np.clip(estimate.interval(), *limits).tolist()
    return {name: estimate.mean, f"{name}_low": low, f"{name}_high": high}


def _closing_columns(gap: Gap) -> Row:
    return {
        "margin": gap.experiment.margin,
        "seeds_needed": gap.seeds_needed,
        "provisional": gap.experiment.pending > 0,
        "notes": "; ".join(gap.notes),
    }


def _gap_row(gap: Gap, comparison: Comparison | None = None) -> Row:
    return {
        "method": gap.method.label,
        "baseline": gap.baseline.label,
        "difference": gap.difference.mean,
        **dict(zip(("low", "high"), gap.interval, strict=True)),
        "verdict": gap.verdict,
        "seeds": gap.difference.seeds,
        **dict(zip(("method_value", "baseline_value"), gap.values, strict=True)),
        **({"differs": comparison.differs} if comparison else {}),
        **_closing_columns(gap),
    }


def _comparison_rows(analysis: Analysis) -> Iterator[Row]:
    return (_gap_row(comparison.at_best, comparison) for comparison in analysis.comparisons)


def _setting_rows(analysis: Analysis) -> Iterator[Row]:
    for comparison in analysis.comparisons:
        yield from (gap.cells[0].point | _gap_row(gap) for gap in comparison.by_setting if gap.cells)


def _verdict_rows(analysis: Analysis) -> Iterator[Row]:
    for claim in analysis.claims:
        for gap in (claim.overall, *claim.details):
            kept = [cell.kept for cell in gap.cells] if gap.cells else [None, None]
            yield {
                "claim": claim.number,
                "first": gap.method.label,
                "second": gap.baseline.label,
                "scope": gap.scope,
                "verdict": gap.verdict,
                "seeds": gap.difference.seeds,
                **_estimate_columns("difference", gap.difference),
                "comparisons": gap.comparisons,
                **dict(zip(("joint_low", "joint_high"), gap.interval, strict=True)),
                **dict(zip(("first_value", "second_value"), gap.values, strict=True)),
                **dict(zip(("first_kept", "second_kept"), kept, strict=True)),
                **_closing_columns(gap),
            }


def _separability_rows(analysis: Analysis) -> Iterator[Row]:
    for found in analysis.separability:
        yield {
            "method": found.plane.method.label,
            "x": found.plane.x,
            "y": found.plane.y,
            "seeds": found.loss.seeds,
            **_estimate_columns("slope", found.slope),
            "slope_columns": found.columns,
            **_estimate_columns("loss", found.loss),
        }


def _best_rows(analysis: Analysis) -> Iterator[Row]:
    for best in analysis.best:
        cell = best.method.best
        yield {
            "method": best.method.label,
            **cell.point,
            "seeds": len(cell.runs),
            "error": cell.score,
            **_estimate_columns("held_out", best.held_out, analysis.experiment.metric.limits),
            "edges": "; ".join(f"{end} {flag}" for flag, end in best.edges.items()),
            "command": best.command,
        }


def _cell_rows(analysis: Analysis) -> Iterator[Row]:
    for method in analysis.experiment.methods:
        for cell in method.cells:
            yield {
                "method": method.label,
                **cell.point,
                "seeds": len(cell.runs),
                "diverged": cell.diverged,
                "pending": len(cell.pending),
                **_estimate_columns("error", Estimate.of(cell.scores), analysis.experiment.metric.limits),
                "error_min": min(cell.scores, default=None),
                "error_max": max(cell.scores, default=None),
                "decay_kept": cell.kept,
                "negligible": cell.negligible,
            }


FRAMES: dict[str, Callable[[Analysis], Iterator[Row]]] = {
    "comparisons": _comparison_rows,
    "by_setting": _setting_rows,
    "verdicts": _verdict_rows,
    "separability": _separability_rows,
    "best": _best_rows,
    "cells": _cell_rows,
}
_GAP_COLUMNS = ["method", "baseline", "difference", "low", "high", "verdict"]


def frame(name: str, analyses: Iterable[Analysis]) -> pd.DataFrame:
    """One of `FRAMES`, for every experiment."""
    rows = [
        {"experiment": analysis.experiment.title, **row, "metric": analysis.experiment.metric.column}
        for analysis in analyses
        for row in FRAMES[name](analysis)
    ]
    empty = ["experiment", *(_GAP_COLUMNS if name in ("comparisons", "by_setting") else []), "metric"]
    return pd.DataFrame(rows, columns=None if rows else empty)
