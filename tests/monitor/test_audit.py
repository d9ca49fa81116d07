import copy
import re

import pytest
import pytorch_optimizer as pypi
import torch
from torch import nn

import wdd
from tests.monitor.homemade import descent
from tests.monitor.loops import no_gradient, take_steps

AdamW = torch.optim.AdamW


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 2))


def column(audit, key):
    return {row["name"]: row[key] for row in audit.rows}


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_every_fault_is_pointed_out():
    model, stray = network(), nn.Parameter(torch.ones(3, 3))
    model[0].weight.requires_grad_(False)
    model[2].bfloat16()
    groups = [
        {"params": [*model[:3].parameters(), model[1].weight, stray], "name": "body"},
        {"params": [model[3].bias], "weight_decay": 0.0},
    ]
    audit = wdd.audit(AdamW(groups, lr=1e-3, weight_decay=0.1), model)
    assert {row["name"]: (row["status"], *row["notes"]) for row in audit.rows} == {
        "0.weight": ("frozen",),
        "0.bias": ("decayed", "decayed bias"),
        "1.weight": ("decayed", "listed twice", "decayed norm weight"),
        "1.bias": ("decayed", "decayed bias"),
        "2.weight": ("decayed", "lost to rounding"),
        "2.bias": ("decayed", "lost to rounding", "decayed bias"),
        "3.weight": ("missing", "missing"),
        "3.bias": ("exempt",),
        "group0.7": ("decayed", "not in the model"),
    }
    text = str(audit)
    assert "not in the optimizer, so never updated: 3.weight." in text and len(text.splitlines()) == 14
    assert re.search(r"^not in model .* 9 +group0\.7 \[3, 3\]$", text, re.M)


def test_a_sound_setup_is_three_lines():
    model = network()
    lines = str(
        wdd.audit(wdd.Adam(wdd.decay_groups(model), weight_decay=0.1, decay="fixed"), model)
    ).splitlines()
    assert [line.split()[:4] for line in lines[1:]] == [
        ["decayed", "decayed", "fixed", "0.1"],
        ["exempt", "exempt", "–", "0"],
    ]


def test_groups_that_are_alike_share_a_line():
    model = network()
    optimizer = AdamW([{"params": [param]} for param in model.parameters()])
    _, line = str(wdd.audit(optimizer, model)).split("\n\n")[0].splitlines()
    assert "group0, group1 and 6 more" in line


@pytest.mark.parametrize(
    "build",
    [
        AdamW,
        wdd.Adam,
        pypi.Adan,
        descent(lambda _, weight: weight.ndim > 1),
        lambda params, **options: wdd.Decayed(torch.optim.RMSprop(params, lr=0.1), 0.2, "absolute"),
    ],
)
def test_the_strength_is_what_a_step_at_the_peak_removes(build):
    model = network()
    nn.init.normal_(model[1].bias)
    optimizer, before = build(model.parameters(), lr=0.1, weight_decay=0.2), copy.deepcopy(model.state_dict())
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)
    audit = wdd.audit(optimizer, model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state and all(param.grad is None for param in model.parameters())
    optimizer.param_groups[0]["lr"] = warm_up.base_lrs[0]
    take_steps(optimizer, [0], no_gradient)
    removed = {
        name: 1 - (param.norm() / before[name].norm()).item() for name, param in model.named_parameters()
    }
    assert column(audit, "per_step") == pytest.approx(removed, abs=1e-6)


def test_a_rule_without_a_name_is_given_as_its_formula():
    model = network()
    row = wdd.audit(descent(lambda *_: 0.5)(model.parameters()), model).rows[0]
    assert (row["rule"], row["per_step"]) == ("0.5·lr·weight_decay", pytest.approx(0.005))


@pytest.mark.parametrize(
    ("build", "rule"),
    [
        (torch.optim.Adam, "l2"),
        (pypi.LARS, "undetermined"),
        (lambda params, **options: wdd.Adam(params, decay="scheduled", **options), "scheduled"),
    ],
)
def test_a_decay_without_a_d_has_a_rule_and_no_number(build, rule):
    model = network()
    row = wdd.audit(build(model.parameters(), weight_decay=0.1), model).rows[0]
    assert (row["status"], row["rule"], row["per_step"]) == ("decayed", rule, None)
