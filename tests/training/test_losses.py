"""Runs keep the losses and the identities that they had in release 0.1.0."""

import pytest
import yaml

from tests.running import REPOSITORY, fit, metrics, result

RUNS = yaml.safe_load((REPOSITORY / "tests" / "training" / "losses.yaml").read_text())


@pytest.mark.parametrize("stored", RUNS.values(), ids=RUNS)
def test_a_short_run_gives_its_stored_losses(workplace, stored):
    folder = fit("run", *stored["flags"].split())
    for tag in ("train/loss", "test/loss"):
        assert [row[tag] for row in metrics(folder)] == pytest.approx(stored[tag], rel=2e-5)
    assert result(folder)["identity"].partition("-")[0] == stored["identity"]
