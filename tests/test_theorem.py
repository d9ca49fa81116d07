import shlex
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wdd
from tests.decay.cases import CLOSED_FORM, Blend
from wdd.cli import main
from wdd.decay.schedules import Schedule
from wdd.theorem import demonstrate, descend, draw, objection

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
def test_every_rule_takes_gradient_steps(start, centre, lrs, decay, rule):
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


def test_a_rule_can_read_the_runs_progress():
    class Fading(wdd.Rule):
        def per_step(self, step):
            return step.weight_decay * step.lr * (1 - step.progress)

    [trace] = demonstrate([Fading()], weight_decay=0.4, steps=4)
    assert (trace.effective, trace.violations) == (pytest.approx([0.4, 0.3, 0.2, 0.1]), 0)


def random_weights(optimizer, step):
    optimizer.param_groups[0]["params"][0].data.normal_()


def always_decoupled(optimizer, step):
    optimizer.param_groups[0]["decay"] = "decoupled"
    step(optimizer)
    optimizer.param_groups[0]["decay"] = "fixed"


@pytest.mark.parametrize("fault", [random_weights, always_decoupled])
def test_an_optimizer_that_does_something_else_fails_the_check(fault, capsys, tmp_path, monkeypatch):
    step = wdd.SGD.step
    monkeypatch.setattr(wdd.SGD, "step", lambda optimizer: fault(optimizer, step))
    assert main(["theorem", "--steps", "20", "--plot", str(tmp_path / "figure.png")]) == 1
    printed = capsys.readouterr().out
    assert "FAILED" in printed
    assert "not shown: the optimizer" in printed


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"steps": 20}, "decoupled did not"), ({"schedule": Schedule("constant")}, "fixed converged")],
)
def test_settings_that_cannot_show_the_theorem_say_so(options, reason):
    assert objection(*demonstrate(**{"steps": 400} | options)).startswith(reason)


def test_the_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["theorem"]) == 0
    printed = capsys.readouterr().out
    results = [text.partition(":")[0] for text in printed.splitlines() if text.startswith("result")]
    assert results == ["result     did not converge", "result     converged"]
    assert printed.count("all 1,000 steps were gradient steps") == 2
    assert "shown: decoupled converged, and fixed did not" in printed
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
