"""Intervals against SciPy's, and their coverage on planted truths."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from wdd.decay.rules import RULES
from wdd.report.claims import judge_claims
from wdd.report.grid import LR, WEIGHT_DECAY, Cell, Experiment, Method, Run
from wdd.report.intervals import GAP, Estimate, read_against
from wdd.report.tuning import one_at_a_time_loss, other_seeds, paired_scores, valley_slope

NOISE = 0.004
MARGIN = 0.01
TRIALS = 400
# The simulation alone is good to 2 points, and an interval after tuning is only approximate.
ABOUT_95 = pytest.approx(0.95, abs=0.04)


def method(decay, errors):
    """From errors as (seed, λ, lr), on axes that double from cell to cell. NaN is a missing run."""
    cells = [
        Cell(
            {LR: 1e-3 * 2**column, WEIGHT_DECAY: 1e-2 * 2**row},
            {
                seed: Run("", error == 1, error, None, None)
                for seed, error in enumerate(errors[:, row, column].tolist())
                if error == error
            },
        )
        for row, column in np.ndindex(errors.shape[1:])
    ]
    return Method(decay, {"optimizer": "wdd.Adam"}, RULES[decay], cells)


def trials(seeds, how_many=TRIALS, **truths):
    """Experiments in which a seed's luck is partly shared by all its runs."""
    random = np.random.default_rng(0)
    for _ in range(how_many):
        luck = random.normal(0, 0.01, (seeds, 1, 1))
        methods = [
            method(decay, truth + luck + random.normal(0, NOISE, (seeds, *truth.shape)))
            for decay, truth in truths.items()
        ]
        yield Experiment("", {}, methods, 0)


def valley(slope, curvature=0.01):
    rows, columns = np.ogrid[-4:5, -2:3]
    return 0.2 + curvature * (rows - slope * columns - 0.3) ** 2 + 0.004 * columns**2


def coverage(intervals, truth):
    return np.mean([low <= truth <= high for low, high in intervals])


def scored(method):
    (plane,) = method.planes()
    return plane, *paired_scores((method, plane.cells))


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
    found = [judge_claims(e, MARGIN)[0] for e in trials(seeds, fixed=flat + planted[:, None], decoupled=flat)]
    covered = [all(coverage([p.interval], t) for p, t in zip(f.parts, planted, strict=True)) for f in found]
    assert np.mean(covered) == ABOUT_95
    assert coverage([f.parts[-1].difference.interval() for f in found], gap) == ABOUT_95
    verdicts = [finding.verdict for finding in found]
    assert verdicts.count("equivalent" if gap else "different") <= 0.01 * TRIALS
    if gap and seeds == 5:
        assert verdicts.count("different") > 0.9 * TRIALS


@pytest.mark.parametrize("seeds", [3, 5, 10])
@pytest.mark.parametrize("gap", [0.0, 0.03])
def test_many_cells_to_choose_from_do_not_flatter_a_method(seeds, gap):
    experiments = trials(seeds, l2=np.full((20, 1), 0.2 + gap), decoupled=np.full((2, 1), 0.2))
    found = [judge_claims(experiment, MARGIN)[0] for experiment in experiments]
    assert np.mean([finding.difference.mean for finding in found]) == pytest.approx(gap, abs=NOISE / 8)
    assert coverage([finding.interval for finding in found], gap) == ABOUT_95
    if seeds == 10:
        assert [f.verdict for f in found].count("different" if gap else "equivalent") > 0.9 * TRIALS


@pytest.mark.parametrize(("seeds", "least"), [(3, 0.93), (5, 0.91), (10, 0.87)])
def test_cells_within_noise_of_the_best_are_the_hardest_case(seeds, least):
    ties = valley(0).reshape(-1, 1)
    found = [
        judge_claims(experiment, MARGIN)[0] for experiment in trials(seeds, l2=ties + 0.03, decoupled=ties)
    ]
    assert least < coverage([finding.interval for finding in found], 0.03) < 0.99


@pytest.mark.parametrize(("seeds", "slope"), [(3, -1), (5, -1), (5, 0), (3, -0.5)])
def test_separability_intervals_cover(seeds, slope):
    scores = [scored(experiment.methods[0]) for experiment in trials(seeds, l2=valley(slope))]
    slopes = [valley_slope(*each, MARGIN)[0] for each in scores]
    assert coverage([estimate.interval() for estimate in slopes], slope) == ABOUT_95
    losses = [one_at_a_time_loss(*each).estimate(GAP) for each in scores]
    long_run = np.mean([loss.mean for loss in losses])
    # The allowance for the choice of cells errs on the wide side where that choice is mostly noise.
    assert 0.91 < coverage([loss.interval() for loss in losses], long_run) < 0.995


def test_claim_3_tells_a_diagonal_valley_from_a_straight_one():
    columns = np.arange(-2, 3)
    steep = {"l2": valley(-1, 0.05) + 0.01 * columns**2, "decoupled": valley(0, 0.05) + 0.01 * columns**2}
    found = [judge_claims(experiment, MARGIN)[-1] for experiment in trials(5, 40, **steep)]
    assert {(f.claim, f.verdict, *f.notes) for f in found} == {(3, "different", "l2 loses more")}


def test_loss_of_tuning_one_at_a_time_by_hand():
    errors = np.array([[0.1, 0.5, 0.6], [0.4, 0.2, 0.7], [0.8, 0.9, 0.3]])
    # Each of the six starts ends on its own diagonal cell, and so loses 0, 0.1 or 0.2.
    loss = one_at_a_time_loss(*scored(method("l2", np.array([errors] * 3))))
    assert [*loss.values, loss.unseen] == pytest.approx([0.1, 0.1, 0.1, 0])


@pytest.mark.parametrize("truth", [np.full((9, 5), 0.2), valley(0)[:4]], ids=["flat", "best at the edge"])
def test_no_slope_where_the_grid_does_not_show_a_best_decay(truth):
    for experiment in trials(5, 30, decoupled=truth):
        assert valley_slope(*scored(experiment.methods[0]), MARGIN)[0].seeds == 0


def test_a_seed_that_has_only_just_begun_is_left_out():
    errors = np.array([valley(-1)] * 4)
    errors[3].flat[2:] = np.nan
    _, scores = scored(method("l2", errors))
    assert scores.errors.shape == (3, 45)
