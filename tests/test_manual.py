"""The README's commands and snippets run, and the manual's examples and links hold."""

import math
import re
import shlex
from pathlib import Path

import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel

from tests.running import REPOSITORY, blocks, config_of, curves, wdd
from wdd.sweep.study import read_study

pytestmark = pytest.mark.usefixtures("workplace")
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]


def test_the_readmes_commands_run():
    offline = ["--data.source=digits", "--data.train_size=32", "--data.test_size=20", "--trainer.max_steps=2"]
    lines = [
        line.removeprefix("python -m ") for block in blocks("README.md", "sh") for line in block.splitlines()
    ]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("wdd ")]
    assert [command[0] for command in commands] == ["fit", "fit", "sweep", "report", "explain", "theorem"]
    for command in commands:
        assert wdd(*command, *(offline if command[0] in ("fit", "sweep") else [])) == 0
    assert Path("lightning_logs/demo/report/index.html").exists()


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
def test_the_readmes_snippets_work_in_a_project_that_has_nothing_else_of_wdd():
    class Project(BoringModel):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), weight_decay=0.25)

    names = {"model": Project(), "train_loader": torch.utils.data.DataLoader(torch.randn(4, 32))}
    for snippet in blocks("README.md", "python"):
        exec(snippet, names)
    assert [value for _, value in curves("lightning_logs/version_0")["decay/effective"]] == [0.25] * 10
    assert names["optimizer"].defaults["weight_decay"] == pytest.approx(1e-5)


def test_the_manuals_config_and_study_are_valid():
    Path("mine.yaml").write_text(blocks("docs/configuration.md", "yaml")[0])
    Path("study.yaml").write_text(blocks("docs/sweeps.md", "yaml")[0])
    assert config_of("--config", "mine.yaml").schedule.warmup_epochs == 5
    assert [len(arm.axes) for arm in read_study("study.yaml", []).arms] == [3, 4]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_reference_runs_show_the_explosion():
    runs = [curves(REPOSITORY / "lightning_logs" / "reference" / name) for name in ("adamw", "adamw_fwd")]

    def both(tag):
        return ([value for _, value in run[tag]] for run in runs)

    flat, exploding = both("decay/effective")
    assert flat == pytest.approx([0.5] * len(flat))
    assert (exploding[0], exploding[-1]) == pytest.approx((0.5, 0.5 / math.sin(math.pi / 200) ** 2))
    falling, climbing = both("train/loss")
    assert len(falling) == len(climbing) == 100
    assert falling[-1] < min(climbing) < climbing[-1] / 50
