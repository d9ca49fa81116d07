import shlex
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.decay.cases import CLOSED_FORM, Blend
from wdd.cli import main
from wdd.decay.rules import RULES
from wdd.theorem import Trace, demonstrate, descend, describe, draw

vectors = st.lists(st.floats(-5, 5), min_size=3, max_size=3).map(
    lambda v: torch.tensor(v, dtype=torch.float64)
)
any_lrs = st.lists(st.floats(1e-3, 1), min_size=2, max_size=8)


def bumpy(centre):
    return lambda theta: (theta - centre).square().sum() / 2 + (theta.sin() * theta.roll(1).cos()).sum()


def regularised_norm(loss, theta, factor):
    return torch.func.grad(lambda at: loss(at) + factor / 2 * at.square().sum())(theta).norm().item()


@given(vectors, vectors, any_lrs, st.floats(1e-3, 0.9))
def test_the_bound_holds_along_equation_1(start, centre, lrs, decay):
    loss, fixed = bumpy(centre), decay * max(lrs)
    trace = descend(loss, start, decay="fixed", weight_decay=decay, lrs=lrs)
    theta = start
    for step, (before, now) in enumerate(pairwise(lrs), start=1):
        theta = (1 - fixed) * theta - before * torch.func.grad(loss)(theta)
        larger = max(regularised_norm(loss, theta, fixed / lr) for lr in (before, now))
        bound = fixed * abs(before - now) * theta.norm().item() / (2 * before * now)
        assert larger >= bound * (1 - 1e-9)
        assert (trace.larger_norm[step], trace.bound[step]) == pytest.approx((larger, bound), abs=1e-9)


@given(vectors, vectors, any_lrs, st.floats(0, 0.9), st.sampled_from([*CLOSED_FORM, "l2", Blend()]))
def test_the_bound_holds_under_every_rule(start, centre, lrs, decay, rule):
    assert descend(bumpy(centre), start, decay=rule, weight_decay=decay, lrs=lrs).violations == 0


@pytest.mark.parametrize(("lrs", "printed_form_holds"), [((0.6, 0.4), True), ((0.7, 0.4), False)])
def test_the_bound_is_tight_so_the_printed_form_needs_small_learning_rates(lrs, printed_form_holds):
    fixed = 0.1 * lrs[0]
    halfway = (fixed / lrs[0] + fixed / lrs[1]) / 2
    start = torch.ones(2, dtype=torch.float64)
    trace = descend(
        lambda theta: -halfway / 2 * theta.square().sum(), start, decay="fixed", weight_decay=0.1, lrs=lrs
    )
    assert trace.larger_norm[1] == pytest.approx(trace.bound[1])
    printed = (fixed * (lrs[0] - lrs[1]) * trace.weight_norm[1]) ** 2 / (lrs[0] * lrs[1])
    assert (trace.larger_norm[1] ** 2 >= printed) == printed_form_holds


def test_equation_2_converges_and_equation_1_cannot():
    state = torch.get_rng_state()
    fixed, decoupled = demonstrate(seed=3)
    assert torch.equal(state, torch.get_rng_state())
    assert decoupled.grad_norm[-1] < 1e-8
    assert not any(decoupled.bound)
    assert fixed.grad_norm[-1] > fixed.bound[-1] > fixed.grad_norm[0]
    panel = draw([fixed, decoupled]).axes[0]
    assert list(panel.lines[0].get_ydata()) == fixed.grad_norm
    assert list(panel.lines[2].get_ydata()[1:]) == fixed.bound[1:]


def test_a_failure_of_the_bound_would_be_reported():
    ones = [1.0, 1.0]
    trace = Trace(RULES["fixed"], ones, ones, ones, ones, larger_norm=ones, bound=[0.0, 1.1])
    assert "FAILED at 1 step" in describe(trace)[-1]


def test_the_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["theorem"]) == 0
    fixed, decoupled = (text for text in capsys.readouterr().out.splitlines() if text.startswith("result"))
    assert "did not converge" in fixed
    assert "held at all 1,000 steps" in fixed
    assert "converged" in decoupled
    assert (tmp_path / "theorem.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--decay scheduled", "second moment"),
        ("--decay eq1", "one of l2"),
        ("--decay l2 --weight_decay 1e6", "diverged"),
        ("--weight_decay 2", "d = 1"),
        ("--weight_decay nan", "weight_decay"),
        ("--lr 0", "lr must be"),
        ("--steps 1000000", "100,000"),
        ("--floor 2", "--floor"),
        ("--plot figure.txt", "must end in"),
    ],
)
def test_refusals(capsys, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    assert main(["theorem", *shlex.split(arguments)]) == 2
    assert cause in capsys.readouterr().err
