"""The sentences that a report opens with."""

from collections import Counter
from collections.abc import Iterator

from wdd.decay.wording import count
from wdd.report.analysis import Analysis
from wdd.report.claims import Claim
from wdd.report.comparison import NEGLIGIBLE, Comparison, Gap, outlook
from wdd.report.grid import WEIGHT_DECAY, Experiment
from wdd.report.sorting import differences, group
from wdd.report.wording import describe, listed, setting, symbol
from wdd.runs.tables import Runs

PAPER = "On the Pitfalls of Weight Decay Decoupling"
_ORDINALS = {1: "first", 2: "second", 3: "third"}
_MOST_LISTED = 3
_NOTHING = 0.01  # a sentence rounds a gap under this share of the margin to 0


def answer(analysis: Analysis) -> list[list[str]]:
    """A paragraph of sentences for each leading comparison, with the claims that it bears on."""
    claims, paragraphs = list(analysis.claims), []
    opening = f"In this study of {analysis.experiment.setup}, the"
    for lead in analysis.leads:
        own = [claim for claim in claims if claim.number < 3 and claim.comparison.methods == lead.methods]
        sentences = _sentences(lead, by_setting_first=any(claim.number == 1 for claim in own))
        for claim in own:
            sentences.append(_claim(opening, claim, "the two"))
            claims.remove(claim)
            opening = "The"
        paragraphs.append(sentences)
    for claim in claims[:_MOST_LISTED]:
        paragraphs.append([_claim(opening, claim)])
        opening = "The"
    shown = {method for lead in analysis.leads for method in lead.methods}
    if others := [each.at_best for each in analysis.comparisons if each.method not in shown]:
        tally = Counter(gap.reading for gap in others)
        readings = listed(f"{number} {reading}" for reading, number in tally.most_common())
        paragraphs.append(
            [f"The tables compare {len(others)} more with {others[0].baseline.title}: {readings}."]
        )
    return paragraphs or [[_lone_method(analysis)]]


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
    title = f"== {experiment.title}" if titled else ""
    return list(filter(None, [title, *map(" ".join, answer(analysis)), remarks]))


def not_ended(runs: Runs, analyses: list[Analysis]) -> str:
    """A notice of the runs that have no result, unless the experiments already say that they await them."""
    awaited = len({*runs.planned["run"], *runs.unfinished} - {*runs.summary["run"]})
    is_said = awaited <= sum(analysis.experiment.pending for analysis in analyses)
    return "" if is_said else f"Unfinished, and so left out: {count(awaited, 'run')}."


def key_to_verdicts(experiment: Experiment) -> str:
    """What the verdicts mean, and λ if the sentences can mention it."""
    metric = experiment.metric
    tunes_decay = any(WEIGHT_DECAY in method.axes for method in experiment.methods)
    return (
        f"“No different” means within {_of_metric(experiment, experiment.margin)}, and "
        f"{'“better” or “worse”' if metric.lower_is_better else '“lower” or “higher”'} means beyond that, "
        f"with 95% confidence.{' λ is the weight_decay setting.' if tunes_decay else ''}"
    )


def _of_metric(experiment: Experiment, difference: float) -> str:
    metric = experiment.metric
    return f"{metric.amount(difference)} {'of' if metric.is_error else 'in'} {metric.name}"


def _sentences(comparison: Comparison, by_setting_first: bool) -> list[str]:
    method, baseline, at_best = comparison.method.title, comparison.baseline.title, comparison.at_best
    if not comparison.is_tuned:
        return _verdict(at_best)
    tuned = _verdict(at_best, f"With {_how_tuned(comparison)}, ")
    parts = [gap for gap in comparison.by_setting if gap.verdict != "no verdict"]
    if by_setting_first and any(gap.verdict != "inconclusive" for gap in parts):
        sentences = [f"{method} is {_by_setting(parts, baseline)}."]
        if undecided := [gap for gap in parts if gap.verdict == "inconclusive"]:
            sentences.append(_sentence(outlook(undecided)))
        # The best settings get a sentence too, unless it would only repeat a tie or a doubt.
        is_news = at_best.verdict == "different" or at_best.verdict not in {gap.verdict for gap in parts}
        return sentences + tuned if is_news else sentences
    if contrary := comparison.contrary:
        return [*tuned, f"At equal settings it is {_by_setting(contrary, baseline)}."]
    return tuned


def _how_tuned(comparison: Comparison) -> str:
    """As in "each at its best λ". Without the axes' names, a reader would assume that lr was tuned too."""
    sides = (comparison.method, comparison.baseline)
    own, other = (
        f"at its best {listed(map(symbol, side.axes))}" if side.axes else "untuned" for side in sides
    )
    return f"each {own}" if own == other else f"{sides[0].title} {own} and {sides[1].title} {other}"


def _sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."


def _verdict(gap: Gap, opening: str = "") -> list[str]:
    """A sentence on one gap and, if it is still open, another on how to decide it."""
    subject, baseline, metric = f"{opening}{gap.method.title}", gap.baseline.title, gap.experiment.metric
    if gap.verdict == "equivalent":
        idle = f", but {NEGLIGIBLE} in both" if gap.is_negligible and _is_about_decay(gap) else ""
        return [f"{subject} is no different from {baseline} in {metric.name}{idle}."]
    if gap.verdict == "different":
        return [f"{subject} is {gap.reading} than {baseline} ({_size(gap)})."]
    if gap.verdict == "no verdict":
        unjudged = f"{subject} cannot be judged against {baseline}"
        if gap.difference.seeds == 1 and not any(gap.diverged) and not gap.at_chance:
            return [f"{unjudged} on one seed.", f"{_so_far(gap)}: run at least three seeds."]
        return [f"{unjudged}: {_divergence(gap) or gap.remarks[0]}."]
    if gap.has_clear_sign and not any(gap.diverged):
        ahead = f"has a {gap.direction} {metric.name} than {baseline}"
        doubt = f"(by {metric.amount(gap.difference.mean)}), but perhaps by too little to matter"
        return [f"{subject} {ahead} {doubt}.", _sentence(outlook([gap]))]
    return [
        _sentence(f"{opening}it is undecided whether {gap.method.title} differs from {baseline}"),
        f"{_divergence(gap) or _so_far(gap)}; {outlook([gap])}.",
    ]


def _is_about_decay(gap: Gap) -> bool:
    own, other = differences([gap.method.constants, gap.baseline.constants])
    return gap.method.rule != gap.baseline.rule or any("decay" in flag for flag in own | other)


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
        detail = f" ({_size(largest, 'up to ' if gaps[1:] else '')})" if verdict == "different" else ""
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


def _so_far(gap: Gap) -> str:
    metric, mean = gap.experiment.metric, gap.difference.mean
    lean = "the same" if abs(mean) < _NOTHING * metric.margin else f"{metric.amount(mean)} {gap.direction}"
    return f"So far the {metric.name} of {gap.method.title} is {lean}"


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
    if claim.number < 3 or claim.untested or not gap.difference.seeds:
        return f"{sentence}."
    if claim.status == "is undecided" and gap.verdict == "inconclusive":
        sentence += f": {outlook([gap])}"
    # Luck can make a measured loss negative, which is to say that nothing was lost.
    losses = [value if value >= _NOTHING * gap.experiment.margin else 0 for value in gap.values]
    sides = zip((gap.method, gap.baseline), map(gap.experiment.metric.amount, losses), strict=True)
    lost = listed(f"{amount} with {side.title}" for side, amount in sides)
    return f"{sentence}. Tuning {listed(map(symbol, gap.axes))} one at a time loses {lost}."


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
