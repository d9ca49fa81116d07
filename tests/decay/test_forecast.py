import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import wdd
from tests.decay.cases import CLOSED_FORM, Blend, kept_by_a_run, schedules
from wdd.decay.forecast import forecast
from wdd.decay.plot import plot_effective
from wdd.decay.rounding import EPSILON, realised_per_step
from wdd.decay.rules import RULES, DecayTooStrongError
from wdd.decay.schedules import DecaySchedule, Schedule

RECIPE = {
    "lr": 1e-3,
    "weight_decay": 1e-2,
    "schedule": Schedule(),
    "steps_per_epoch": 98,
    "total_steps": 9800,
}


@given(
    st.sampled_from([wdd.Adam, wdd.SGD]),
    st.sampled_from([*CLOSED_FORM, Blend(), wdd.PowerRule(0.5, 0.5)]),
    schedules,
    st.floats(1e-3, 0.5),
    st.floats(1e-3, 0.2),
    st.integers(1, 6),
    st.integers(10, 40),
)
def test_kept_is_what_a_run_without_gradients_keeps(optimizer, rule, schedule, lr, decay, per_epoch, total):
    found = forecast(
        rule, lr=lr, weight_decay=decay, schedule=schedule, steps_per_epoch=per_epoch, total_steps=total
    )
    multipliers = [schedule.multiplier(step, per_epoch, total) for step in range(total)]
    kept = kept_by_a_run(optimizer, multipliers, lr=lr, weight_decay=decay, decay=rule)
    assert found.kept == pytest.approx(kept, rel=1e-11)


class EveryThirdStep(wdd.Rule):
    def per_step(self, step):
        return step.weight_decay * step.lr * (step.index % 3 == 0)


class Fading(wdd.Rule):
    def per_step(self, step):
        return step.weight_decay * step.lr * (1 - step.progress) ** 2


@pytest.mark.parametrize(
    ("rule", "moving", "schedule", "total", "rel"),
    [
        ("decoupled", DecaySchedule("cosine", 0.4), Schedule(), 30_000, 1e-6),
        ("fixed", DecaySchedule(until=0.9), Schedule("wsd", warmup_steps=50), 30_001, 1e-9),
        ("corrected", DecaySchedule("linear", until=0.77), Schedule(restart_epochs=2), 30_000, 1e-3),
        (EveryThirdStep(), DecaySchedule(), Schedule(), 36_864, 1e-11),
        (Fading(), DecaySchedule(), Schedule("constant"), 30_000, 1e-9),
    ],
)
def test_kept_is_the_product_over_every_step_where_decay_moves_with_time(rule, moving, schedule, total, rel):
    run = {"schedule": schedule, "steps_per_epoch": 50, "total_steps": total}
    found = forecast(rule, lr=1e-3, weight_decay=0.04, decay_schedule=moving, **run)
    kept = 1.0
    for index in range(total):
        lr, decay = 1e-3 * schedule.multiplier(index, 50, total), moving.weight_decay(0.04, index, total)
        kept *= 1 - found.rule.per_step(wdd.Step(decay, 1e-3, lr, index=index, total_steps=total))
    assert found.kept == pytest.approx(kept, rel=rel)


def test_only_a_rule_that_reads_the_index_has_no_forecast_for_a_very_long_run():
    run = {"lr": 1e-3, "weight_decay": 3e-6, "schedule": Schedule("constant"), "steps_per_epoch": None}
    by_index, by_progress = (
        forecast(rule, total_steps=10**9, **run) for rule in (EveryThirdStep(), Fading())
    )
    assert by_index.kept is None
    assert "reads step.index" in by_index.lines()[-1]
    assert by_progress.kept == pytest.approx(math.exp(-1))


def test_a_ramp_that_ends_too_strong_is_refused():
    with pytest.raises(DecayTooStrongError):
        forecast("absolute", decay_schedule=DecaySchedule("linear", final=2), **RECIPE)


@pytest.mark.parametrize(
    ("options", "outcome"),
    [
        ({"cautious_decay": True}, "at least 90.665% of the weights' size: what cautious decay skips"),
        ({"decay_toward": "init"}, "90.665% of any distance from the initial weights"),
    ],
)
def test_options_that_leave_the_weights_size_unknown_say_what_is_known(options, outcome):
    found = forecast("fixed", **RECIPE, **options)
    assert found.kept is None
    assert outcome in found.lines()[2]


@pytest.mark.parametrize(("rule", "factor"), [("l2", 0.01), ("scheduled", None)])
def test_what_depends_on_the_gradients_is_not_invented(rule, factor):
    found = forecast(rule, **RECIPE)
    assert (found.kept, found.timescale_epochs, found.effective_last) == (None, None, factor)


def test_no_decay_keeps_everything_and_has_no_timescale():
    found = forecast("fixed", **RECIPE | {"weight_decay": 0})
    assert (found.kept, found.timescale_epochs, found.effective_last) == (1, None, 0)


def test_the_timescale_is_that_of_the_peak_not_the_warm_up():
    found = forecast("decoupled", **RECIPE | {"schedule": Schedule(warmup_epochs=5)})
    assert found.timescale_epochs == pytest.approx(1 / (1e-3 * 1e-2 * 98))


class Inverse(wdd.Rule):
    def per_step(self, step):
        return step.weight_decay * step.peak_lr / step.multiplier


@pytest.mark.parametrize(
    ("rule", "decay", "schedule"),
    [
        ("decoupled", 1000, Schedule(interval="step", warmup_epochs=7.77)),
        (Inverse(), 1e-4, Schedule(interval="step", restart_epochs=60)),
    ],
)
def test_a_single_step_that_is_too_strong_is_found_in_a_long_run(rule, decay, schedule):
    with pytest.raises(DecayTooStrongError):
        forecast(
            rule, lr=1e-3, weight_decay=decay, schedule=schedule, steps_per_epoch=10**4, total_steps=10**6
        )


@pytest.mark.parametrize(
    ("rule", "options", "movement"),
    [
        ("decoupled", {}, "stays at 0.01"),
        ("corrected", {}, "falls from 0.01 to 2.467e-6"),
        ("fixed", {"warmup_epochs": 1, "floor": 0.1}, "moves between 0.01 and 0.98"),
        ("fixed", {"shape": "step", "drop_epochs": 0.1}, "rises from 0.01 to ∞"),
        ("scheduled", {}, "follows the gradients"),
    ],
)
def test_the_lines_say_how_the_factor_moves(rule, options, movement):
    assert forecast(rule, **RECIPE | {"schedule": Schedule(**options)}).lines()[1].endswith(movement)


@given(st.sampled_from(list(RULES)), schedules, st.floats(1e-9, 0.9), st.just(0.0) | st.floats(1e-12, 0.9))
def test_the_lines_fit_a_terminal(rule, schedule, lr, decay):
    found = forecast(rule, lr=lr, weight_decay=decay, schedule=schedule, steps_per_epoch=7, total_steps=130)
    assert [text[:11].strip() for text in found.lines()] == ["rule", "decay", "kept"]
    assert max(map(len, found.lines())) < 100


def test_the_figure_has_the_factor_of_each_epoch():
    axes = Figure().subplots()
    labels = {"_Eq. 1 at $5^": "fixed", "Eq. 2": "decoupled", "AdamS": "scheduled"}
    plot_effective(axes, {label: forecast(rule, **RECIPE) for label, rule in labels.items()})
    axes.figure.draw_without_rendering()
    fixed, decoupled = (dict(curve.get_xydata()) for curve in axes.lines)
    expected = [0.02 / (1 + math.cos(math.pi * epoch / 100)) for epoch in range(100)]
    assert [fixed[epoch] for epoch in range(100)] == pytest.approx(expected)
    assert set(decoupled.values()) == {0.01}
    assert [text.get_text() for text in axes.get_legend().get_texts()] == list(labels)[:2]


@pytest.mark.parametrize(
    ("dtype", "shrink"),
    [("float32", shrink) for shrink in (1e-8, 4e-8, 1e-7, 1e-6, 1e-5)]
    + [("bfloat16", shrink) for shrink in (1e-5, 1.9e-3, 3e-3, 5e-3, 2e-2)],
)
def test_rounding_is_what_torch_does(dtype, shrink):
    before = torch.logspace(-4, 0, 20_000, base=2, dtype=torch.float64).to(getattr(torch, dtype))
    weights = before.clone().requires_grad_()
    weights.grad = torch.zeros_like(weights)
    torch.optim.AdamW([weights], lr=1, weight_decay=shrink).step()
    removed = (1 - weights.double() / before.double()).mean().item()
    assert realised_per_step(shrink, EPSILON[dtype]) == pytest.approx(removed, rel=0.02, abs=0)
