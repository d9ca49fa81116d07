"""The sentences that a report opens with."""

from collections import Counter
from collections.abc import Iterator

from wdd.decay.wording import count
from wdd.report.analysis import Analysis
from wdd.report.claims import Claim
from wdd.report.comparison import Comparison, Gap, outlook
from wdd.report.grid import Experiment
from wdd.report.sorting import group
from wdd.report.wording import describe, listed, setting, symbol
from wdd.runs.tables import Runs

_ORDINALS = {1: "first", 2: "second", 3: "third"}
_MOST_LISTED = 3


def answer(analysis: Analysis) -> list[str]:
    """A short paragraph for each leading comparison, with the claims that it bears on."""
    claims, paragraphs = list(analysis.claims), []
    opening = f"In this study of {analysis.experiment.setup}, the"
    for lead in analysis.leads:
        own = [claim for claim in claims if claim.number < 3 and claim.comparison.methods == lead.methods]
        sentences = _sentences(lead, by_setting_first=any(claim.number == 1 for claim in own))
        for claim in own:
            sentences.append(_claim(opening, claim, "the two"))
            claims.remove(claim)
            opening = "The"
        paragraphs.append(" ".join(sentences))
    for claim in claims[:_MOST_LISTED]:
        paragraphs.append(_claim(opening, claim))
        opening = "The"
    shown = {method for lead in analysis.leads for method in lead.methods}
    if others := [each.at_best for each in analysis.comparisons if each.method not in shown]:
        tally = Counter(gap.reading for gap in others)
        readings = listed(f"{number} {reading}" for reading, number in tally.most_common())
        paragraphs.append(
            f"The tables compare {len(others)} more with {others[0].baseline.title}: {readings}."
        )
    return paragraphs or [_lone_method(analysis)]


def advice(analysis: Analysis) -> Iterator[str]:
    """Which way to extend the grid, where a leading method's best setting is at its edge."""
    shown = {method for lead in analysis.leads for method in lead.methods} or set(analysis.experiment.methods)
    edges = group(
        ((best, flag) for best in analysis.best if best.method in shown for flag in best.edges),
        lambda edge: (edge[1], edge[0].edges[edge[1]], edge[0].next_try(edge[1])),
    )
    for (flag, end, next_try), found in edges.items():
        methods = listed(
            f"{best.method.title} ({setting(best.method.best.point[flag])})" for best, _ in found
        )
        yield f"The best {symbol(flag)} was the {end} tried for {methods}: {next_try}."


def as_text(analysis: Analysis, titled: bool) -> list[str]:
    """The answer, the notices and the advice, as paragraphs."""
    experiment = analysis.experiment
    remarks = " ".join([*experiment.notices, *advice(analysis)])
    return list(filter(None, [f"== {experiment.title}" if titled else "", *answer(analysis), remarks]))


def not_ended(runs: Runs, analyses: list[Analysis]) -> str:
    """A notice of the runs that have no result, unless the experiments already say that they await them."""
    awaited = len({*runs.planned["run"], *runs.unfinished} - {*runs.summary["run"]})
    is_said = awaited <= sum(analysis.experiment.pending for analysis in analyses)
    return "" if is_said else f"Not ended, and left out: {count(awaited, 'run')}."


def key_to_verdicts(experiment: Experiment) -> str:
    metric = experiment.metric
    return (
        f"“No different” means within {_of_metric(experiment, experiment.margin)}, and "
        f"{'“better” or “worse”' if metric.lower_is_better else '“lower” or “higher”'} means beyond that, "
        "with 95% confidence."
    )


def _of_metric(experiment: Experiment, difference: float) -> str:
    metric = experiment.metric
    return f"{metric.amount(difference)} {'of' if metric.is_error else 'in'} {metric.name}"


def _sentences(comparison: Comparison, by_setting_first: bool) -> list[str]:
    method, baseline, at_best = comparison.method.title, comparison.baseline.title, comparison.at_best
    if not comparison.is_tuned:
        return [_verdict(at_best)]
    fixed, varied = sorted((comparison.method, comparison.baseline), key=lambda side: bool(side.axes))
    how = "each at its best" if fixed.axes else f"{varied.title} at its best and {fixed.title} untuned"
    tuned = _verdict(at_best, f"With {how}, ")
    parts = [gap for gap in comparison.by_setting if gap.verdict != "no verdict"]
    if by_setting_first and any(gap.verdict != "inconclusive" for gap in parts):
        first = f"{method} is {_by_setting(parts, baseline)}."
        # That the best settings differ is news. That they tie, as some other setting does, is not.
        is_news = at_best.verdict == "different" or at_best.verdict not in {gap.verdict for gap in parts}
        return [first, tuned] if is_news else [first]
    if contrary := comparison.contrary:
        return [tuned, f"At equal settings it is {_by_setting(contrary, baseline)}."]
    return [tuned]


def _verdict(gap: Gap, opening: str = "") -> str:
    """A sentence on one gap."""
    subject, baseline = f"{opening}{gap.method.title}", gap.baseline.title
    if gap.verdict == "equivalent":
        return f"{subject} is no different from {baseline} in {gap.experiment.metric.name}."
    if gap.verdict == "different":
        return f"{subject} is {gap.direction} than {baseline} ({_size(gap)})."
    if gap.verdict == "no verdict":
        unjudged = f"{subject} cannot be judged against {baseline}"
        if gap.difference.seeds == 1 and not any(gap.diverged):
            return f"{unjudged} on one seed ({_lean(gap)}): run at least three."
        return f"{unjudged}: {_divergence(gap) or gap.remarks[0]}."
    if gap.has_clear_sign and not any(gap.diverged):
        doubt = f"but perhaps by too little to matter: {outlook([gap])}"
        return f"{subject} is {gap.direction} than {baseline} ({_size(gap)}), {doubt}."
    question = f"whether {gap.method.title} differs from {baseline} ({_divergence(gap) or _lean(gap)})"
    return f"{opening}{'it' if opening else 'It'} is undecided {question}: {outlook([gap])}."


def _by_setting(parts: list[Gap], baseline: str) -> str:
    """As in "worse than AdamW at λ = 30 (by 5 points of test error), and no different at λ = 0.1"."""
    by_reading = group(
        parts, lambda gap: (gap.reading, gap.verdict == "different" and any(gap.diverged))
    ).values()
    order = ["different", "equivalent", "inconclusive"]
    clauses: list[str] = []
    for gaps in sorted(by_reading, key=lambda gaps: order.index(gaps[0].verdict)):
        verdict, largest = gaps[0].verdict, max(gaps, key=lambda gap: gap.weight)
        against = "" if clauses else f" {'than' if verdict == 'different' else 'from'} {baseline}"
        detail = {
            "different": f" ({_size(largest, 'up to ' if gaps[1:] else '')})",
            "inconclusive": f" ({outlook(gaps)})",
        }.get(verdict, "")
        clauses.append(f"{largest.reading}{against} {_places(gaps)}{detail}")
    return ", and ".join(filter(None, [", ".join(clauses[:-1]), clauses[-1]]))


def _places(gaps: list[Gap]) -> str:
    axes = gaps[0].method.axes
    if len(gaps) == 1:
        return gaps[0].scope
    if len(axes) != 1 or len(gaps) > _MOST_LISTED:
        return f"at {len(gaps)} settings"
    values = (setting(gap.cells[0].point.get(axes[0])) for gap in gaps if gap.cells)
    return f"at {symbol(axes[0])} = {listed(values)}"


def _size(gap: Gap, at_most: str = "") -> str:
    """How large a gap is. Diverged runs have made-up scores, so they are counted in its place."""
    return _divergence(gap) or f"by {at_most}{_of_metric(gap.experiment, gap.difference.mean)}"


def _lean(gap: Gap) -> str:
    if abs(gap.difference.mean) < gap.experiment.margin / 100:
        return f"level so far in {gap.experiment.metric.name}"
    return f"so far {gap.direction} {_size(gap)}"


def _divergence(gap: Gap) -> str:
    sides = zip((gap.method, gap.baseline), gap.diverged, strict=True)
    return "; ".join(
        f"{side.title} diverged in {lost} of {count(gap.difference.seeds, 'run')}"
        for side, lost in sides
        if lost
    )


def _claim(opening: str, claim: Claim, both: str = "") -> str:
    sentence = (
        f"{opening} paper's {_ORDINALS[claim.number]} claim, that {claim.statement(both)}, {claim.status}"
    )
    gap = claim.overall
    if claim.number < 3 or not gap.difference.seeds:
        return f"{sentence}."
    if claim.status == "is undecided" and gap.verdict == "inconclusive":
        sentence += f": {outlook([gap])}"
    # Luck can make a measured loss negative, which is to say that nothing was lost.
    sides = zip((gap.method, gap.baseline), gap.values, strict=True)
    lost = listed(f"{gap.experiment.metric.amount(max(0, value))} with {side.title}" for side, value in sides)
    return f"{sentence}. The {gap.experiment.metric.name} {gap.scope} is {lost}."


def _lone_method(analysis: Analysis) -> str:
    method, *others = analysis.experiment.methods
    if others:
        return "The baseline has no runs in this experiment, so nothing is compared."
    metric, cell = analysis.experiment.metric, method.best
    alone = f"{method.title} is the only method here, so nothing is compared."
    if not analysis.best or cell.diverged:
        return alone
    where = f" at its best setting, {describe(method.held())}," if method.axes else ""
    return (
        f"{alone} Its {metric.name}{where} is {metric.value(cell.score)} on {count(len(cell.runs), 'seed')}."
    )
