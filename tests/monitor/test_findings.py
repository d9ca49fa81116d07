"""What is found wrong with a run, and that a healthy one is left alone."""

import math
import re

import pytest
import pytorch_optimizer
import torch

import wdd
from tests.monitor.loops import run, weights
from wdd.decay.schedules import Schedule
from wdd.monitor import findings
from wdd.monitor.decay import describe
from wdd.monitor.reading import DecayReader

AdamW = torch.optim.AdamW
COSINE, WARM_UP = Schedule(), Schedule(interval="step", warmup_epochs=10)


def found(kind, schedule=COSINE, dtype=torch.float32, **options):
    """The findings, each with its first step, over the paper's 100 epochs of 98 steps."""
    weight = torch.nn.Parameter(torch.ones(2, 2, dtype=dtype))
    optimizer = kind([weight], **{"lr": 1e-3} | options)
    (group,), reader, tally = optimizer.param_groups, DecayReader(optimizer), findings.Tally(kept=1.0)
    subject, peak, prepared = describe(optimizer, 0, "", {}), group["lr"], reader.prepare()
    first = {}
    for step in range(9800):
        group["lr"] = peak * schedule.multiplier(step, 98, 9800)
        for name, _ in findings.after_step(tally, reader.read(prepared, stepped=False)[0], subject):
            first.setdefault(name, step)
    return {name: "end" for name, _ in findings.at_end(tally, subject, is_main=True)} | first


@pytest.mark.parametrize("schedule", [COSINE, WARM_UP, Schedule(restart_epochs=10)])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (AdamW, {"weight_decay": 1e-2}),
        (AdamW, {"weight_decay": 0.5}),
        (AdamW, {"weight_decay": 0.0}),
        (torch.optim.Adam, {"weight_decay": 1e-4}),
        (wdd.Adam, {"weight_decay": 1e-2}),
        (wdd.Adam, {"weight_decay": 1e-2, "decay": "corrected"}),
    ],
)
def test_a_healthy_run_has_none(kind, options, schedule):
    assert found(kind, schedule, **options) == {}


def test_the_papers_first_equation_explodes_when_s_is_under_a_tenth():
    epoch = math.ceil(100 * math.acos(2 * 0.1 - 1) / math.pi)
    assert found(wdd.Adam, weight_decay=1e-2, decay="fixed") == {"exploding": 98 * epoch}
    assert found(wdd.Adam, Schedule(floor=0.1), weight_decay=1e-2, decay="fixed") == {}
    assert list(found(pytorch_optimizer.Lion, weight_decay=1e-5, fixed_decay=True)) == ["exploding"]


def test_rounding_is_judged_at_the_peak_for_optimizers_that_suffer_from_it():
    assert found(AdamW, weight_decay=1e-5) == {"lost_to_rounding": 1}
    assert found(AdamW, WARM_UP, torch.bfloat16, weight_decay=0.1) == {"lost_to_rounding": 0}
    assert found(wdd.Adam, dtype=torch.bfloat16, weight_decay=0.1) == {}
    assert found(wdd.Adam, weight_decay=1e-5) == found(AdamW, weight_decay=1e-3) == {"too_weak": "end"}


def test_a_value_meant_for_another_rule_erases_the_weights():
    assert list(found(wdd.Adam, weight_decay=0.1, decay="independent")) == ["too_strong"]


def test_a_deliberate_ramp_of_the_decay_is_no_explosion(capsys):
    def ramp(step, group):
        group["lr"], group["weight_decay"] = 1e-3 * 0.8**step, 0.01 * 100 ** (step / 19)

    log = run(AdamW(weights(), weight_decay=0.01), steps=20, before=ramp)
    assert log["decay/effective"][19] == pytest.approx(1.0)
    assert capsys.readouterr().out == ""


def test_an_explosion_of_the_scheduled_rule_names_the_second_moment(capsys):
    optimizer = wdd.Adam(weights(), betas=(0.5, 0.5), weight_decay=0.01, decay="scheduled")
    run(
        optimizer,
        steps=12,
        gradient=lambda step, param: torch.full_like(param, 0.5**step),
        before=lambda step, group: group.update(lr=1e-3 * 0.99**step),
    )
    assert re.search("exploding.* because the gradients' second moment", capsys.readouterr().out)


def test_a_short_trial_gets_no_advice_and_a_long_run_does(capsys):
    run(AdamW(weights(), lr=5e-5, weight_decay=0.01), steps=60)
    assert capsys.readouterr().out == ""
    run(torch.optim.SGD(weights(), lr=5e-5, weight_decay=0.01), steps=1000, every=500)
    expected = r"wdd, step 999: .* over 1,000 steps .* 0\.05% .* about 211 times .*\n"
    assert re.fullmatch(expected, capsys.readouterr().out)
