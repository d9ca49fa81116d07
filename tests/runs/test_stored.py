"""Format 1 is a promise: what is pinned here must keep opening, and keep its meaning."""

import json
import shutil
from pathlib import Path

import pytest

import wdd as package
from tests.running import REPOSITORY, config_of, metrics, result, wdd
from wdd.runs.identity import Identity

pytestmark = pytest.mark.usefixtures("workplace")
STORED = REPOSITORY / "tests" / "runs" / "format_1"


def test_the_identity_of_a_shipped_config():
    config = config_of("--config", "adamw.yaml", "--trainer.precision", "32-true")
    assert Identity.of(config, "f00d").digest(config.defaults) == "ffdf3b508db3bd89"


def test_a_stored_checkpoint_goes_on_to_its_stored_result():
    shutil.copytree(STORED / "stopped", "run")
    assert wdd("fit", "--config", "run/config.yaml", "--ckpt_path", "run/checkpoints/last.ckpt") == 0
    (finished,) = (STORED / "lightning_logs" / "study").glob("demo*")
    assert result("run")["identity"] == result(finished)["identity"]
    assert metrics("run") == [pytest.approx(row, rel=1e-3) for row in metrics(finished)]


def test_a_stored_sweep_opens_and_is_reused(capsys):
    shutil.copytree(STORED / "lightning_logs", "lightning_logs")
    runs = package.load_runs("lightning_logs/study")
    assert (runs.summary["optimizer.decay"].tolist(), len(runs.epochs)) == (["fixed"], 3)
    Path("study.yaml").write_text(json.dumps({"configs": [str(STORED / "stopped" / "config.yaml")]}))
    assert wdd("sweep", "study.yaml") == 0
    assert ", 0 to do" in capsys.readouterr().out
