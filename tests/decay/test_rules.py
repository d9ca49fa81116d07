import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.decay.cases import CLOSED_FORM, Blend, Squared
from wdd import PowerRule, Step, convert_weight_decay
from wdd.decay.rules import RULES, DecayTooStrongError, as_rule, checked_per_step
from wdd.errors import InputError

sizes = st.floats(1e-6, 0.9)


@given(decay=sizes, peak=sizes, s=sizes, moment=sizes)
def test_each_rule_is_its_equation(decay, peak, s, moment):
    expected = {
        "l2": (0, decay),
        "decoupled": (peak * s * decay, decay),
        "fixed": (peak * decay, decay / s),
        "absolute": (decay, decay / (peak * s)),
        "independent": (s * decay, decay / peak),
        "corrected": (peak * s * s * decay, decay * s),
        "scheduled": (peak * s * decay / math.sqrt(moment), decay / math.sqrt(moment)),
    }
    step = Step(decay, peak, peak * s, moment)
    for name, rule in RULES.items():
        assert (rule.per_step(step), rule.effective(step)) == pytest.approx(expected[name], rel=1e-12, abs=0)


@pytest.mark.parametrize(
    ("name", "per_step", "effective"),
    [
        ("l2", 0, 0.1),
        ("decoupled", 0, 0.1),
        ("fixed", 0.05, math.inf),
        ("absolute", 0.1, math.inf),
        ("independent", 0, 0.2),
        ("corrected", 0, 0),
        ("scheduled", 0, 0.05),
    ],
)
def test_rules_stay_defined_at_lr_zero(name, per_step, effective):
    step = Step(weight_decay=0.1, peak_lr=0.5, lr=0.0, second_moment=4.0)
    assert (RULES[name].per_step(step), RULES[name].effective(step)) == (per_step, effective)


def test_a_factor_too_large_for_a_float_is_infinite():
    assert RULES["fixed"].effective(Step(0.1, 1.0, 1e-320)) == math.inf


def test_only_rules_that_use_the_peak_need_one():
    step = Step(weight_decay=0.1, peak_lr=0.0, lr=0.5)
    assert RULES["decoupled"].per_step(step) == 0.05
    with pytest.raises(InputError, match="peak learning rate"):
        RULES["independent"].per_step(step)


def test_names_and_equations():
    assert [rule.name for rule in RULES.values()] == list(RULES)
    assert (RULES["corrected"].equation, RULES["absolute"].equation) == ("d = α·s²·λ", "d = λ")
    assert (PowerRule(0.5, 3).equation, Blend().name) == ("d = α^0.5·s^3·λ", "Blend")


@pytest.mark.parametrize("decay", ["adamw", None, Blend, ["fixed"]])
def test_anything_else_is_no_rule(decay):
    with pytest.raises(InputError, match="l2, decoupled, fixed"):
        as_rule(decay)


@pytest.mark.parametrize("power", [-1, math.nan, math.inf])
def test_powers_are_checked(power):
    with pytest.raises(InputError, match="powers"):
        PowerRule(1, power)


@pytest.mark.parametrize(
    ("name", "step"),
    [("absolute", Step(1, 1, 1)), ("fixed", Step(math.nan, 1, 1)), ("scheduled", Step(0.1, 1, 1, 0.0))],
)
def test_a_step_that_erases_the_weights_is_refused(name, step):
    with pytest.raises(DecayTooStrongError, match=name):
        checked_per_step(RULES[name], step)


@given(sizes, st.sampled_from([*CLOSED_FORM, Blend()]), st.sampled_from([*CLOSED_FORM, Blend()]), sizes)
def test_conversion_keeps_d_at_the_peak(decay, source, target, lr):
    converted = convert_weight_decay(decay, source=source, target=target, lr=lr)
    before = as_rule(source).per_step(Step(decay, lr, lr))
    assert as_rule(target).per_step(Step(converted, lr, lr)) == pytest.approx(before, rel=1e-12, abs=0)


def test_an_unchanged_weight_decay_comes_back_to_the_last_digit():
    assert convert_weight_decay(0.1, source="decoupled", target="fixed", lr=0.003) == 0.1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"source": "l2"}, "gradients"),
        ({"target": "scheduled"}, "gradients"),
        ({"target": Squared()}, "proportional"),
        ({"lr": 0}, "lr"),
        ({"weight_decay": math.nan}, "weight_decay"),
    ],
)
def test_conversions_that_do_not_exist(change, cause):
    with pytest.raises(ValueError, match=cause):
        convert_weight_decay(
            **{"weight_decay": 0.1, "source": "fixed", "target": "absolute", "lr": 0.1} | change
        )
