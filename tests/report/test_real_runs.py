"""Reports on runs that `fit` and `sweep` really trained."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest
from scipy import stats

from tests.running import REPOSITORY, fit, sweep_in_this_process, wdd
from wdd import load_runs, report

pytestmark = pytest.mark.usefixtures("workplace")
RULE = """
import wdd

class Root(wdd.Rule):
    def per_step(self, step):
        return step.weight_decay * step.peak_lr * step.multiplier**{power}
"""


def test_a_schedule_and_a_rule_of_your_own_get_scipys_paired_interval(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    sweep_in_this_process(monkeypatch)
    Path("roots.py").write_text(RULE.format(power=0.5))
    files = ["adamw.yaml", str(REPOSITORY / "tests" / "tiny.yaml")]
    arms = {
        "cosine": {},
        "constant": {"schedule.shape": "constant"},
        "root": {"optimizer.decay": "roots.Root"},
    }
    study = {
        "configs": [{"config": files, "name": name, "set": own} for name, own in arms.items()],
        "set": {"data.source": "digits", "optimizer.weight_decay": 3},
        "seeds": [0, 1, 2],
    }
    Path("study.yaml").write_text(json.dumps(study))
    assert wdd("sweep", "study.yaml") == 0
    assert wdd("report", "lightning_logs/study", "--metric", "test/loss", "--figures", 0) == 0
    losses = load_runs("lightning_logs").summary.pivot(
        index="seed_everything", columns="name", values="final_test_loss"
    )
    table = pd.read_csv("lightning_logs/study/report/comparisons.csv")
    assert table["differs"].tolist() == [
        "schedule.shape is constant, not cosine",
        "decay is roots.Root, not decoupled",
    ]
    for row in table.itertuples():
        expected = stats.ttest_rel(losses[row.method], losses["cosine"]).confidence_interval()
        assert (row.low, row.high) == pytest.approx(tuple(expected))


def test_fits_from_before_and_after_a_fix_to_a_rule_are_both_reported():
    for folder, power in {"faulty": 5, "mended": 0.5}.items():
        Path("mending.py").write_text(RULE.format(power=power))
        fit(f"runs/{folder}", "--optimizer.decay", "mending.Root")
        del sys.modules["mending"]
    runs = load_runs("runs")
    cells = report.cells(runs, metric="test/loss")
    assert cells["error"].tolist() == pytest.approx(runs.summary["final_test_loss"].tolist())
    assert cells["experiment"].str.contains("mending.py").all()
    assert cells["experiment"].is_unique


@pytest.mark.parametrize("metric", ["final", "test/loss"])
def test_fits_whose_weights_decay_erased_are_not_judged(metric):
    for share in (0.98, 0.99):
        fit(
            f"runs/{share}",
            "--name",
            f"w{share}",
            "--optimizer.decay=absolute",
            f"--optimizer.weight_decay={share}",
        )
    said = report.conclusions(load_runs("runs"), baseline="w0.98", metric=metric)
    assert "neither does better than guessing" in said
