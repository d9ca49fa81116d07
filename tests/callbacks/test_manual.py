"""The monitor's recipes in the manual and the README run, and print what they say."""

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState

import wdd
from tests.monitor.loops import run, weights
from tests.running import blocks

pytestmark = pytest.mark.filterwarnings("ignore")
AUDIT, *RECIPES = blocks("docs/monitors.md", "python")
AUDIT_TABLE, FINDING = blocks("docs/monitors.md", "text")


@pytest.fixture(autouse=True)
def _forget_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def test_the_audit(capsys):
    exec(AUDIT, {})
    assert capsys.readouterr().out == AUDIT_TABLE


def test_the_finding(capsys):
    optimizer = wdd.Adam(weights(), lr=1e-3, weight_decay=0.1, decay="fixed")
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    run(optimizer, 100, every=50, after=lambda _: cosine.step())
    assert capsys.readouterr().out == FINDING


@pytest.mark.parametrize("recipe", RECIPES, ids=["loop", "accelerate", "fabric", "lightning", "trainer"])
def test_a_recipe(recipe, capsys):
    exec(recipe, {"__name__": "recipe"})
    printed = capsys.readouterr().out
    assert printed.endswith(recipe.rpartition("# ")[2]) and "wdd, step" not in printed


def test_the_readmes_one_line(capsys):
    (example,) = (block for block in blocks("README.md", "python") if "wdd.watch" in block)
    model = torch.nn.Linear(2, 2)
    names = {"model": model}
    exec(example, names)
    model(torch.ones(2)).sum().backward()
    names["optimizer"].step()
    assert "decoupled" in capsys.readouterr().out
    assert names["watcher"].latest["decay/kept"] == pytest.approx(1 - 1e-4)
