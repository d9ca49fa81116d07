"""Everything that the report finds in one experiment.

A report is made in this order. `entries` reads the runs. `sorting` and `experiments` arrange them into the
classes of `grid`, which defines the words that the other files use. `comparison`, `claims` and `tuning` work
out the findings that are gathered here. `answer`, `tables`, `frames` and `figures` present them, and `output`
writes the files.
"""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from wdd.report.claims import Claim, judge_claims
from wdd.report.comparison import Comparison, compare_methods
from wdd.report.experiments import Question, find_experiments
from wdd.report.grid import LR, WEIGHT_DECAY, WRAPPED_LR, Experiment, Method, Plane
from wdd.report.intervals import Estimate
from wdd.report.tuning import one_at_a_time_loss, paired_scores, valley_slope
from wdd.report.wording import symbol
from wdd.runs.folder import RunFolder
from wdd.runs.tables import Runs

MOST_LEADS = 4


@dataclass(frozen=True)
class Separability:
    """Whether a method's two axes can be tuned one at a time.

    Attributes:
        slope: Of the best log y against log x.
        columns: How many values of x the slope was fitted to.
        loss: The score given up by tuning one axis and then the other.
    """

    plane: Plane
    slope: Estimate
    columns: int
    loss: Estimate


@dataclass(frozen=True)
class Best:
    """A method's best cell.

    Attributes:
        held_out: The score to expect of tuning, on seeds that took no part in it.
        flat_axes: The axes that hardly change the score, so that their best value is luck.
    """

    method: Method
    held_out: Estimate
    command: str
    flat_axes: list[str]

    @property
    def edges(self) -> dict[str, str]:
        """The axes on which the best value is the "lowest" or "highest" tried. Nothing lies below a 0."""
        edges = {}
        for flag, value in self.method.best.point.items():
            tried = [cell.point[flag] for cell in self.method.along(flag)]
            if len(tried) > 1 and value != 0 and value in (min(tried), max(tried)):
                edges[flag] = "lowest" if value == min(tried) else "highest"
        return edges

    def next_try(self, flag: str) -> str:
        """Which way to extend the grid on one of `edges`."""
        if self.edges[flag] == "highest":
            return f"try a higher {symbol(flag)}"
        if flag in self.flat_axes:
            return "all score alike, so try a wider range"
        if flag == WEIGHT_DECAY and self.method.best.negligible:
            return "that λ hardly shrinks the weights, so try one between it and the next"
        return f"try a lower {symbol(flag)}"


@dataclass(frozen=True)
class Analysis:
    """The findings of one experiment.

    Attributes:
        comparisons: Each other method against the baseline.
        leads: The comparisons that the report opens with, which may be those of the claims.
    """

    experiment: Experiment
    comparisons: list[Comparison]
    claims: list[Claim]
    leads: list[Comparison]
    separability: list[Separability]
    best: list[Best]


def analyse(runs: Runs, question: Question) -> list[Analysis]:
    """An analysis of each experiment among `runs`."""
    return [_analyse(experiment, question, runs.root) for experiment in find_experiments(runs, question)]


def _analyse(experiment: Experiment, question: Question, root: Path) -> Analysis:
    baselines = experiment.called(question.baseline) if question.baseline else experiment.methods
    methods = experiment.called(question.method) if question.method else experiment.methods
    comparisons = [
        compare_methods(experiment, method, baseline)
        for baseline in baselines[:1]
        for method in methods
        if method is not baseline
    ]
    claims = judge_claims(experiment)
    leads = comparisons if question.baseline else _leads(comparisons, claims)
    if len(leads) > MOST_LEADS:
        leads = sorted(leads, key=lambda comparison: comparison.method.best.rank)
    return Analysis(
        experiment,
        comparisons,
        claims,
        leads[:MOST_LEADS],
        list(_separability(experiment)) if experiment.metric.lower_is_better else [],
        sorted(_best(experiment, root), key=lambda best: best.method.best.rank),
    )


def _leads(comparisons: list[Comparison], claims: list[Claim]) -> list[Comparison]:
    """The comparisons to open with: those of the user's own methods, then the pairs of the paper's claims."""
    of_claims = [claim.comparison for claim in claims if claim.number == 1]
    for pair in (claim.comparison for claim in claims if claim.number == 2):
        # The same way round as in the table of comparisons, if it is there.
        of_claims.append(next((each for each in comparisons if each.methods == pair.methods), pair))
    covered = {method for comparison in of_claims for method in comparison.methods}
    return [comparison for comparison in comparisons if not comparison.methods <= covered] + of_claims


def _separability(experiment: Experiment) -> Iterator[Separability]:
    for plane in (plane for method in experiment.methods for plane in method.planes()):
        for scores in paired_scores(plane.cells):
            loss = one_at_a_time_loss(plane, scores).estimate()
            yield Separability(plane, *valley_slope(plane, scores, experiment.margin), loss)


def _best(experiment: Experiment, root: Path) -> Iterator[Best]:
    for method in experiment.methods:
        cell = method.best
        if finished := [run for run in cell.runs.values() if not run.diverged]:
            (scores,) = paired_scores(method.cells)
            is_fair = cell in scores.cells and len(scores.values) > 1
            held_out = scores.outcome().estimate() if is_fair else Estimate()
            flat = [axis for axis in method.axes if experiment.is_flat(method, axis)]
            yield Best(method, held_out, _command(method, RunFolder(root / finished[0].folder)), flat)


def _command(method: Method, run: RunFolder) -> str:
    """A command that repeats the run. Its config is enough, and the flags only show what was tuned."""
    words = ["wdd", "fit", "--config", str(run.config)]
    for flag, value in method.held().items():
        is_wrapped = flag == LR and "optimizer.optimizer" in method.settings
        words += [f"--{WRAPPED_LR if is_wrapped else flag}", f"{value:.12g}"]
    return shlex.join(words)
