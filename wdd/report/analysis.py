"""Everything that the report says about one experiment, and the same as tables."""

import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from wdd.errors import require
from wdd.report.claims import Finding, judge_claims
from wdd.report.experiments import find_experiments
from wdd.report.grid import Experiment, Method, Plane
from wdd.report.intervals import ERROR, GAP, Estimate
from wdd.report.tuning import one_at_a_time_loss, paired_scores, valley_slope
from wdd.runs.folder import RunFolder
from wdd.runs.tables import Runs

Row = dict[str, Any]


@dataclass(frozen=True)
class Separability:
    """How a method's two axes interact. `columns` is how many x the slope rests on."""

    plane: Plane
    slope: Estimate
    columns: int
    loss: Estimate


@dataclass(frozen=True)
class Best:
    """A method's best cell. `held_out` is the error to expect of tuning, on seeds that took no part in it."""

    method: Method
    held_out: Estimate
    command: str

    @property
    def edges(self) -> list[str]:
        """The axes on which a better value may lie beyond the grid."""
        point = self.method.best.point
        ranges = {flag: [cell.point[flag] for cell in self.method.along(flag)] for flag in point}
        return [
            flag
            for flag, values in ranges.items()
            if len(values) > 1 and point[flag] != 0 and point[flag] in (min(values), max(values))
        ]


@dataclass(frozen=True)
class Analysis:
    experiment: Experiment
    findings: list[Finding]
    separability: list[Separability]
    best: list[Best]


def analyse(runs: Runs, metric: str, margin: float) -> list[Analysis]:
    """An analysis of each experiment among `runs`."""
    require(0 < margin < 0.1, f"margin is a fraction above 0 and under 0.1 (0.01 is one point), not {margin}")
    return [
        Analysis(
            experiment,
            judge_claims(experiment, margin),
            [found for method in experiment.methods for found in _separability(method, margin)],
            sorted(_best(experiment, runs.root), key=lambda best: best.method.best.error),
        )
        for experiment in find_experiments(runs, metric)
    ]


def _separability(method: Method, margin: float) -> Iterator[Separability]:
    for plane in method.planes():
        for scores in paired_scores((method, plane.cells)):
            loss = one_at_a_time_loss(plane, scores).estimate(GAP)
            yield Separability(plane, *valley_slope(plane, scores, margin), loss)


def _best(experiment: Experiment, root: Path) -> Iterator[Best]:
    for method in experiment.methods:
        cell = method.best
        if finished := [run for run in cell.runs.values() if not run.diverged]:
            (scores,) = paired_scores((method, method.cells))
            is_fair = cell in scores.cells and len(scores.errors) > 1
            held_out = scores.outcome().estimate(ERROR) if is_fair else Estimate()
            yield Best(method, held_out, _command(method, RunFolder(root / finished[0].folder)))


def _command(method: Method, run: RunFolder) -> str:
    """The run's config is enough to repeat it. The flags show the reader what was tuned."""
    words = ["wdd", "fit", "--config", str(run.config)]
    for flag, value in method.held().items():
        words += [f"--{flag}", f"{value:.12g}"]
    return shlex.join(words)


def _estimate_columns(name: str, estimate: Estimate) -> Row:
    low, high = estimate.interval()
    return {name: estimate.mean, f"{name}_low": low, f"{name}_high": high}


def _verdict_rows(analysis: Analysis) -> Iterator[Row]:
    for finding in (each for overall in analysis.findings for each in (overall, *overall.parts)):
        yield {
            "claim": finding.claim,
            "first": finding.first,
            "second": finding.second,
            "scope": finding.scope,
            "verdict": finding.verdict,
            "seeds": finding.difference.seeds,
            **_estimate_columns("difference", finding.difference),
            "comparisons": finding.comparisons,
            **dict(zip(("joint_low", "joint_high"), finding.interval, strict=True)),
            "margin": finding.margin,
            **dict(zip(("first_value", "second_value"), finding.values, strict=True)),
            **dict(zip(("first_kept", "second_kept"), finding.kept, strict=True)),
            "provisional": analysis.experiment.pending > 0,
            "notes": "; ".join(finding.notes),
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
            "error": cell.error,
            **_estimate_columns("held_out", best.held_out),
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
                **_estimate_columns("error", Estimate.of(cell.errors, ERROR)),
                "error_min": min(cell.errors, default=None),
                "error_max": max(cell.errors, default=None),
                "decay_kept": cell.kept,
                "negligible": cell.negligible,
            }


TABLES: dict[str, Callable[[Analysis], Iterator[Row]]] = {
    "verdicts": _verdict_rows,
    "separability": _separability_rows,
    "best": _best_rows,
    "cells": _cell_rows,
}


def table(name: str, analyses: Iterable[Analysis], metric: str) -> pd.DataFrame:
    """One of `TABLES`, for every experiment."""
    rows = [
        {"experiment": analysis.experiment.title, **row, "metric": f"{metric}_test_error"}
        for analysis in analyses
        for row in TABLES[name](analysis)
    ]
    return pd.DataFrame(rows, columns=None if rows else ["experiment", "metric"])
