"""Intervals against SciPy's, and their coverage on planted truths."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from wdd.decay.rules import RULES
from wdd.report.claims import judge_claims
from wdd.report.comparison import compare_methods
from wdd.report.grid import LR, WEIGHT_DECAY, Cell, Experiment, Method, Run
from wdd.report.intervals import Estimate, read_against
from wdd.report.metric import Metric
from wdd.report.tuning import one_at_a_time_loss, other_seeds, paired_scores, valley_slope

NOISE = 0.004
MARGIN = 0.01
TRIALS = 400
ABOUT_95 = pytest.approx(0.95, abs=0.04)  # 400 trials are good to 2 points
ERROR, LOSS = Metric("final", "error"), Metric("final", "loss")


def method(decay, scores, guides=None):
    """From scores as (seed, λ, lr), on axes that double from cell to cell. NaN is a missing run."""
    guides = scores if guides is None else guides
    cells = [
        Cell(
            {LR: 1e-3 * 2**column, WEIGHT_DECAY: 1e-2 * 2**row},
            {
                seed: Run("", False, score, score, guide)
                for seed, (score, guide) in enumerate(
                    zip(scores[:, row, column].tolist(), guides[:, row, column].tolist(), strict=True)
                )
                if score == score
            },
        )
        for row, column in np.ndindex(scores.shape[1:])
    ]
    return Method([decay], {"optimizer": "wdd.Adam"}, RULES.get(decay), cells, label=decay, title=decay)


def trials(seeds, how_many=TRIALS, metric=ERROR, validation=False, **truths):
    """Experiments in which a seed's luck is partly shared by all its runs."""
    random = np.random.default_rng(0)
    for _ in range(how_many):
        luck, methods = random.normal(0, 0.01, (seeds, 1, 1)), []
        for decay, truth in truths.items():
            scores = truth + luck + random.normal(0, NOISE, (seeds, *truth.shape))
            guides = truth + random.normal(0, 2 * NOISE, scores.shape) if validation else None
            methods.append(method(decay, scores, guides))
        yield Experiment("", methods, metric)


def valley(slope, curvature=0.01):
    rows, columns = np.ogrid[-4:5, -2:3]
    return 0.2 + curvature * (rows - slope * columns - 0.3) ** 2 + 0.004 * columns**2


def coverage(intervals, truth):
    return np.mean([low <= truth <= high for low, high in intervals])


def scored(method):
    (plane,) = method.planes()
    return plane, *paired_scores(plane.cells)


def at_best(experiments):
    return [compare_methods(experiment, *experiment.methods).at_best for experiment in experiments]


@given(st.integers(2, 12), st.integers(1, 30), st.integers(0, 99))
def test_interval_is_scipys_paired_t(seeds, comparisons, draw):
    first, second = np.random.default_rng(draw).normal(size=(2, seeds))
    expected = stats.ttest_rel(first, second).confidence_interval(1 - 0.05 / comparisons)
    assert Estimate.of(first - second).interval(comparisons) == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("interval", "verdict"),
    [
        ((0.001, 0.009), "equivalent"),
        ((0.011, 0.5), "different"),
        ((-0.5, -0.011), "different"),
        ((0.005, 0.5), "inconclusive"),
        ((-0.02, 0.0), "inconclusive"),
        (Estimate.of([0.5]).interval(), "no verdict"),
    ],
)
def test_reading_against_the_margin(interval, verdict):
    assert read_against(interval, MARGIN) == verdict


@pytest.mark.parametrize("seeds", range(3, 12))
def test_no_seed_chooses_for_itself_or_for_one_that_chooses_for_it(seeds):
    chooses = other_seeds(np.eye(seeds)) > 0
    assert chooses.any(axis=1).all()
    assert not (chooses & chooses.T).any()


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("gap", [0.0, 0.03])
def test_claim_1_holds_at_every_strength_together(seeds, gap):
    planted = np.array([0, 0, 0, gap])
    flat = np.full((4, 1), 0.2)
    found = [judge_claims(e)[0] for e in trials(seeds, fixed=flat + planted[:, None], decoupled=flat)]
    parts = [claim.comparison.by_setting for claim in found]
    covered = [all(coverage([p.interval], t) for p, t in zip(some, planted, strict=True)) for some in parts]
    assert np.mean(covered) == ABOUT_95
    assert coverage([some[-1].difference.interval() for some in parts], gap) == ABOUT_95
    verdicts = [claim.overall.verdict for claim in found]
    assert verdicts.count("equivalent" if gap else "different") <= 0.01 * TRIALS
    if gap and seeds == 5:
        assert verdicts.count("different") > 0.9 * TRIALS


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("gap", [0.0, 0.03])
def test_many_cells_to_choose_from_do_not_flatter_a_method(seeds, gap):
    found = at_best(trials(seeds, l2=np.full((20, 1), 0.2 + gap), decoupled=np.full((2, 1), 0.2)))
    assert np.mean([each.difference.mean for each in found]) == pytest.approx(gap, abs=NOISE / 8)
    assert coverage([each.interval for each in found], gap) >= 0.93
    if seeds == 10:
        assert [each.verdict for each in found].count("different" if gap else "equivalent") > 0.9 * TRIALS


TIES = np.sort(valley(0), axis=None)[:12, None]
RUNNERS_UP = np.array([[0.2], *[[0.2 + NOISE]] * 9])
UNTUNED = np.array([[0.2]])


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize(
    ("mine", "theirs", "options"),
    [
        (TIES + 0.03, TIES, {}),
        (RUNNERS_UP + 1.73, UNTUNED + 1.7, {"metric": LOSS}),
        (UNTUNED + 1.7, TIES + 1.73, {"metric": LOSS, "validation": True}),
    ],
    ids=["near ties", "a loss with many runners-up", "a loss chosen on validation"],
)
def test_intervals_after_tuning_hold_the_gap_between_the_true_best_settings(seeds, mine, theirs, options):
    found = at_best(trials(seeds, mine=mine, theirs=theirs, **options))
    assert 0.93 <= coverage([gap.interval for gap in found], mine.min() - theirs.min()) < 0.995


@given(st.integers(2, 6), st.integers(0, 99))
def test_swapping_method_and_baseline_mirrors_the_gap(seeds, draw):
    random = np.random.default_rng(draw)
    methods = [method(name, random.random((seeds, size, 1))) for name, size in (("a", 4), ("b", 2))]
    forward, backward = at_best(Experiment("", order, LOSS) for order in (methods, methods[::-1]))
    assert forward.interval == pytest.approx([-end for end in backward.interval[::-1]])


@pytest.mark.parametrize("gap", [0.002, 0.014])
def test_the_seeds_needed_are_the_fewest_whose_t_interval_decides(gap):
    differences = gap + np.array([-0.006, 0, 0.006]).reshape(3, 1, 1)
    methods = [method("a", 0.2 + differences), method("b", 0.2 + 0 * differences)]
    (found,) = at_best([Experiment("", methods, ERROR)])
    reach = {n: stats.t.ppf(0.975, n - 1) * 0.006 / n**0.5 for n in range(3, 99)}
    assert found.verdict == "inconclusive"
    assert found.seeds_needed == min(n for n in reach if reach[n] < abs(gap - MARGIN))


@pytest.mark.parametrize(("seeds", "slope"), [(3, -1), (5, -1), (5, 0), (3, -0.5)])
def test_separability_intervals_cover(seeds, slope):
    scores = [scored(experiment.methods[0]) for experiment in trials(seeds, l2=valley(slope))]
    slopes = [valley_slope(*each, MARGIN)[0] for each in scores]
    assert coverage([estimate.interval() for estimate in slopes], slope) == ABOUT_95
    losses = [one_at_a_time_loss(*each).estimate() for each in scores]
    noiseless = one_at_a_time_loss(*scored(method("l2", valley(slope)[None]))).selected
    assert coverage([loss.interval() for loss in losses], noiseless) >= 0.93


def test_claim_3_tells_a_diagonal_valley_from_a_straight_one():
    columns = np.arange(-2, 3)
    steep = {"l2": valley(-1, 0.05) + 0.01 * columns**2, "decoupled": valley(0, 0.05) + 0.01 * columns**2}
    found = [judge_claims(experiment)[-1] for experiment in trials(5, 40, **steep)]
    assert {(claim.number, claim.overall.reading, claim.status) for claim in found} == {
        (3, "worse", "does not hold")
    }


def test_loss_of_tuning_one_at_a_time_by_hand():
    errors = np.array([[0.1, 0.5, 0.6], [0.4, 0.2, 0.7], [0.8, 0.9, 0.3]])
    # Each of the six starts ends on its own diagonal cell, and so loses 0, 0.1 or 0.2.
    loss = one_at_a_time_loss(*scored(method("l2", np.array([errors] * 3))))
    assert [*loss.held_out, loss.selected] == pytest.approx([0.1] * 4)


@pytest.mark.parametrize("truth", [np.full((9, 5), 0.2), valley(0)[:4]], ids=["flat", "best at the edge"])
def test_no_slope_where_the_grid_does_not_show_a_best_decay(truth):
    for experiment in trials(5, 30, decoupled=truth):
        assert valley_slope(*scored(experiment.methods[0]), MARGIN)[0].seeds == 0


def test_a_seed_that_has_only_just_begun_is_left_out():
    errors = np.array([valley(-1)] * 4)
    errors[3].flat[2:] = np.nan
    _, scores = scored(method("l2", errors))
    assert scores.values.shape == (3, 45)
