"""The monitor's recipes in the manual and the README run, and print what they say."""

import re
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState

pytestmark = pytest.mark.filterwarnings("ignore")
ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


AUDIT, *RECIPES = blocks("docs/monitors.md", "python")


@pytest.fixture(autouse=True)
def _forget_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def test_the_audit(capsys):
    exec(AUDIT, {})
    assert [capsys.readouterr().out] == blocks("docs/monitors.md", "text")


@pytest.mark.parametrize("recipe", RECIPES, ids=["loop", "accelerate", "fabric", "lightning", "trainer"])
def test_a_recipe(recipe, capsys):
    exec(recipe, {"__name__": "recipe"})
    printed = capsys.readouterr().out
    assert printed.endswith(recipe.rpartition("# ")[2]) and "wdd, step" not in printed


def test_the_readmes_one_line(capsys):
    (example,) = (block for block in blocks("README.md", "python") if "wdd.watch" in block)
    model = torch.nn.Linear(2, 2)
    names = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0.1)}
    exec(example, names)
    model(torch.ones(2)).sum().backward()
    names["optimizer"].step()
    assert "decoupled" in capsys.readouterr().out
    assert names["watcher"].latest["decay/kept"] == pytest.approx(0.99)
